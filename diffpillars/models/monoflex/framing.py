"""How a published MonoFlex fits an image into its input: amid black, and shrunk if need be."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from diffpillars.devices import constant


def centered_window(shape: Sequence[int], size: tuple[int, int]) -> tuple[int, int, int, int]:
    """The window of an image of (height, width), in the middle of an input of (width, height)."""
    left, top = (size[0] - shape[1]) // 2, (size[1] - shape[0]) // 2
    return left, top, left + shape[1] - 1, top + shape[0] - 1


class Framing(NamedTuple):
    """Its tensors are float64 (u, v). They let one exported graph serve images of any size."""

    first: Tensor  # the first of the input's pixels that the image covers
    last: Tensor
    scale: Tensor  # a pixel p of the image lies at scale·p + shift in the input
    shift: Tensor
    size: tuple[int, int]  # the input's width and height

    @classmethod
    def of(cls, images: Tensor, size: tuple[int, int]) -> Self:
        """For images ``[B, 3, H, W]`` and an input of (width, height)."""
        sides = images.shape[3], images.shape[2]
        given = torch.stack([images.new_full((), n, dtype=torch.float64) for n in sides])
        wanted = constant(size, images.device, torch.float64)
        shown = (given * (wanted / given).amin(dim=0).clamp(max=1)).round().clamp(min=1)
        first = ((wanted - shown) / 2).floor()
        scale = shown / given
        return cls(first, first + shown - 1, scale, first + (scale - 1) / 2, size)

    def images(self, images: Tensor) -> Tensor:
        """The input. An image that is too large is shrunk as `images.resize` would shrink it."""
        width, height = self.size
        is_any_size = torch.onnx.is_in_onnx_export()
        if not is_any_size and images.shape[2] <= height and images.shape[3] <= width:
            left, top, right, bottom = centered_window(images.shape[2:], self.size)
            return F.pad(images, (left, width - 1 - right, top, height - 1 - bottom))
        across, down = (self._weights(axis, images.shape[3 - axis]) for axis in (0, 1))
        return (down.to(images.dtype) @ images @ across.to(images.dtype).T).clamp(0, 1)

    def projections(self, projections: Tensor) -> Tensor:
        rows, depth = projections.split([2, 1], dim=1)
        rows = self.scale[:, None] * rows + self.shift[:, None] * depth
        return torch.cat([rows.to(depth.dtype), depth], dim=1)

    def windows(self, batch: int) -> Tensor:
        """``[B, 4]``: the 2D box of each image in the input."""
        return torch.cat([self.first, self.last]).float().expand(batch, -1)

    def restored(self, boxes_2d: Tensor) -> Tensor:
        """2D boxes ``[..., 4]`` of the input, in the image's pixels."""
        return ((boxes_2d - self.shift.repeat(2)) / self.scale.repeat(2)).float()

    def _weights(self, axis: int, count: int) -> Tensor:
        """The share of each of the image's `count` pixels in each of the input's, along an axis.

        This is Keys' cubic with a = −0.5, widened against aliasing. At a scale of 1 it only moves
        the pixels. A matrix exports where an antialiased resize to a varying size is not portable.
        """
        device = self.scale.device
        targets = torch.arange(self.size[axis], device=device).double()[:, None]
        sources = torch.arange(count, device=device).double() * self.scale[axis] + self.shift[axis]
        t = (targets - sources).abs().float().clamp(max=2)
        weights = torch.where(t < 1, (1.5 * t - 2.5) * t * t + 1, -0.5 * (t - 1) * (t - 2) ** 2)
        is_shown = (targets >= self.first[axis]) & (targets <= self.last[axis])
        return (weights / weights.sum(dim=1, keepdim=True)).where(is_shown, 0)

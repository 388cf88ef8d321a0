"""The transform of MonoFlex's release."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from diffpillars.runtime.constants import constant
from diffpillars.structures import Batch, Camera, Sample, Size, collate
from diffpillars.structures.batch import require_samples
from diffpillars.transforms.augment import cropped
from diffpillars.transforms.base import Framed, Transform


@dataclass(frozen=True, kw_only=True)
class Pad(Transform):
    """Centres an image on a black input of one size, and shrinks it only if it does not fit.

    Its extra "windows", ``[B, 4]``, is each image's 2D box within the input.
    """

    width: int
    height: int
    any_size = True

    def size(self, camera: Camera) -> Size:
        return camera.size.scaled(min(1, self.height / camera.height, self.width / camera.width))

    def collate(self, samples: Sequence[Sample], classes: Sequence[str]) -> Batch:
        require_samples(samples)
        padded = []
        windows = []
        for sample in samples:
            sample = replace(sample, edit=None).resized(self.size(sample.camera))
            left, top, right, bottom = self._window(sample.camera.size)
            padded.append(cropped(sample, -left, -top, self.width, self.height))
            windows.append((left, top, right, bottom))
        batch = collate(padded, classes, self.size)
        return batch._replace(extras={**batch.extras, "windows": torch.tensor(windows).float()})

    def frame(self, images: Tensor, projections: Tensor) -> Framed:
        """The batch, centred on the black input.

        It computes with float64 (u, v) tensors, so that one exported graph serves any size.
        """
        sides = images.shape[3], images.shape[2]
        given = torch.stack([images.new_full((), side, dtype=torch.float64) for side in sides])
        wanted = constant((self.width, self.height), images.device, torch.float64)
        shown = (given * (wanted / given).amin(dim=0).clamp(max=1)).round().clamp(min=1)
        first = ((wanted - shown) / 2).floor()  # the first input pixel that the image covers
        last = first + shown - 1
        scale = shown / given
        shift = first + (scale - 1) / 2

        size = Size.of(images)
        is_any_size = torch.onnx.is_in_onnx_export()
        if not is_any_size and size.height <= self.height and size.width <= self.width:
            left, top, right, bottom = self._window(size)
            framed = F.pad(images, (left, self.width - 1 - right, top, self.height - 1 - bottom))
        else:
            across = _cubic_weights(size.width, self.width, scale[0], shift[0], first[0], last[0])
            down = _cubic_weights(size.height, self.height, scale[1], shift[1], first[1], last[1])
            framed = (down.to(images.dtype) @ images @ across.to(images.dtype).T).clamp(0, 1)

        rows, depth = projections.split([2, 1], dim=1)
        rows = scale[:, None] * rows + shift[:, None] * depth
        projections = torch.cat([rows.to(depth.dtype), depth], dim=1)
        windows = torch.cat([first, last]).float().expand(images.shape[0], -1)
        return Framed(framed, projections, {"windows": windows}, scale, shift)

    def _window(self, size: Size) -> tuple[int, int, int, int]:
        """The 2D box of an image of this size in the middle of the input."""
        left = (self.width - size.width) // 2
        top = (self.height - size.height) // 2
        return left, top, left + size.width - 1, top + size.height - 1


def _cubic_weights(
    source_count: int, target_count: int, scale: Tensor, shift: Tensor, first: Tensor, last: Tensor
) -> Tensor:
    """The share of each of the image's pixels in each of the input's, along one axis.

    This is Keys' cubic with a = −0.5, widened against aliasing, as in `images.resize`. At a scale
    of 1 it only moves the pixels. A matrix exports where an antialiased resize to a varying size is
    not portable. Targets outside `first` to `last` are black.
    """
    targets = torch.arange(target_count, device=scale.device).double()[:, None]
    sources = torch.arange(source_count, device=scale.device).double() * scale + shift
    t = (targets - sources).abs().float().clamp(max=2)
    weights = torch.where(t < 1, (1.5 * t - 2.5) * t * t + 1, -0.5 * (t - 1) * (t - 2) ** 2)
    is_shown = (targets >= first) & (targets <= last)
    return (weights / weights.sum(dim=1, keepdim=True)).where(is_shown, 0)

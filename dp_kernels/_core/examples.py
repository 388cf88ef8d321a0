"""Seeded random inputs, from which each op's declaration builds an example call."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

Sizes = TypeVar("Sizes")

EYES = (7.5, -6.5, 5.3), (-3.1, 8.2, 2.9)


def look_at_cameras(size: tuple[int, int], eyes: Sequence[Sequence[float]] = EYES) -> Tensor:
    """Returns float64 projections ``[len(eyes), 3, 4]`` of cameras that look at the origin.

    `size` is the image's (height, width), and `eyes` are the cameras' positions. They have no roll.
    """
    height, width = size
    places = torch.tensor(eyes, dtype=torch.float64)
    right = torch.linalg.cross(-places, places.new_tensor([[0, 0, 1]]))
    axes = torch.stack([right, torch.linalg.cross(-places, right), -places], dim=1)
    focal = 1.3 * width
    lens = places.new_tensor([[focal, 0, (width - 1) / 2], [0, focal, (height - 1) / 2], [0, 0, 1]])
    matrix = lens @ (axes / axes.norm(dim=2, keepdim=True))
    return torch.cat([matrix, -matrix @ places[..., None]], dim=2)


class Examples:
    """Makes float32 tensors on `device`. Their values depend on the seed alone."""

    def __init__(
        self,
        device: torch.device | str = "cpu",
        seed: int = 0,
        large: bool = False,
        regular: bool = False,
    ) -> None:
        self.device = device
        self.large = large
        # Asks for sizes that fill whole tiles, from an op that has a faster kernel for those.
        self.regular = regular
        self.generator = torch.Generator().manual_seed(seed)

    def sizes(self, small: Sizes, large: Sizes) -> Sizes:
        """Returns `large` if this makes large examples, and otherwise `small`.

        The large sizes should span several of a GPU kernel's tiles, and leave the last partly
        empty.
        """
        return large if self.large else small

    def constant(self, *shape: int) -> Tensor:
        """Returns uniform values in [0, 1) that require no gradient."""
        return torch.rand(shape, generator=self.generator, dtype=torch.float32).to(self.device)

    def leaf(self, *shape: int) -> Tensor:
        """Returns uniform values in [-1, 1) that require a gradient."""
        return (2 * self.constant(*shape) - 1).requires_grad_()

    def integers(self, limit: int, *shape: int) -> Tensor:
        return (self.constant(*shape) * limit).long()

    def tensor(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, device=self.device)

    def boxes(self, *shape: int) -> Tensor:
        """Returns boxes ``[*shape, 7]`` near the origin, many of which overlap."""
        center, size, yaw = self.constant(*shape, 7).split([3, 3, 1], dim=-1)
        return torch.cat([3 * center - 1.5, 2 * size + 0.5, 6 * yaw - 3], dim=-1)

    def projections(self, size: tuple[int, int]) -> Tensor:
        """Returns two cameras ``[2, 3, 4]`` for images of this (height, width)."""
        return look_at_cameras(size).float().to(self.device)

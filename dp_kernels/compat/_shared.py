"""Prepares arguments as several of the other libraries' functions need them."""

import torch
from torch import Tensor


def detached(*tensors: Tensor) -> list[Tensor]:
    """Detaches the inputs of an op that has no gradient in its library, and often gives targets."""
    return [t.detach() if getattr(t, "requires_grad", False) else t for t in tensors]


def without_yaw(boxes: Tensor) -> Tensor:
    aligned = boxes.detach().clone()
    aligned[..., 6:] = 0
    return aligned


def centered(boxes: Tensor) -> Tensor:
    """Moves z from the boxes' bottom to their centre, in float64 so that the bottom stays put."""
    moved = boxes.detach().to(torch.float64, copy=True)
    moved[..., 2].add_(moved[..., 5], alpha=0.5)
    return moved

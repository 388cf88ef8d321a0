"""Prepares arguments as several of the other libraries' functions need them."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")


def call_without_autocast(
    op: Callable[..., Result], first: Tensor, *rest: Any, **options: Any
) -> Result:
    """Calls the op in the dtype of its first tensor, as a compiled function ignores autocast."""
    device = "cuda" if first.is_cuda else "cpu"
    if torch.is_autocast_enabled(device) and first.dtype is not torch.get_autocast_dtype(device):
        with torch.autocast(device, enabled=False):
            return op(first, *rest, **options)
    return op(first, *rest, **options)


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

"""Prepares arguments as several of the other libraries' functions need them."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

_NO_CHANGE = nullcontext()


def without_autocast(like: Tensor) -> AbstractContextManager:
    """Returns a context in which ops keep this tensor's dtype, as a compiled function does."""
    device = "cuda" if like.is_cuda else "cpu"
    if torch.is_autocast_enabled(device) and like.dtype is not torch.get_autocast_dtype(device):
        return torch.autocast(device, enabled=False)
    return _NO_CHANGE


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

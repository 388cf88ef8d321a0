"""Prepares arguments as several of the other libraries' functions need them."""

from torch import Tensor


def detached(*tensors: Tensor) -> list[Tensor]:
    """Detaches the inputs of an op that has no gradient in its library, and often gives targets."""
    return [t.detach() if getattr(t, "requires_grad", False) else t for t in tensors]


def without_yaw(boxes: Tensor) -> Tensor:
    aligned = boxes.detach().clone()
    aligned[..., 6:] = 0
    return aligned

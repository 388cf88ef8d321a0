from torch import Tensor


def detached(*tensors: Tensor) -> list[Tensor]:
    """For an op that has no gradient in its own library, where its result often is a target."""
    return [t.detach() if getattr(t, "requires_grad", False) else t for t in tensors]


def without_yaw(boxes: Tensor) -> Tensor:
    aligned = boxes.detach().clone()
    aligned[..., 6:] = 0
    return aligned

"""Overlap of boxes that turn about z alone.

A box with a size that is not positive, or with a value that is not finite, is empty: it overlaps
nothing, and a pair that includes it has no gradient.
"""

from typing import Any

import torch
from torch import Tensor

from dp_kernels.checks import Arguments, widened
from dp_kernels.dispatch import refuse_derivative

# As in csrc/boxes/measures.h.
_MEASURES = {"box_iou_bev": 0, "box_iou_3d": 1, "box_giou_3d": 2, "box_diou_3d": 3}
_ops = torch.ops.dp_kernels


def box_iou_bev(a: Tensor, b: Tensor, *, aligned: bool = False) -> Tensor:
    """IoU of the footprints; z and dz play no part. Otherwise as `box_iou_3d`."""
    return _overlap("box_iou_bev", a, b, aligned)


def box_iou_3d(a: Tensor, b: Tensor, *, aligned: bool = False) -> Tensor:
    """IoU of the volumes, with deterministic gradients for both arguments.

    Args:
        a: ``[..., N, 7]``, as ``[x, y, z, dx, dy, dz, yaw]``.
        b: ``[..., M, 7]``. The leading axes broadcast with those of `a`.
        aligned: compare box i of `a` with box i of `b` only.

    Returns:
        ``[..., N, M]``, or ``[..., N]`` when aligned; float64 if an input is, else float32.
    """
    return _overlap("box_iou_3d", a, b, aligned)


def box_giou_3d(a: Tensor, b: Tensor) -> Tensor:
    """Generalised IoU of aligned boxes ``[..., N, 7]``, in [-1, 1]. The loss is 1 minus it.

    It is the IoU, less the share of the enclosing prism that neither box fills. That prism stands
    on the footprints' convex hull, from the lower bottom to the higher top, so turning the whole
    scene changes nothing. A pair with an empty box scores -1.
    """
    return _overlap("box_giou_3d", a, b, aligned=True)


def box_diou_3d(a: Tensor, b: Tensor) -> Tensor:
    """Distance IoU of aligned boxes ``[..., N, 7]``, in [-1, 1]. The loss is 1 minus it.

    It is the IoU less d² / c², where d is the distance between the centres and c is the longest
    diagonal of `box_giou_3d`'s enclosing prism. A pair with an empty box scores -1.
    """
    return _overlap("box_diou_3d", a, b, aligned=True)


def _overlap(op: str, a: Tensor, b: Tensor, aligned: bool) -> Tensor:
    check = Arguments(op)
    check.tensor("a", a, "... N 7")
    check.tensor("b", b, "... N 7" if aligned else "... M 7")
    # A GPU finishes most calls in microseconds, so the usual inputs skip every conversion.
    if a.dim() + b.dim() > 4 and a.shape[:-2] != b.shape[:-2]:
        check.broadcast(a=a, b=b)
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = a.expand(*batch, -1, 7), b.expand(*batch, -1, 7)
    if a.dtype != torch.float32 or b.dtype != torch.float32:
        dtype = widened(torch.promote_types(a.dtype, b.dtype))
        a, b = a.to(dtype), b.to(dtype)
    kernel = _ops.aligned_iou if aligned else _ops.pairwise_iou
    return kernel.default(a.contiguous(), b.contiguous(), _MEASURES[op])


def _register(name: str, aligned: bool) -> None:
    gradient = getattr(_ops, f"{name}_backward").default

    def fake(a: Tensor, b: Tensor, measure: int) -> Tensor:
        return a.new_empty(a.shape[:-1] if aligned else (*a.shape[:-1], b.shape[-2]))

    def fake_gradient(grad: Tensor, a: Tensor, b: Tensor, measure: int) -> Tensor:
        return a.new_empty(a.shape)

    def save(ctx: Any, inputs: tuple[Tensor, Tensor, int], output: Tensor) -> None:
        a, b, ctx.measure = inputs
        ctx.save_for_backward(a, b)

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        grad_a = grad_b = None
        if ctx.needs_input_grad[0]:
            grad = grad.contiguous()
            grad_a = gradient(grad, a, b, ctx.measure)
        if ctx.needs_input_grad[1]:  # every measure is symmetric
            grad_b = gradient((grad if aligned else grad.mT).contiguous(), b, a, ctx.measure)
        return grad_a, grad_b, None

    torch.library.register_fake(f"dp_kernels::{name}", fake)
    torch.library.register_fake(f"dp_kernels::{name}_backward", fake_gradient)
    torch.library.register_autograd(f"dp_kernels::{name}", backward, setup_context=save)
    refuse_derivative(f"{name}_backward")


_register("pairwise_iou", aligned=False)
_register("aligned_iou", aligned=True)

"""IoU, GIoU, DIoU and the intersection of 3D boxes that are rotated about the z axis only.

A box with a size that is not positive, or with a value that is not finite, is empty: it overlaps
nothing, and a pair that includes it has no gradient.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from dp_kernels._core.examples import Examples
from dp_kernels.calls import Call, checked
from dp_kernels.checks import Arguments, widened
from dp_kernels.dispatch import CudaKernel
from dp_kernels.ops import declare

# The numbers of the enum `Metric` in csrc/boxes/metrics.h.
_METRICS = {
    "box_iou_bev": 0,
    "box_iou_3d": 1,
    "box_giou_3d": 2,
    "box_diou_3d": 3,
    "box_intersection_bev": 4,
    "box_intersection_3d": 5,
}


@CudaKernel
def _pairwise_iou(a: Tensor, b: Tensor, metric: int) -> Tensor:
    return a.new_empty(*a.shape[:-1], b.shape[-2])


@CudaKernel
def _pairwise_iou_backward(grad: Tensor, a: Tensor, b: Tensor, metric: int) -> Tensor:
    """Returns the gradient of `a`. The metrics are symmetric, so swapping boxes gives `b`'s."""
    return a.new_empty(a.shape)


@CudaKernel
def _aligned_iou(a: Tensor, b: Tensor, metric: int) -> Tensor:
    return a.new_empty(a.shape[:-1])


@CudaKernel
def _aligned_iou_backward(grad: Tensor, a: Tensor, b: Tensor, metric: int) -> Tensor:
    return a.new_empty(a.shape)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, int], output: Tensor) -> None:
    a, b, ctx.metric = inputs
    ctx.save_for_backward(a, b)


def _gradients(aligned: bool, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    kernel = _aligned_iou_backward if aligned else _pairwise_iou_backward
    a, b = ctx.saved_tensors
    a = a.contiguous()
    b = b.contiguous()
    grad_a = None
    grad_b = None
    if ctx.needs_input_grad[0]:
        grad = grad.contiguous()
        grad_a = kernel(grad, a, b, ctx.metric)
    if ctx.needs_input_grad[1]:
        grad_b = kernel((grad if aligned else grad.mT).contiguous(), b, a, ctx.metric)
    return grad_a, grad_b, None


_pairwise_iou.differentiable(_save, partial(_gradients, False))
_aligned_iou.differentiable(_save, partial(_gradients, True))


def _pairwise_example(make: Examples) -> dict[str, Any]:
    rows, columns = make.sizes((5, 40), (70, 300))
    return {"a": make.boxes(2, rows).requires_grad_(), "b": make.boxes(2, columns).requires_grad_()}


def _aligned_example(make: Examples) -> dict[str, Any]:
    return {name: make.boxes(2, make.sizes(5, 700)).requires_grad_() for name in "ab"}


@declare(_pairwise_iou, _pairwise_example)
def box_iou_bev(a: Tensor, b: Tensor, *, aligned: bool = False) -> Tensor:
    """Returns the IoU ``[..., N, M]`` of the boxes' footprints in the bird's-eye view.

    The boxes' z and dz are ignored. The arguments, the result and the gradients are otherwise those
    of `box_iou_3d`.
    """
    return _overlap("box_iou_bev", a, b, aligned)


@declare(_pairwise_iou, _pairwise_example)
def box_iou_3d(a: Tensor, b: Tensor, *, aligned: bool = False) -> Tensor:
    """Returns the IoU of the boxes' volumes. Both arguments get deterministic gradients.

    Args:
        a: ``[..., N, 7]``, as ``[x, y, z, dx, dy, dz, yaw]``.
        b: ``[..., M, 7]``. The leading axes broadcast with those of `a`.
        aligned: compare box i of `a` with box i of `b` only.

    Returns:
        ``[..., N, M]``, or ``[..., N]`` when aligned. It is float64 if an input is, else float32.
    """
    return _overlap("box_iou_3d", a, b, aligned)


@declare(_pairwise_iou, _pairwise_example)
def box_intersection_bev(a: Tensor, b: Tensor, *, aligned: bool = False) -> Tensor:
    """Returns the area that the boxes' footprints share. It is otherwise like `box_iou_bev`."""
    return _overlap("box_intersection_bev", a, b, aligned)


@declare(_pairwise_iou, _pairwise_example)
def box_intersection_3d(a: Tensor, b: Tensor, *, aligned: bool = False) -> Tensor:
    """Returns the volume that the boxes share. It is otherwise like `box_iou_3d`."""
    return _overlap("box_intersection_3d", a, b, aligned)


@declare(_aligned_iou, _aligned_example)
def box_giou_3d(a: Tensor, b: Tensor) -> Tensor:
    """Returns the generalised IoU ``[..., N]`` of each box of `a` with the same box of `b`.

    Both are ``[..., N, 7]``. The result lies in [-1, 1], and the GIoU loss is 1 minus it. A pair
    with an empty box scores -1.

    GIoU is the IoU minus the fraction of the enclosing prism that neither box fills. That prism
    stands on the convex hull of the footprints and reaches from the lower bottom to the higher top,
    so rotating the whole scene changes nothing.
    """
    return _overlap("box_giou_3d", a, b, aligned=True)


@declare(_aligned_iou, _aligned_example)
def box_diou_3d(a: Tensor, b: Tensor) -> Tensor:
    """Returns the distance IoU ``[..., N]`` of each box of `a` with the same box of `b`.

    Both are ``[..., N, 7]``. The result lies in [-1, 1], and the DIoU loss is 1 minus it. A pair
    with an empty box scores -1.

    DIoU is the IoU minus d² / c², where d is the distance between the centres and c is the longest
    diagonal of the enclosing prism that `box_giou_3d` describes.
    """
    return _overlap("box_diou_3d", a, b, aligned=True)


def _overlap(op: str, a: Tensor, b: Tensor, aligned: bool) -> Tensor:
    call, a, b = checked_pair(op, a, b, aligned)
    return call.run(_aligned_iou if aligned else _pairwise_iou, a, b, _METRICS[op])


def checked_pair(
    op: str, a: Tensor, b: Tensor, aligned: bool, width: int = 7
) -> tuple[Call, Tensor, Tensor]:
    """Checks two sets of boxes. Returns them contiguous, with one dtype and one batch shape."""
    call = _check(op, a, b, aligned, width)
    batch, dtype = call.derived
    if batch is not None:
        a = a.expand(*batch, -1, width)
        b = b.expand(*batch, -1, width)
    if a.dtype != dtype or b.dtype != dtype:
        a = a.to(dtype)
        b = b.to(dtype)
    return call, a.contiguous(), b.contiguous()


@checked
def _check(
    check: Arguments, a: Tensor, b: Tensor, aligned: bool, width: int
) -> tuple[torch.Size | None, torch.dtype]:
    """Returns the leading sizes if the boxes must be broadcast to them, and the kernel's dtype."""
    check.tensor("a", a, f"... N {width}")
    check.tensor("b", b, f"... {'N' if aligned else 'M'} {width}")
    return check.broadcast(a=a, b=b), widened(torch.promote_types(a.dtype, b.dtype))

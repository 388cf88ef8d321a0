"""The IoU of boxes that may be rotated about any axis."""

from typing import Any

import torch
from torch import Tensor

from dp_kernels._core.examples import Examples
from dp_kernels.boxes import checked_pair
from dp_kernels.dispatch import CudaKernel
from dp_kernels.ops import declare


@CudaKernel
def _oriented_iou(a: Tensor, b: Tensor, aligned: bool) -> Tensor:
    return a.new_empty(a.shape[:-1] if aligned else (*a.shape[:-1], b.shape[-2]))


@CudaKernel
def _oriented_iou_backward(grad: Tensor, a: Tensor, b: Tensor, aligned: bool) -> Tensor:
    """Returns the gradient of `a`. IoU is symmetric, so swapping the boxes gives that of `b`."""
    return a.new_empty(a.shape)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, bool], output: Tensor) -> None:
    a, b, ctx.aligned = inputs
    ctx.save_for_backward(a, b)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, b = ctx.saved_tensors
    a = a.contiguous()
    b = b.contiguous()
    aligned = ctx.aligned
    grad_a = None
    grad_b = None
    if ctx.needs_input_grad[0]:
        grad_a = _oriented_iou_backward(grad, a, b, aligned)
    if ctx.needs_input_grad[1]:
        grad_b = _oriented_iou_backward(grad if aligned else grad.mT, b, a, aligned)
    return grad_a, grad_b, None


_oriented_iou.differentiable(_save, _gradients)


def _example(make: Examples) -> dict[str, Any]:
    def boxes(count: int) -> Tensor:
        parts = make.boxes(2, count)[..., :6], make.constant(2, count, 4) - 0.5
        return torch.cat(parts, dim=-1).requires_grad_()

    rows, columns = make.sizes((5, 9), (9, 270))
    return {"a": boxes(rows), "b": boxes(columns)}


@declare(_oriented_iou, _example)
def oriented_box_iou(a: Tensor, b: Tensor, *, aligned: bool = False) -> Tensor:
    """Returns the IoU of freely rotated boxes. Both arguments get deterministic gradients.

    A box is ``[x, y, z, dx, dy, dz, qw, qx, qy, qz]``: its centre, its sizes along its own axes,
    and the quaternion that turns those axes into the world's frame. The quaternion may have any
    length but zero. `dp_kernels.convert` makes such boxes from other forms.

    A box is empty if a size is not positive, its quaternion is zero or a value is not finite. It
    then overlaps nothing. Pairs that do not overlap have no gradient.

    Args:
        a: ``[..., N, 10]``.
        b: ``[..., M, 10]``. The leading axes broadcast with those of `a`.
        aligned: compare box i of `a` with box i of `b` only.

    Returns:
        ``[..., N, M]``, or ``[..., N]`` when aligned. It is float64 if an input is, else float32.
    """
    call, a, b = checked_pair("oriented_box_iou", a, b, aligned, width=10)
    return call.run(_oriented_iou, a, b, bool(aligned))

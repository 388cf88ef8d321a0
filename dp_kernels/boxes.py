"""Overlap and suppression of boxes that turn about z alone.

Geometry is computed in float64 whatever the inputs' dtype. A box with a size that is not positive,
or with a value that is not finite, is empty: it overlaps nothing and its gradient is zero.
"""

import math
from typing import Any

import torch
from torch import Tensor

from dp_kernels.checks import INTEGERS, Arguments, widened
from dp_kernels.dispatch import refuse_derivative


def box_iou_bev(a: Tensor, b: Tensor, *, aligned: bool = False) -> Tensor:
    """IoU of the footprints; z and dz play no part. Otherwise as `box_iou_3d`."""
    return _iou(a, b, aligned, in_3d=False)


def box_iou_3d(a: Tensor, b: Tensor, *, aligned: bool = False) -> Tensor:
    """IoU of the volumes, with deterministic gradients for both arguments.

    Args:
        a: ``[..., N, 7]``, as ``[x, y, z, dx, dy, dz, yaw]``.
        b: ``[..., M, 7]``. The leading axes broadcast with those of `a`.
        aligned: compare box i of `a` with box i of `b` only.

    Returns:
        ``[..., N, M]``, or ``[..., N]`` when aligned; float64 if an input is, else float32.
    """
    return _iou(a, b, aligned, in_3d=True)


def batched_nms_3d(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    max_keep: int,
    *,
    labels: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Greedy non-maximum suppression in each sample, with no host synchronisation.

    A box is dropped when its 3D IoU with a kept one exceeds the threshold. Equal scores go to the
    lower index, and NaN ranks highest, as in `torch.sort`.

    Args:
        boxes: ``[B, N, 7]``.
        scores: ``[B, N]``.
        labels: ``[B, N]`` integers. If given, a box suppresses only those of its own label.

    Returns:
        Kept indices ``[B, max_keep]`` by falling score, padded with -1, and their counts ``[B]``.
    """
    check = Arguments("batched_nms_3d")
    check.tensor("boxes", boxes, "B N 7")
    check.tensor("scores", scores, "B N")
    check.count("max_keep", max_keep, least=0)
    if not 0 <= iou_threshold <= 1:
        raise ValueError(f"batched_nms_3d: iou_threshold must be in [0, 1], got {iou_threshold}")
    if labels is not None:
        check.tensor("labels", labels, "B N", INTEGERS)
        labels = labels.long().contiguous()
    order = scores.argsort(dim=1, descending=True, stable=True).contiguous()
    return torch.ops.dp_kernels.batched_nms_3d(
        boxes.detach().double().contiguous(), order, labels, iou_threshold, max_keep
    )


def _iou(a: Tensor, b: Tensor, aligned: bool, in_3d: bool) -> Tensor:
    check = Arguments("box_iou_3d" if in_3d else "box_iou_bev")
    check.tensor("a", a, "... N 7")
    check.tensor("b", b, "... N 7" if aligned else "... M 7")
    if any(
        i != j and i != 1 and j != 1 for i, j in zip(a.shape[-3::-1], b.shape[-3::-1], strict=False)
    ):
        raise ValueError(
            f"{check.op}: the leading axes of a and b must broadcast, "
            f"got shapes {list(a.shape)} and {list(b.shape)}"
        )
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    dtype = widened(torch.promote_types(a.dtype, b.dtype))
    a, b = (
        t.to(dtype).expand(*batch, -1, 7).reshape(math.prod(batch), t.shape[-2], 7).contiguous()
        for t in (a, b)
    )
    iou = torch.ops.dp_kernels.box_iou(a, b, aligned, in_3d)
    return iou.view(*batch, *iou.shape[1:])


@torch.library.register_fake("dp_kernels::box_iou")
def _(a: Tensor, b: Tensor, aligned: bool, in_3d: bool) -> Tensor:
    return a.new_empty(a.shape[:2] if aligned else (*a.shape[:2], b.shape[1]))


@torch.library.register_fake("dp_kernels::box_iou_backward")
def _(grad: Tensor, a: Tensor, b: Tensor, aligned: bool, in_3d: bool) -> Tensor:
    return a.new_empty(a.shape)


@torch.library.register_fake("dp_kernels::batched_nms_3d")
def _(
    boxes: Tensor, order: Tensor, labels: Tensor | None, threshold: float, max_keep: int
) -> tuple[Tensor, Tensor]:
    return order.new_empty(order.shape[0], max_keep), order.new_empty(order.shape[0])


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, bool, bool], output: Tensor) -> None:
    a, b, ctx.aligned, ctx.in_3d = inputs
    ctx.save_for_backward(a, b)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, b = ctx.saved_tensors
    gradient = torch.ops.dp_kernels.box_iou_backward
    grad_a = grad_b = None
    if ctx.needs_input_grad[0]:
        grad_a = gradient(grad.contiguous(), a, b, ctx.aligned, ctx.in_3d)
    if ctx.needs_input_grad[1]:
        swapped = grad if ctx.aligned else grad.mT
        grad_b = gradient(swapped.contiguous(), b, a, ctx.aligned, ctx.in_3d)
    return grad_a, grad_b, None, None


torch.library.register_autograd("dp_kernels::box_iou", _backward, setup_context=_save)
refuse_derivative("box_iou_backward")

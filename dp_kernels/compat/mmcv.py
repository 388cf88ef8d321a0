"""The box ops, the deformable ops and the sigmoid focal loss of `mmcv.ops`.

A 3D box is ``[x, y, z, dx, dy, dz, yaw]``, and a rectangle is ``[cx, cy, w, h, radians]``. As in
mmcv, the only overlaps that have gradients are those named `diff_`.
"""

import torch
from torch import Tensor

import dp_kernels
from dp_kernels.checks import Arguments
from dp_kernels.compat._focal import SigmoidFocalLoss, sigmoid_focal_loss
from dp_kernels.compat._mmcv_attention import (
    MultiScaleDeformableAttention,
    MultiScaleDeformableAttnFunction,
    multi_scale_deformable_attn_pytorch,
)
from dp_kernels.compat._mmcv_convolutions import (
    DeformConv2d,
    DeformConv2dPack,
    ModulatedDeformConv2d,
    ModulatedDeformConv2dPack,
    deform_conv2d,
    modulated_deform_conv2d,
)
from dp_kernels.compat._shared import centered, detached, without_yaw
from dp_kernels.convert import from_mmcv

__all__ = [
    "DeformConv2d",
    "DeformConv2dPack",
    "ModulatedDeformConv2d",
    "ModulatedDeformConv2dPack",
    "MultiScaleDeformableAttention",
    "MultiScaleDeformableAttnFunction",
    "SigmoidFocalLoss",
    "box_iou_rotated",
    "boxes_iou3d",
    "boxes_overlap_bev",
    "deform_conv2d",
    "diff_iou_rotated_2d",
    "diff_iou_rotated_3d",
    "modulated_deform_conv2d",
    "multi_scale_deformable_attn_pytorch",
    "nms3d",
    "nms3d_normal",
    "nms_rotated",
    "points_in_boxes_all",
    "points_in_boxes_cpu",
    "points_in_boxes_part",
    "sigmoid_focal_loss",
]


def boxes_overlap_bev(boxes_a: Tensor, boxes_b: Tensor) -> Tensor:
    """Returns the area ``[M, N]`` that the boxes' footprints share."""
    return dp_kernels.box_intersection_bev(*detached(boxes_a, boxes_b))


def boxes_iou3d(boxes_a: Tensor, boxes_b: Tensor) -> Tensor:
    """Returns the 3D IoU ``[M, N]`` of boxes whose z is at their centre."""
    return dp_kernels.box_iou_3d(*detached(boxes_a, boxes_b))


def nms3d(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Returns the kept indices. Despite its name, it compares footprints and ignores height."""
    return dp_kernels.nms_bev(boxes, scores, iou_threshold)


def nms3d_normal(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """As `nms3d`, with every yaw taken as 0."""
    return dp_kernels.nms_bev(without_yaw(boxes), scores, iou_threshold)


def box_iou_rotated(
    bboxes1: Tensor,
    bboxes2: Tensor,
    mode: str = "iou",
    aligned: bool = False,
    clockwise: bool = True,
) -> Tensor:
    """Returns the overlap ``[N, M]`` of rectangles, or ``[N]`` if `aligned`.

    The mode "iof" divides the shared area by that of the rectangle of `bboxes1`.
    """
    if mode not in ("iou", "iof"):
        raise ValueError(f'box_iou_rotated: mode must be "iou" or "iof", got {mode!r}')
    bboxes1, bboxes2 = detached(bboxes1, bboxes2)
    a = from_mmcv(bboxes1, clockwise=clockwise)
    b = from_mmcv(bboxes2, clockwise=clockwise)
    if mode == "iou":
        return dp_kernels.box_iou_bev(a, b, aligned=aligned)
    shared = dp_kernels.box_intersection_bev(a, b, aligned=aligned)
    areas = a[..., 3].to(shared.dtype) * a[..., 4]
    areas = areas.where(areas > 0, 1)
    return shared.div_(areas if aligned else areas[..., None])


def nms_rotated(
    dets: Tensor,
    scores: Tensor,
    iou_threshold: float,
    labels: Tensor | None = None,
    clockwise: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Returns the kept rectangles with their scores ``[K, 6]``, and their indices.

    For no rectangles it returns them and None, as mmcv does. `labels` may be floats.
    """
    if len(dets) == 0:
        return dets, None
    if dets.shape[1:] != (5,):
        raise ValueError(f"nms_rotated: dets must have shape [N, 5], got {list(dets.shape)}")
    boxes = from_mmcv(dets, clockwise=clockwise)
    labels = None if labels is None else labels.long()
    kept = dp_kernels.nms_bev(boxes, scores, iou_threshold, labels=labels)
    return torch.cat([dets, scores[:, None]], dim=1).index_select(0, kept), kept


def diff_iou_rotated_2d(box1: Tensor, box2: Tensor) -> Tensor:
    """Returns the IoU ``[B, N]`` of matched rectangles ``[B, N, 5]``."""
    return dp_kernels.box_iou_bev(from_mmcv(box1), from_mmcv(box2), aligned=True)


def diff_iou_rotated_3d(box3d1: Tensor, box3d2: Tensor) -> Tensor:
    """Returns the IoU ``[B, N]`` of matched boxes ``[B, N, 7]``, whose z is at their centre."""
    return dp_kernels.box_iou_3d(box3d1, box3d2, aligned=True)


def points_in_boxes_part(points: Tensor, boxes: Tensor) -> Tensor:
    """Returns each point's first box or -1, as int32 ``[B, M]``. A box's z is at its bottom."""
    return dp_kernels.points_to_boxes(points, _centered("points_in_boxes_part", boxes)).int()


def points_in_boxes_all(points: Tensor, boxes: Tensor) -> Tensor:
    """Returns 1 where a box holds a point, as int32 ``[B, M, T]``. A box's z is at its bottom."""
    return dp_kernels.points_in_boxes(points, _centered("points_in_boxes_all", boxes)).int()


points_in_boxes_cpu = points_in_boxes_all


def _centered(function: str, boxes: Tensor) -> Tensor:
    Arguments(function).tensor("boxes", boxes, "B T 7")
    return centered(boxes)

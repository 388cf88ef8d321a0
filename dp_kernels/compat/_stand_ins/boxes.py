"""The overlaps, NMS and points in boxes of mmcv and OpenPCDet, and the overlaps of KITTI's metric.

The overlaps are exact, where the originals' are not. Their other conventions are kept.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

import dp_kernels
from dp_kernels.compat import mmcv
from dp_kernels.compat._shared import detached, without_yaw
from dp_kernels.compat._stand_ins.buffers import fill
from dp_kernels.convert import from_mmcv

# mmcv takes a point only if it is strictly within the side faces, in float32.
JUST_UNDER_ONE = 1 - 2.0**-24
# OpenPCDet adds these to each side of a footprint.
PCDET_GPU_MARGIN = 1e-5
PCDET_CPU_MARGIN = 1e-2


def overlap_bev(a: Tensor, b: Tensor, out: Tensor) -> None:
    fill(out, dp_kernels.box_intersection_bev(*detached(a, b)))


def paired_overlap_bev(a: Tensor, b: Tensor, out: Tensor) -> None:
    fill(out, dp_kernels.box_intersection_bev(*detached(a, b), aligned=True))


def iou_bev(a: Tensor, b: Tensor, out: Tensor) -> None:
    fill(out, dp_kernels.box_iou_bev(*detached(a, b)))


def box_iou_rotated(a: Tensor, b: Tensor, out: Tensor, mode_flag: int, aligned: bool) -> None:
    """A `mode_flag` of 1 divides by the first rectangle's area."""
    if mode_flag:
        fill(out, mmcv.box_iou_rotated(a[:, :5], b[:, :5], "iof", aligned))
    else:
        fill(out, dp_kernels.box_iou_bev(_footprints(a), _footprints(b), aligned=aligned))


def _footprints(rectangles: Tensor) -> Tensor:
    """Returns boxes for rectangles ``[N, 5]`` in one launch. A sixth column is ignored."""
    if rectangles.requires_grad:
        rectangles = rectangles.detach()
    columns = 0, 1, 2, 2, 3, 2, 4  # the width also serves as z and dz
    return rectangles.index_select(1, _constant(columns, torch.int64, rectangles.device))


@cache
def _constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device)


def nms_rotated(dets: Tensor, scores: Tensor, order: Tensor, ordered: Tensor, *rest: Any) -> Tensor:
    """`rest` ends with the threshold and a flag. As in mmcv, labels have no effect."""
    threshold = rest[-2]
    if dets.is_cpu:  # where mmcv also suppresses at an IoU equal to the threshold
        threshold *= JUST_UNDER_ONE
    return dp_kernels.nms_bev(_footprints(dets), scores, threshold)


def nms_sorted(boxes: Tensor, keep: Tensor, threshold: float) -> int:
    """Writes the kept indices of boxes that are sorted by score, and returns their count."""
    count = boxes.shape[0]
    kept = dp_kernels.nms_bev(boxes, boxes.new_zeros(count), threshold)  # ties keep their order
    count = kept.shape[0]
    keep[:count] = kept
    return count


def nms_sorted_normal(boxes: Tensor, keep: Tensor, threshold: float) -> int:
    return nms_sorted(without_yaw(boxes), keep, threshold)


def nms3d_forward(boxes: Tensor, keep: Tensor, count: Tensor, nms_overlap_thresh: float) -> None:
    count.fill_(nms_sorted(boxes, keep, nms_overlap_thresh))


def nms3d_normal_forward(
    boxes: Tensor, keep: Tensor, count: Tensor, nms_overlap_thresh: float
) -> None:
    count.fill_(nms_sorted_normal(boxes, keep, nms_overlap_thresh))


def _as_in_mmcv(boxes: Tensor) -> Tensor:
    """Moves z to the centre and narrows the footprint, in float64 and in two launches."""
    device = boxes.device
    scales = _constant((1, 1, 1, JUST_UNDER_ONE, JUST_UNDER_ONE, 1, 1), torch.float64, device)
    rise = _constant((0, 0, 0.5, 0, 0, 0, 0), torch.float64, device)
    if boxes.requires_grad:
        boxes = boxes.detach()
    return (boxes * scales).addcmul_(boxes[..., 5:6], rise)


def points_in_boxes_part_forward(boxes: Tensor, points: Tensor, out: Tensor) -> None:
    out.copy_(dp_kernels.points_to_boxes(points, _as_in_mmcv(boxes)))


def points_in_boxes_all_forward(boxes: Tensor, points: Tensor, out: Tensor) -> None:
    out.copy_(dp_kernels.points_in_boxes(points, _as_in_mmcv(boxes)))


def points_in_boxes_cpu_forward(boxes: Tensor, points: Tensor, out: Tensor) -> None:
    out.copy_(dp_kernels.points_in_boxes(points, _as_in_mmcv(boxes)).mT)


def _with_margin(boxes: Tensor, margin: float) -> Tensor:
    growth = 0, 0, 0, 2 * margin, 2 * margin, 0, 0
    return boxes.detach() + _constant(growth, torch.float64, boxes.device)


def points_in_boxes_gpu(boxes: Tensor, points: Tensor, out: Tensor) -> None:
    out.copy_(dp_kernels.points_to_boxes(points, _with_margin(boxes, PCDET_GPU_MARGIN)))


def points_in_boxes_cpu(boxes: Tensor, points: Tensor, out: Tensor) -> None:
    out.copy_(dp_kernels.points_in_boxes(points, _with_margin(boxes, PCDET_CPU_MARGIN)).mT)


def rotate_iou_gpu_eval(
    boxes: np.ndarray, query_boxes: np.ndarray, criterion: int = -1, device_id: int = 0
) -> np.ndarray:
    """Returns the overlaps ``[N, K]`` of rectangles in a camera's x and z, found on the CPU.

    The shared area is divided by the union if `criterion` is -1, by the query's area if it is 0,
    by the box's if it is 1, and otherwise by nothing.
    """
    a = from_mmcv(torch.from_numpy(boxes.astype(np.float32)), clockwise=False)
    b = from_mmcv(torch.from_numpy(query_boxes.astype(np.float32)), clockwise=False)
    if criterion == -1:
        return dp_kernels.box_iou_bev(a, b).numpy()
    shared = dp_kernels.box_intersection_bev(a, b)
    if criterion == 0:
        shared /= b[:, 3] * b[:, 4]
    elif criterion == 1:
        shared /= a[:, 3:4] * a[:, 4:5]
    return shared.numpy()

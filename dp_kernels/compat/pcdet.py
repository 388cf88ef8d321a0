"""OpenPCDet's `iou3d_nms_utils`, and the points in boxes of its `roiaware_pool3d_utils`.

A box is ``[x, y, z, dx, dy, dz, heading]``, with z at its centre. No result has a gradient.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

import dp_kernels
from dp_kernels.compat._shared import detached, without_yaw

__all__ = [
    "boxes_aligned_iou3d_gpu",
    "boxes_bev_iou_cpu",
    "boxes_iou3d_gpu",
    "boxes_iou_bev",
    "nms_gpu",
    "nms_normal_gpu",
    "paired_boxes_iou3d_gpu",
    "points_in_boxes_cpu",
    "points_in_boxes_gpu",
]

Array = Tensor | np.ndarray


def _as_tensor(values: Array) -> Tensor:
    """Returns an array of any dtype as a float32 tensor, as OpenPCDet does."""
    return torch.from_numpy(values.astype(np.float32)) if isinstance(values, np.ndarray) else values


def boxes_iou_bev(boxes_a: Tensor, boxes_b: Tensor) -> Tensor:
    """Returns the IoU ``[N, M]`` of the boxes' footprints."""
    return dp_kernels.box_iou_bev(*detached(boxes_a, boxes_b))


def boxes_bev_iou_cpu(boxes_a: Array, boxes_b: Array) -> Array:
    """As `boxes_iou_bev`. It also takes arrays, and returns one if `boxes_b` is one."""
    iou = boxes_iou_bev(_as_tensor(boxes_a), _as_tensor(boxes_b))
    return iou.numpy() if isinstance(boxes_b, np.ndarray) else iou


def boxes_iou3d_gpu(boxes_a: Tensor, boxes_b: Tensor) -> Tensor:
    """Returns the 3D IoU ``[N, M]``."""
    return dp_kernels.box_iou_3d(*detached(boxes_a, boxes_b))


def paired_boxes_iou3d_gpu(boxes_a: Tensor, boxes_b: Tensor) -> Tensor:
    """Returns the 3D IoU ``[N]`` of matched boxes."""
    return dp_kernels.box_iou_3d(*detached(boxes_a, boxes_b), aligned=True)


def boxes_aligned_iou3d_gpu(boxes_a: Tensor, boxes_b: Tensor) -> Tensor:
    """Returns the 3D IoU ``[N, 1]`` of matched boxes."""
    return paired_boxes_iou3d_gpu(boxes_a, boxes_b).unsqueeze(-1)


def nms_gpu(
    boxes: Tensor, scores: Tensor, thresh: float, pre_maxsize: int | None = None, **kwargs: Any
) -> tuple[Tensor, None]:
    """Returns the indices that NMS of the footprints keeps among the best `pre_maxsize`, and None.

    Other keywords are ignored, because OpenPCDet passes its whole NMS configuration.
    """
    if pre_maxsize is None or pre_maxsize >= len(scores):
        return dp_kernels.nms_bev(boxes, scores, thresh), None
    best = scores.argsort(descending=True, stable=True)[:pre_maxsize]
    return best[dp_kernels.nms_bev(boxes[best], scores[best], thresh)], None


def nms_normal_gpu(
    boxes: Tensor, scores: Tensor, thresh: float, **kwargs: Any
) -> tuple[Tensor, None]:
    """As `nms_gpu` on all boxes, with every heading taken as 0."""
    return dp_kernels.nms_bev(without_yaw(boxes), scores, thresh), None


def points_in_boxes_cpu(points: Array, boxes: Array) -> Array:
    """Returns 1 where a box holds a point, as int32 ``[boxes, points]``: an array if `boxes` is."""
    inside = dp_kernels.points_in_boxes(_as_tensor(points), _as_tensor(boxes)).int().mT
    return inside.numpy() if isinstance(boxes, np.ndarray) else inside


def points_in_boxes_gpu(points: Tensor, boxes: Tensor) -> Tensor:
    """Returns each point's first box or -1, as int32 ``[B, M]``."""
    return dp_kernels.points_to_boxes(points, boxes).int()

"""Arithmetic on 2D boxes ``[..., 4]``: left, top, right and bottom. An empty one is padding."""

import torch
from torch import Tensor
from torch.nn import functional as F

import dp_kernels


def center_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """The boxes' centres and sizes, each ``[..., 2]``."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]


def to_sides(boxes: Tensor, points: Tensor) -> Tensor:
    """The distances from points ``[..., 2]`` to the four sides. All are positive inside a box."""
    return torch.cat([points - boxes[..., :2], boxes[..., 2:] - points], dim=-1)


def from_sides(sides: Tensor, points: Tensor) -> Tensor:
    """The inverse of `to_sides`."""
    return torch.cat([points - sides[..., :2], points + sides[..., 2:]], dim=-1)


def clipped(boxes: Tensor, windows: Tensor) -> Tensor:
    """The part of each box that lies in its window, which is a box too."""
    first = windows[..., None, :2]
    last = windows[..., None, 2:]
    return boxes.unflatten(-1, (2, 2)).maximum(first).minimum(last).flatten(-2)


def as_footprints(boxes: Tensor) -> Tensor:
    """``[..., 7]``: 3D boxes whose overlaps in the bird's-eye view are those of the 2D boxes."""
    center, size = center_and_size(boxes)
    yaw = 0 * size[..., :1]
    return torch.cat([F.pad(center, (0, 1)), F.pad(size, (0, 1), value=1), yaw], dim=-1)


def nms(
    boxes: Tensor, scores: Tensor, iou: float, max_keep: int, labels: Tensor | None = None
) -> Tensor:
    """NMS of boxes ``[B, N, 4]``: indices ``[B, max_keep]`` by falling score, padded with -1."""
    kept, _ = dp_kernels.batched_nms_bev(as_footprints(boxes), scores, iou, max_keep, labels=labels)
    return kept

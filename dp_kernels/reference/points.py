"""Every point against every box, by broadcasting."""

import torch
from torch import Tensor

from dp_kernels.convert import oriented_to_matrix
from dp_kernels.reference.angles import cos_and_sin
from dp_kernels.reference.oriented import is_solid


def points_in_boxes(points: Tensor, boxes: Tensor) -> Tensor:
    x, y, z = (points[..., :, None, :] - boxes[..., None, :, :3]).unbind(-1)
    dx, dy, dz, yaw = boxes[..., None, :, 3:].unbind(-1)
    cos, sin = cos_and_sin(yaw)
    along = x * cos + y * sin
    across = y * cos - x * sin
    has_volume = boxes.isfinite().all(-1) & (boxes[..., 3:6] > 0).all(-1)
    is_inside = (along.abs() <= dx / 2) & (across.abs() <= dy / 2) & (z.abs() <= dz / 2)
    return is_inside & has_volume[..., None, :]


def points_in_oriented_boxes(points: Tensor, boxes: Tensor) -> Tensor:
    center, size, axes = oriented_to_matrix(boxes[..., None, :, :])
    x, y, z = (points[..., :, None, :] - center).unbind(-1)
    is_inside = is_solid(boxes)[..., None, :]
    for k in range(3):
        along = x * axes[..., 0, k] + y * axes[..., 1, k] + z * axes[..., 2, k]
        is_inside = is_inside & (along.abs() <= size[..., k] / 2)
    return is_inside


def points_to_boxes(points: Tensor, boxes: Tensor) -> Tensor:
    return _lowest_index(points_in_boxes(points, boxes))


def points_to_oriented_boxes(points: Tensor, boxes: Tensor) -> Tensor:
    return _lowest_index(points_in_oriented_boxes(points, boxes))


def _lowest_index(is_inside: Tensor) -> Tensor:
    count = is_inside.shape[-1]
    from_end = torch.arange(-count, 0, device=is_inside.device).where(is_inside, 0)
    lowest = torch.nn.functional.pad(from_end, (0, 1)).amin(-1)
    return (lowest + count).where(lowest < 0, -1)

"""Every point against every box, by broadcasting."""

import torch
from torch import Tensor

from dp_kernels.reference.angles import cos_and_sin


def points_in_boxes(points: Tensor, boxes: Tensor) -> Tensor:
    x, y, z = (points[..., :, None, :] - boxes[..., None, :, :3]).unbind(-1)
    dx, dy, dz, yaw = boxes[..., None, :, 3:].unbind(-1)
    cos, sin = cos_and_sin(yaw)
    along, across = x * cos + y * sin, y * cos - x * sin
    is_solid = boxes.isfinite().all(-1) & (boxes[..., 3:6] > 0).all(-1)
    is_inside = (along.abs() <= dx / 2) & (across.abs() <= dy / 2) & (z.abs() <= dz / 2)
    return is_inside & is_solid[..., None, :]


def points_to_boxes(points: Tensor, boxes: Tensor) -> Tensor:
    count = boxes.shape[-2]
    from_end = torch.arange(-count, 0, device=boxes.device).where(points_in_boxes(points, boxes), 0)
    lowest = torch.nn.functional.pad(from_end, (0, 1)).amin(-1)
    return (lowest + count).where(lowest < 0, -1)

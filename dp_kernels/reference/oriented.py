"""The IoU of freely rotated boxes, by clipping one box's faces in the frame of the other."""

import torch
from torch import Tensor

from dp_kernels._core.polyhedra import volume_in_cube
from dp_kernels.convert import oriented_to_corners, oriented_to_matrix


def is_solid(boxes: Tensor) -> Tensor:
    return boxes.isfinite().all(-1) & (boxes[..., 3:6] > 0).all(-1) & (boxes[..., 6:] != 0).any(-1)


def oriented_box_iou(a: Tensor, b: Tensor, *, aligned: bool = False) -> Tensor:
    if not aligned:
        a = a[..., :, None, :]
        b = b[..., None, :, :]
    is_valid = is_solid(a) & is_solid(b)
    a = a.where(is_solid(a)[..., None], 1)
    b = b.where(is_solid(b)[..., None], 1)
    center, size, axes = oriented_to_matrix(b)
    around_zero = torch.cat([torch.zeros_like(a[..., :3]), a[..., 3:]], dim=-1)
    corners = oriented_to_corners(around_zero) + (a[..., :3] - center)[..., None, :]
    local = (corners[..., None] * axes[..., None, :, :]).sum(-2) / (size[..., None, :] / 2)
    shared = volume_in_cube(local) * size.prod(-1) / 8
    return (shared / (a[..., 3:6].prod(-1) + size.prod(-1) - shared)).where(is_valid, 0)

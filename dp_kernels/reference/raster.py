"""Pillars by testing every pixel's ray against every box at once."""

import torch
from torch import Tensor

from dp_kernels.structures import Raster


def _in_box_frame(vectors: Tensor, yaw: Tensor) -> Tensor:
    x, y, z = vectors.unbind(-1)
    rotated = x * yaw.cos() + y * yaw.sin(), y * yaw.cos() - x * yaw.sin(), z
    return torch.stack(torch.broadcast_tensors(*rotated), dim=-1)


def rasterize_pillars(
    boxes: Tensor, features: Tensor, background: Tensor, projection: Tensor, size: tuple[int, int]
) -> Raster:
    exact = torch.promote_types(features.dtype, torch.float32)
    v, u = torch.meshgrid(*(torch.arange(n, device=boxes.device) for n in size), indexing="ij")
    pixels = torch.stack([u, v, torch.ones_like(u)], dim=-1).to(exact)
    projection = projection.to(exact)
    inverse = torch.linalg.inv(projection[..., :3])[:, None, None]
    eye = -(inverse * projection[:, None, None, None, :, 3]).sum(-1)
    rays = (inverse * pixels[:, :, None]).sum(-1)  # [B, H, W, 3]

    boxes = boxes.to(exact)[:, None, None]
    origin = _in_box_frame(eye[..., None, :] - boxes[..., :3], boxes[..., 6])
    direction = _in_box_frame(rays[..., None, :], boxes[..., 6])
    half = boxes[..., 3:6] / 2
    planes = (-half - origin) / direction, (half - origin) / direction
    enter = torch.minimum(*planes).amax(-1).clamp(min=0)
    hit = (enter < torch.maximum(*planes).amin(-1)) & (half > 0).all(-1) & boxes.isfinite().all(-1)

    # The background comes first and lies infinitely far away, so it wins where nothing is hit.
    distances = torch.nn.functional.pad(enter.where(hit, torch.inf), (1, 0), value=torch.inf)
    depth, row = distances.min(-1)
    table = torch.cat([background[:, None], features], dim=1)
    image = table[torch.arange(len(table), device=table.device)[:, None, None], row]
    return Raster(image.movedim(-1, 1), depth.where(row > 0, 0), row - 1)

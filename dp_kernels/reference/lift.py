"""The lift as CaDDN computes it: an outer product, a 5D `grid_sample` and a 1 × 1 convolution."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from dp_kernels.structures import DepthBins, VoxelGrid


def frustum_coordinates(projection: Tensor, grid: VoxelGrid, bins: DepthBins) -> Tensor:
    """Returns each voxel's (u, v, depth bin) as ``[B, Z, Y, X, 3]``, or -2 where it has none."""
    centers = grid.centers(projection.dtype, projection.device)
    rows = projection[:, None, None, None]
    uw, vw, w = ((rows[..., :3] * centers[..., None, :]).sum(-1) + rows[..., 3]).unbind(-1)
    near, far, count = bins.near, bins.far, bins.count
    if bins.spacing == "lid":
        i = (torch.sqrt(1 + 4 * count * (count + 1) * (w - near) / (far - near)) - 1) / 2
    elif bins.spacing == "uniform":
        i = count * (w - near) / (far - near)
    else:
        i = count * (w.log1p() - math.log1p(near)) / (math.log1p(far) - math.log1p(near))
    coordinates = torch.stack([uw / w, vw / w, i], dim=-1)
    valid = (w > 0) & coordinates.isfinite().all(-1)
    return torch.where(valid[..., None], coordinates, -2)


def frustum_to_voxel(
    features: Tensor, depth: Tensor, projection: Tensor, grid: VoxelGrid, bins: DepthBins
) -> Tensor:
    volume = features[:, :, None] * depth[:, None]
    exact = torch.promote_types(volume.dtype, torch.float32)
    coordinates = frustum_coordinates(projection.to(exact), grid, bins)
    # With align_corners=True an axis of one cell has no coordinates; this form is the same sample.
    normalized = (2 * coordinates + 1) / coordinates.new_tensor(volume.shape[:1:-1]) - 1
    voxels = F.grid_sample(volume.to(exact), normalized.clamp(-4, 4), align_corners=False)
    return voxels.to(volume.dtype)


def bev_collapse(voxels: Tensor, weight: Tensor) -> Tensor:
    return F.conv2d(voxels.flatten(1, 2), weight[:, :, None, None])


def frustum_to_bev(
    features: Tensor,
    depth: Tensor,
    projection: Tensor,
    grid: VoxelGrid,
    bins: DepthBins,
    weight: Tensor,
) -> Tensor:
    return bev_collapse(frustum_to_voxel(features, depth, projection, grid, bins), weight)

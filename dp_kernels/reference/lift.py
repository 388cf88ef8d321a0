"""The lift as CaDDN computes it: an outer product, a 5D `grid_sample` and a 1 × 1 convolution."""

import math
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from dp_kernels.structures import DepthBins, VoxelGrid


def project_centers(projection: Tensor, grid: VoxelGrid) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each voxel's u, v and depth w, as ``[..., Z, Y, X]``."""
    centers = grid.centers(projection.dtype, projection.device)
    rows = projection[..., None, None, None, :, :]
    uw, vw, w = ((rows[..., :3] * centers[..., None, :]).sum(-1) + rows[..., 3]).unbind(-1)
    return uw / w, vw / w, w


def frustum_coordinates(projection: Tensor, grid: VoxelGrid, bins: DepthBins | None) -> Tensor:
    """Returns each voxel's (u, v, depth bin) as ``[B, Z, Y, X, 3]``, or -2 where it has none."""
    u, v, w = project_centers(projection, grid)
    coordinates = torch.stack([u, v, _bin_at(w, bins) if bins else 0 * w], dim=-1)
    valid = (w > 0) & coordinates.isfinite().all(-1)
    return torch.where(valid[..., None], coordinates, -2)


def _bin_at(w: Tensor, bins: DepthBins) -> Tensor:
    index = _index_at(w, bins)
    return index if bins.align_corners else index * bins.count / (bins.count - 1) - 0.5


def _index_at(w: Tensor, bins: DepthBins) -> Tensor:
    near = bins.near
    far = bins.far
    count = bins.count
    if bins.spacing == "lid":
        return (torch.sqrt(1 + 4 * count * (count + 1) * (w - near) / (far - near)) - 1) / 2
    if bins.spacing == "uniform":
        return count * (w - near) / (far - near)
    return count * (w.log1p() - math.log1p(near)) / (math.log1p(far) - math.log1p(near))


def frustum_to_voxel(
    features: Tensor,
    depth: Tensor | None,
    projection: Tensor,
    grid: VoxelGrid,
    bins: DepthBins | None,
    *,
    reduce: Literal["sum", "mean"] = "sum",
) -> Tensor:
    volume = features.unsqueeze(-3)
    volume = volume if depth is None else volume * depth.unsqueeze(-4)
    exact = torch.promote_types(volume.dtype, torch.float32)
    coordinates = frustum_coordinates(projection.to(exact).flatten(0, -3), grid, bins)
    # With align_corners=True an axis of one cell has no coordinates; this form is the same sample.
    count, height, width = volume.shape[-3:]
    sizes = [coordinates.new_full((), n) for n in (width, height, count)]  # no copy from the host
    normalized = (2 * coordinates + 1) / torch.stack(sizes) - 1
    images = volume.to(exact).flatten(0, -5)
    voxels = F.grid_sample(images, normalized.clamp(-4, 4), align_corners=False)
    if features.dim() == 5:
        voxels = voxels.unflatten(0, features.shape[:2]).sum(dim=1)
    if features.dim() == 5 and reduce == "mean":
        u, v, w = project_centers(projection.to(exact), grid)
        sees = (w > 0) & w.isfinite() & (u > -1) & (u < width) & (v > -1) & (v < height)
        voxels = voxels / sees.sum(dim=1, keepdim=True).clamp(min=1)
    return voxels.to(volume.dtype)


def bev_collapse(voxels: Tensor, weight: Tensor) -> Tensor:
    return F.conv2d(voxels.flatten(1, 2), weight[:, :, None, None])


def frustum_to_bev(
    features: Tensor,
    depth: Tensor | None,
    projection: Tensor,
    grid: VoxelGrid,
    bins: DepthBins | None,
    weight: Tensor,
    *,
    reduce: Literal["sum", "mean"] = "sum",
) -> Tensor:
    voxels = frustum_to_voxel(features, depth, projection, grid, bins, reduce=reduce)
    return bev_collapse(voxels, weight)

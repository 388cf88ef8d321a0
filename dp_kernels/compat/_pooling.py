"""Brings other libraries' points and cells into the form that `dp_kernels.bev_pool` takes."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

import dp_kernels
from dp_kernels.compat._shared import call_without_autocast

Size = int | Tensor


def pool(features: Tensor, depth: Tensor | None, cells: Tensor, shape: Sequence[int]) -> Tensor:
    """Pools into a grid of this (X, Y, Z). Without a depth, each point has features of its own."""
    if depth is None:
        depth = features.new_ones(()).expand(cells.shape)
    elif depth.dtype is not features.dtype:
        depth = depth.to(features.dtype)
    return call_without_autocast(dp_kernels.bev_pool, features, depth, cells, _grid(*shape))


@lru_cache(maxsize=64)
def _grid(nx: int, ny: int, nz: int) -> dp_kernels.VoxelGrid:
    return dp_kernels.VoxelGrid((0, 0, 0), (1, 1, 1), (nx, ny, nz))


def flat_cells(coordinates: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    """Returns the flat index of coordinates whose first is the fastest, or -1 if one is outside."""
    cells = torch.zeros_like(coordinates[0], dtype=torch.int32)
    is_inside = torch.ones_like(cells, dtype=torch.bool)
    for index, size in zip(coordinates[::-1], sizes[::-1], strict=True):
        cells.mul_(size).add_(index)
        is_inside &= (index >= 0) & (index < size)
    return cells.where(is_inside, -1)


def stacked_cells(coords: Tensor, batch: int, levels: int, height: int, width: int) -> Tensor:
    """Returns the cells of BEVFusion's (h, w, d, b), with the samples' grids stacked along z."""
    h, w, d, b = coords.long().unbind(dim=1)
    return flat_cells([w, h, d, b], [width, height, levels, batch])


def pool_points(
    feats: Tensor, coords: Tensor, batch: int, levels: int, height: int, width: int
) -> Tensor:
    """Sums `feats` ``[P, C]`` at BEVFusion's coordinates into ``[1, C, B·D, H, W]``."""
    cells = stacked_cells(coords, batch, levels, height, width).view(1, 1, 1, 1, -1)
    return pool(feats.T[None, None, :, None], None, cells, [width, height, levels * batch])


def ranked_cells(depth: Tensor, ranks_depth: Tensor, ranks_bev: Tensor) -> Tensor:
    """Returns the voxel of each entry of `depth` or -1, flattened, from BEVDet's lists."""
    voxels = ranks_bev.int()
    return voxels.new_full((depth.numel(),), -1).scatter_(0, ranks_depth.int(), voxels)


def check_ranks(depth: Tensor, cells: Tensor, ranks_depth: Tensor, ranks_feat: Tensor) -> None:
    """Raises unless BEVDet's lists say no more than `cells` does. This waits for a GPU."""
    batch, cameras, _, height, width = depth.shape
    pixels = torch.arange(batch * cameras * height * width, dtype=torch.int32, device=depth.device)
    pixels = pixels.view(batch, cameras, 1, height, width).expand(depth.shape).flatten()
    has_own_pixels = torch.equal(pixels.index_select(0, ranks_depth.int()), ranks_feat.int())
    if not has_own_pixels or (cells >= 0).count_nonzero().item() != len(ranks_depth):
        raise ValueError(
            "bev_pool_v2: each point must occur once in ranks_depth, with its own pixel in "
            "ranks_feat and a voxel in ranks_bev, as BEVDet's voxel_pooling_prepare_v2 gives them"
        )


def as_one_sample(feat: Tensor, depth: Tensor, cells: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Makes all the samples' cameras those of one sample, whose grids are stacked along z."""
    batch, cameras, depths, height, width = depth.shape
    if batch != 1:
        feat = feat.reshape(1, batch * cameras, height, width, feat.shape[4])
        depth = depth.reshape(1, batch * cameras, depths, height, width)
    return feat.permute(0, 1, 4, 2, 3), depth, cells.view_as(depth)

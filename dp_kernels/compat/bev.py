"""The pooling ops of BEVFusion, BEVDet and BEVDepth.

They take points whose cells the caller has found. `dp_kernels.frustum_cells` and `bev_pool` spare
that work, and the product of depth and features that two of these are given.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

import dp_kernels
from dp_kernels.checks import FLOATS, INTEGERS, Arguments

__all__ = ["bev_pool", "bev_pool_v2", "voxel_pooling_inference", "voxel_pooling_train"]

Size = int | Tensor


def _pool(features: Tensor, depth: Tensor | None, cells: Tensor, shape: Sequence[int]) -> Tensor:
    """Pools into a grid of this (X, Y, Z). Without a depth, each point has features of its own."""
    grid = dp_kernels.VoxelGrid((0, 0, 0), (1, 1, 1), (shape[0], shape[1], shape[2]))
    depth = features.new_ones(()).expand(cells.shape) if depth is None else depth.to(features.dtype)
    with torch.autocast(features.device.type, enabled=False):
        return dp_kernels.bev_pool(features, depth, cells, grid)


def _cells(coordinates: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    """Returns the flat index of coordinates whose first is the fastest, or -1 if one is outside."""
    cells = torch.zeros_like(coordinates[0], dtype=torch.int32)
    is_inside = torch.ones_like(cells, dtype=torch.bool)
    for index, size in zip(coordinates[::-1], sizes[::-1], strict=True):
        cells.mul_(size).add_(index)
        is_inside &= (index >= 0) & (index < size)
    return cells.where(is_inside, -1)


def _unstacked(voxels: Tensor, batch: int) -> Tensor:
    """Returns ``[B, C, Z, Y, X]`` from the voxels of samples that were stacked along z."""
    return voxels[0].unflatten(1, (batch, -1)).transpose(0, 1).contiguous()


def bev_pool(feats: Tensor, coords: Tensor, B: Size, D: Size, H: Size, W: Size) -> Tensor:
    """BEVFusion's op. Sums `feats` ``[P, C]`` at `coords` (h, w, d, b) into ``[B, C, D, H, W]``."""
    check = Arguments("bev_pool")
    check.tensor("feats", feats, "P C")
    check.tensor("coords", coords, "P 4", (*INTEGERS, *FLOATS))
    width = check.count("W", int(W), least=1)
    height = check.count("H", int(H), least=1)
    levels = check.count("D", int(D), least=1)
    batch = check.count("B", int(B), least=1)
    h, w, d, b = coords.long().unbind(dim=1)
    cells = _cells([w, h, d, b], [width, height, levels, batch]).view(1, 1, 1, 1, -1)
    voxels = _pool(feats.T[None, None, :, None], None, cells, [width, height, levels * batch])
    return _unstacked(voxels, batch)


def bev_pool_v2(
    depth: Tensor,
    feat: Tensor,
    ranks_depth: Tensor,
    ranks_feat: Tensor,
    ranks_bev: Tensor,
    bev_feat_shape: Sequence[Size],
    interval_starts: Tensor,
    interval_lengths: Tensor,
) -> Tensor:
    """BEVDet's op. Returns float32 ``[B, C, Z, Y, X]``. It needs neither the order nor intervals.

    Args:
        depth: ``[B, N, D, H, W]``.
        feat: ``[B, N, H, W, C]``.
        ranks_depth: each point's flat index in `depth`. None may occur twice.
        ranks_feat: the flat index of the same point's pixel.
        ranks_bev: the flat index of its voxel, counting through the batch.
        bev_feat_shape: (B, Z, Y, X, C).
    """
    check = Arguments("bev_pool_v2")
    batch, nz, ny, nx, _ = map(int, bev_feat_shape)
    check.tensor("depth", depth, "B N D H W")
    check.tensor("feat", feat, "B N H W C")
    pixels = torch.arange(feat.shape[:4].numel(), dtype=torch.int32, device=feat.device)
    pixels = pixels.view(feat.shape[:4])[:, :, None].expand(depth.shape).flatten()
    points = ranks_depth.long()
    cells = torch.full_like(pixels, -1).index_copy_(0, points, ranks_bev.int())
    if not (pixels.take(points) == ranks_feat).all() & ((cells >= 0).sum() == len(points)):
        raise ValueError(
            "bev_pool_v2: each point must occur once in ranks_depth, with its own pixel in "
            "ranks_feat and a voxel in ranks_bev, as BEVDet's voxel_pooling_prepare_v2 gives them"
        )
    # All the samples' cameras become those of one sample, whose grids are stacked along z.
    features = feat.float().movedim(-1, 2).flatten(0, 1)[None]
    depth = depth.flatten(0, 1)[None]
    cells = cells.view(depth.shape)
    return _unstacked(_pool(features, depth, cells, (nx, ny, nz * batch)), batch)


def _columns(function: str, geom_xyz: Tensor, voxel_num: Tensor) -> tuple[Tensor, list[int]]:
    """Returns each point's cell in a grid of one level, and that grid's (X, Y, Z)."""
    Arguments(function).tensor("geom_xyz", geom_xyz, "... 3", INTEGERS)
    nx, ny, nz = map(int, voxel_num)
    x, y, z = geom_xyz.unbind(dim=-1)
    return _cells([x, y], [nx, ny]).where((z >= 0) & (z < nz), -1), [nx, ny, 1]


def voxel_pooling_train(geom_xyz: Tensor, input_features: Tensor, voxel_num: Tensor) -> Tensor:
    """BEVDepth's op. Sums features ``[B, ..., C]`` at cells ``[B, ..., 3]`` to ``[B, C, Y, X]``."""
    cells, shape = _columns("voxel_pooling_train", geom_xyz, voxel_num)
    if input_features.shape[:-1].numel() != cells.numel():
        raise ValueError(
            "voxel_pooling_train: geom_xyz and input_features must have as many points, got shapes "
            f"{list(geom_xyz.shape)} and {list(input_features.shape)}"
        )
    batch, *rest = cells.shape
    plane = rest[-2:] if len(rest) > 1 else [1, *rest]
    cells = cells.reshape(batch, math.prod(rest[:-2]), *plane)
    features = input_features.reshape(*cells.shape, input_features.shape[-1]).movedim(-1, 2)
    return _pool(features, None, cells[:, :, None], shape).squeeze(2)


def voxel_pooling_inference(
    geom_xyz: Tensor, depth_features: Tensor, context_features: Tensor, voxel_num: Tensor
) -> Tensor:
    """BEVDepth's op, which here also has gradients. It sums over z, and returns ``[B, C, Y, X]``.

    Args:
        geom_xyz: each point's cell, as integers ``[B, N, D, H, W, 3]``.
        depth_features: ``[B·N, D, H, W]``.
        context_features: ``[B·N, C, H, W]``.
        voxel_num: the grid's (X, Y, Z).
    """
    cells, shape = _columns("voxel_pooling_inference", geom_xyz, voxel_num)
    features = context_features.unflatten(0, cells.shape[:2])
    depth = depth_features.unflatten(0, cells.shape[:2])
    return _pool(features, depth, cells, shape).squeeze(2)

"""The pooling ops of BEVFusion, BEVDet and BEVDepth.

They take points whose cells the caller has found. `dp_kernels.frustum_cells` and `bev_pool` spare
that work, and the product of depth and features that two of these are given.
"""

import math
from collections.abc import Sequence

from torch import Tensor

from dp_kernels.checks import FLOATS, INTEGERS, Arguments
from dp_kernels.compat._pooling import (
    Size,
    as_one_sample,
    check_ranks,
    flat_cells,
    pool,
    pool_points,
    ranked_cells,
)

__all__ = ["bev_pool", "bev_pool_v2", "voxel_pooling_inference", "voxel_pooling_train"]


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
    return _unstacked(pool_points(feats, coords, batch, levels, height, width), batch)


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
    cells = ranked_cells(depth, ranks_depth, ranks_bev)
    check_ranks(depth, cells, ranks_depth, ranks_feat)
    voxels = pool(*as_one_sample(feat.float(), depth, cells), (nx, ny, nz * batch))
    return _unstacked(voxels, batch)


def _columns(
    function: str, geom_xyz: Tensor, voxel_num: Tensor | Sequence[Size]
) -> tuple[Tensor, list[int]]:
    """Returns each point's cell in a grid of one level, and that grid's (X, Y, Z)."""
    Arguments(function).tensor("geom_xyz", geom_xyz, "... 3", INTEGERS)
    nx, ny, nz = map(int, voxel_num)
    x, y, z = geom_xyz.unbind(dim=-1)
    return flat_cells([x, y], [nx, ny]).where((z >= 0) & (z < nz), -1), [nx, ny, 1]


def voxel_pooling_train(
    geom_xyz: Tensor, input_features: Tensor, voxel_num: Tensor | Sequence[Size]
) -> Tensor:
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
    return pool(features, None, cells[:, :, None], shape).squeeze(2)


def voxel_pooling_inference(
    geom_xyz: Tensor,
    depth_features: Tensor,
    context_features: Tensor,
    voxel_num: Tensor | Sequence[Size],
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
    return pool(features, depth, cells, shape).squeeze(2)

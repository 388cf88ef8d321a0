"""The pooling extensions of BEVDet, BEVFusion, FlashOCC and BEVDepth. Ours needs no intervals."""

from typing import Any

import torch
from torch import Tensor

from dp_kernels.compat import bev
from dp_kernels.compat._pooling import (
    Size,
    as_one_sample,
    check_ranks,
    pool,
    pool_points,
    ranked_cells,
    stacked_cells,
)
from dp_kernels.compat._stand_ins.buffers import fill
from dp_kernels.pool import _bev_pool_backward

# A model builds its lists in one way, and checking them waits for the GPU, so once is enough.
_CHECKED_SHAPES: set[torch.Size] = set()


def bev_pool_v2_forward(
    depth: Tensor,
    feat: Tensor,
    out: Tensor,
    ranks_depth: Tensor,
    ranks_feat: Tensor,
    ranks_bev: Tensor,
    *intervals: Tensor,
) -> None:
    """`out` is ``[B, Z, Y, X, C]``. `compat.bev.bev_pool_v2` describes the other arguments."""
    batch, nz, ny, nx, _ = out.shape
    cells = ranked_cells(depth, ranks_depth, ranks_bev)
    if depth.shape not in _CHECKED_SHAPES:
        check_ranks(depth, cells, ranks_depth, ranks_feat)
        _CHECKED_SHAPES.add(depth.shape)
    voxels = pool(*as_one_sample(feat, depth, cells), (nx, ny, nz * batch))
    fill(out, voxels.permute(0, 2, 3, 4, 1))


def bev_pool_v2_backward(
    grad: Tensor,
    grad_depth: Tensor,
    grad_feat: Tensor,
    depth: Tensor,
    feat: Tensor,
    ranks_depth: Tensor,
    ranks_feat: Tensor,
    ranks_bev: Tensor,
    *intervals: Tensor,
) -> None:
    cells = ranked_cells(depth, ranks_depth, ranks_bev)
    batch, nz, ny, nx, channels = grad.shape
    stacked = grad if batch == 1 else grad.view(1, batch * nz, ny, nx, channels)
    grads = _bev_pool_backward(stacked.permute(0, 4, 1, 2, 3), *as_one_sample(feat, depth, cells))
    fill(grad_feat, grads[0].permute(0, 1, 3, 4, 2))
    fill(grad_depth, grads[1])


def bev_pool_forward(
    x: Tensor, coords: Tensor, lengths: Tensor, starts: Tensor, *sizes: Size
) -> Tensor:
    """Sums `x` ``[P, C]`` at `coords` (h, w, d, b). `sizes` is (B, D, H, W), as is the result."""
    batch, levels, height, width = map(int, sizes)
    voxels = pool_points(x, coords, batch, levels, height, width)
    return voxels.movedim(1, -1).reshape(batch, levels, height, width, x.shape[1])


def bev_pool_backward(
    grad: Tensor, coords: Tensor, lengths: Tensor, starts: Tensor, *sizes: Size
) -> Tensor:
    cells = stacked_cells(coords, *grad.shape[:4])
    rows = grad.flatten(0, 3).index_select(0, cells.clamp(min=0))
    return rows.masked_fill_(cells.unsqueeze(1) < 0, 0)


def _with_height_first(coords: Tensor) -> Tensor:
    return torch.cat([coords[:, :2].flip(1), coords[:, 2:]], dim=1)


def bev_sum_pool_forward(x: Tensor, coords: Tensor, *rest: Any) -> Tensor:
    """FlashOCC's form, whose `coords` are (w, h, d, b)."""
    return bev_pool_forward(x, _with_height_first(coords), *rest)


def bev_sum_pool_backward(grad: Tensor, coords: Tensor, *rest: Any) -> Tensor:
    return bev_pool_backward(grad, _with_height_first(coords), *rest)


def voxel_pooling_train_forward_wrapper(*arguments: Any) -> None:
    """Also notes each point's (b, y, x) for the caller's backward, or -1 if it is outside."""
    batch, _, _, nx, ny, nz, xyz, features, out, places = arguments
    sizes = [int(nx), int(ny), int(nz)]
    fill(out, bev.voxel_pooling_train(xyz, features, sizes).movedim(1, -1))
    x, y, z = xyz.unbind(dim=-1)
    is_inside = (xyz >= 0).all(dim=-1) & (x < sizes[0]) & (y < sizes[1]) & (z < sizes[2])
    samples = torch.arange(batch, dtype=xyz.dtype, device=xyz.device)[:, None].expand_as(x)
    fill(places, torch.stack([samples, y, x], dim=-1).where(is_inside[..., None], -1))


def voxel_pooling_inference_forward_wrapper(*arguments: Any) -> None:
    *_, nx, ny, nz, xyz, depth, features, out = arguments
    fill(out, bev.voxel_pooling_inference(xyz, depth, features, [nx, ny, nz]).movedim(1, -1))

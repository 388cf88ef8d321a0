"""Deformable attention as one `grid_sample` for each level."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from dp_kernels.checks import widened


def weighted_samples(
    value: Tensor, shapes: Sequence[Sequence[int]], locations: Tensor, weights: Tensor
) -> Tensor:
    """The formula alone, for finite locations and tensors of one dtype."""
    batch, queries, heads = weights.shape[:3]
    maps = value.permute(0, 2, 3, 1).flatten(0, 1).split([h * w for h, w in shapes], dim=-1)
    grids = (2 * locations - 1).transpose(1, 2).flatten(0, 1)  # [B·heads, Q, L, P, 2]
    scales = weights.transpose(1, 2).flatten(0, 1)[:, None]
    total = value.new_zeros(batch * heads, value.shape[3], queries)
    for level, (flat, shape) in enumerate(zip(maps, shapes, strict=True)):
        samples = F.grid_sample(flat.unflatten(-1, shape), grids[:, :, level], align_corners=False)
        total = total + (samples * scales[:, :, :, level]).sum(-1)
    return total.view(batch, heads * value.shape[3], queries).mT.contiguous()


def deformable_attention(
    value: Tensor, shapes: Tensor | Sequence[Sequence[int]], locations: Tensor, weights: Tensor
) -> Tensor:
    exact = widened(value.dtype)
    listed = shapes.tolist() if isinstance(shapes, Tensor) else shapes
    near = torch.where(locations.abs() < 4, locations, 4).to(exact)  # 4 is outside every map
    return weighted_samples(value.to(exact), listed, near, weights.to(exact)).to(value.dtype)

"""Deformable aggregation as one `grid_sample` for each level."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from dp_kernels.checks import widened


def deformable_aggregation(
    features: Tensor, shapes: Tensor | Sequence[Sequence[int]], locations: Tensor, weights: Tensor
) -> Tensor:
    exact = widened(features.dtype)
    listed = shapes.tolist() if isinstance(shapes, Tensor) else shapes
    batch, anchors, points, cameras, _, groups = weights.shape
    channels = features.shape[3]
    is_seen = ((locations > 0) & (locations < 1)).all(dim=-1, keepdim=True)
    places = torch.where(is_seen, locations, 4).to(exact)  # 4 is outside every map
    grid = (2 * places - 1).movedim(3, 1).flatten(0, 1)  # [B·N, A, P, 2]
    scales = torch.where(is_seen[..., None], weights, 0).to(exact).permute(4, 0, 3, 5, 1, 2)
    maps = features.to(exact).flatten(0, 1).mT.split([h * w for h, w in listed], dim=-1)
    total = features.new_zeros(batch, groups, channels // groups, anchors, dtype=exact)
    for flat, shape, scale in zip(maps, listed, scales, strict=True):
        samples = F.grid_sample(flat.unflatten(-1, shape), grid, align_corners=False)
        grouped = samples.view(batch, cameras, groups, channels // groups, anchors, points)
        total = total + (grouped * scale[:, :, :, None]).sum(dim=(1, 5))
    return total.flatten(1, 2).mT.contiguous().to(features.dtype)

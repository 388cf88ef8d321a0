"""The ops that sample feature maps at learned locations, each on `grid_sample`."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from dp_kernels import reference
from dp_kernels._core.windows import tap_pixels
from dp_kernels.reference.deform_conv import multiply_columns, split_offsets


def _levels(shapes: Tensor | None, sizes: list[int]) -> Tensor | Sequence[Sequence[int]]:
    return list(zip(sizes[::2], sizes[1::2], strict=True)) if shapes is None else shapes


def deformable_attention(
    value: Tensor, locations: Tensor, weights: Tensor, shapes: Tensor | None, sizes: list[int]
) -> Tensor:
    return reference.deformable_attention(value, _levels(shapes, sizes), locations, weights)


def deformable_aggregation(
    features: Tensor, locations: Tensor, weights: Tensor, shapes: Tensor | None, sizes: list[int]
) -> Tensor:
    return reference.deformable_aggregation(features, _levels(shapes, sizes), locations, weights)


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    window: list[int],
    planar: bool,
) -> Tensor:
    """Few runtimes have ONNX's own DeformConv, so this is a GridSample and a 1 × 1 convolution."""
    batch, channels, height, width = input.shape
    dy, dx = split_offsets(offset, weight)
    rows, columns = tap_pixels(offset.shape, weight.shape, window, offset.device)
    x = (2 * (columns + dx) + 1) / width - 1
    y = (2 * (rows + dy) + 1) / height - 1
    grid = torch.stack([x, y], dim=-1).flatten(2, 3).flatten(0, 1)  # [B·G, K·Ho, Wo, 2]
    groups = dy.shape[1]
    maps = input.to(grid.dtype).reshape(batch * groups, channels // groups, height, width)
    samples = F.grid_sample(maps, grid, align_corners=False)
    if mask is not None:
        samples = samples * mask.reshape(grid.shape[:3])[:, None]
    return multiply_columns(samples.reshape(batch, channels, *dy.shape[2:]), weight, bias)

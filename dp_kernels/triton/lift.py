"""Launches the lift's GPU kernels. Signatures are in `dp_kernels.lift`."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F
from triton import cdiv, next_power_of_2

from dp_kernels.triton import collapse_kernels, lift_kernels, pixel_kernels
from dp_kernels.triton.frustum import Frustum
from dp_kernels.triton.tiles import Tiling


class Config(NamedTuple):
    across: int
    down: int
    channels: int  # at most, in a block
    warps: int
    stages: int = 1


# For 2-byte and for 4-byte values. No GPU has timed these. They were chosen from the instruction
# and register counts for sm_90, and give the sampling kernels a thread for each cell.
CONFIGS = {
    "to_voxel_fwd": (Config(8, 4, 64, 1), Config(8, 4, 32, 1)),
    "to_bev_fwd": (Config(16, 8, 64, 4), Config(16, 8, 16, 4)),
    "scatter_bwd": (Config(8, 4, 64, 1), Config(8, 4, 32, 2)),
    "to_bev_bwd_weight": (Config(16, 8, 64, 4), Config(8, 8, 32, 4)),
    "voxel_keys": (Config(32, 8, 16, 4), Config(32, 8, 16, 4)),
    "gather_bwd": (Config(16, 1, 64, 4), Config(16, 1, 64, 4)),
    "collapse_fwd": (Config(128, 1, 64, 4, 3), Config(64, 1, 32, 4, 3)),
    "collapse_bwd": (Config(128, 1, 64, 4), Config(64, 1, 32, 4)),
    "collapse_bwd_weight": (Config(64, 1, 64, 4, 3), Config(32, 1, 64, 4, 3)),
}
OUTPUTS, BINS = 64, 128  # at most, in a block
WEIGHT_PROGRAMS = 1024  # each sums a share of the weight's gradient
SORTED_VOXELS = 2**22  # or pixels times levels, at once, unless one sample has more


def _block(size: int, most: int) -> int:
    return min(max(next_power_of_2(size), 16), most)


@cache
def _tiling(config: Config, channels: int, outputs: int) -> Tiling:
    blocks = _block(channels, config.channels), _block(outputs, OUTPUTS)
    return Tiling(*map(tl.constexpr, (channels, outputs, *blocks, config.across, config.down)))


class _Launch:
    """A kernel with its tiling of a ``[B, Y, X]`` plane."""

    def __init__(
        self, kernel: Any, like: Tensor, plane: Sequence[int], channels: int, outputs: int = 1
    ) -> None:
        config = CONFIGS[kernel.__name__][like.element_size() == 4]
        if channels % 8:  # rows that are not aligned take far more registers
            config = config._replace(channels=16)
        self.kernel, self.config, self.tiling = kernel, config, _tiling(config, channels, outputs)
        self.tiles = plane[0] * cdiv(plane[1], config.down) * cdiv(plane[2], config.across)
        self.channel_blocks = cdiv(channels, self.tiling.CHANNELS.value)
        self.output_blocks = cdiv(outputs, self.tiling.OUTPUTS.value)

    def __call__(self, grid: tuple[int, ...], *args: Any, **constants: int) -> None:
        options = {"num_warps": self.config.warps, "num_stages": self.config.stages}
        self.kernel[grid](*args, T=self.tiling, **constants, **options)

    def weight_gradient(self, grad: Tensor, weight: Tensor, *source: Any) -> Tensor:
        grid = len(weight), self.channel_blocks, self.output_blocks
        shares = min(self.tiles, max(WEIGHT_PROGRAMS // max(math.prod(grid), 1), 1))
        partials = weight.new_empty(shares, *weight.shape, dtype=torch.float32)
        self((shares * len(weight), *grid[1:]), partials, grad, self.tiles, *source)
        return partials.sum(dim=0).to(weight.dtype)


def _source(
    features: Tensor,
    depth: Tensor,
    projection: Tensor,
    metric: list[float],
    shape: list[int],
    spacing: int,
) -> tuple[Frustum, tuple[int, ...], int]:
    """The sampling kernels' last arguments."""
    (*grid, near, far), bins = metric, depth.shape[3]
    scale = (
        bins * (bins + 1) / (far - near),
        bins / (far - near),
        bins / (math.log1p(far) - math.log1p(near)),
    )[spacing]
    tensors = features.contiguous(), depth, projection.float().contiguous()
    fields: tuple[Any, ...] = *tensors, *depth.shape[1:], *depth.stride(), *grid, near, scale
    return Frustum(*fields), tuple(shape), spacing


def _aligned(features: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """With zero channels added, so that every row of features can be read 16 bytes at a time."""
    if extra := -features.shape[3] % 8:
        return F.pad(features, (0, extra)), F.pad(weight, (0, 0, 0, extra)).contiguous()
    return features, weight.contiguous()


def _input_gradients(
    upstream: Tensor, weight: Tensor | None, frustum: Frustum, shape: tuple[int, ...], spacing: int
) -> tuple[Tensor, ...]:
    inputs = frustum.features, frustum.depth
    if torch.are_deterministic_algorithms_enabled():
        grads = tuple(t.new_empty(t.shape) for t in inputs)
        step = max(SORTED_VOXELS // (max(shape[0] * shape[1], frustum.H * frustum.W) * shape[2]), 1)
        for first in range(0, len(upstream), step):
            some = slice(first, first + step)
            part = Frustum._make([*(t[some] for t in frustum[:3]), *frustum[3:]])
            _gather(tuple(t[some] for t in grads), upstream[some], weight, part, shape, spacing)
        return grads

    grads = tuple(t.new_zeros(t.shape, dtype=torch.float32) for t in inputs)
    plane, sizes = (len(upstream), shape[1], shape[0]), (inputs[0].shape[3], upstream.shape[-1])
    launch = _Launch(lift_kernels.scatter_bwd, upstream, plane, *sizes)
    grid = launch.tiles * shape[2], launch.channel_blocks
    launch(grid, grads, upstream, weight, frustum, shape, spacing)
    return tuple(t.to(upstream.dtype) for t in grads)


def _gather(
    grads: tuple[Tensor, ...],
    upstream: Tensor,
    weight: Tensor | None,
    frustum: Frustum,
    shape: tuple[int, ...],
    spacing: int,
) -> None:
    (nx, ny, nz), (*image, channels) = shape, frustum.features.shape
    squares = image[0] * nz * (frustum.H + 1) * (frustum.W + 1)
    dtype = torch.int32 if squares < 2**31 else torch.int64
    keys = upstream.new_empty(image[0] * nz * ny * nx, dtype=dtype)
    launch = _Launch(pixel_kernels.voxel_keys, upstream, (image[0], ny, nx), 16)
    launch((launch.tiles * nz,), keys, squares, frustum, shape, spacing)
    keys, order = keys.sort(stable=True)
    starts = torch.searchsorted(keys, torch.arange(squares + 1, dtype=dtype, device=keys.device))

    launch = _Launch(pixel_kernels.gather_bwd, upstream, image, channels, upstream.shape[-1])
    bins = _block(frustum.D, BINS)
    grid = launch.tiles, cdiv(frustum.D, bins)
    launch(grid, grads, upstream, weight, (order, starts), frustum, shape, spacing, BINS=bins)


def frustum_to_voxel(
    features: Tensor,
    depth: Tensor,
    projection: Tensor,
    metric: list[float],
    shape: list[int],
    spacing: int,
) -> Tensor:
    (nx, ny, nz), (batch, _, _, channels) = shape, features.shape
    voxels = features.new_empty(batch, nz, ny, nx, channels)
    launch = _Launch(lift_kernels.to_voxel_fwd, features, (batch, ny, nx), channels)
    launch((launch.tiles,), voxels, *_source(features, depth, projection, metric, shape, spacing))
    return voxels


def frustum_to_voxel_backward(grad: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    return _input_gradients(grad.contiguous(), None, *_source(*inputs))


def frustum_to_bev(
    features: Tensor,
    depth: Tensor,
    projection: Tensor,
    weight: Tensor,
    metric: list[float],
    shape: list[int],
    spacing: int,
) -> Tensor:
    features, weight = _aligned(features, weight)
    bev = features.new_empty(len(features), shape[1], shape[0], weight.shape[2])
    launch = _Launch(lift_kernels.to_bev_fwd, bev, bev.shape, *weight.shape[1:])
    source = _source(features, depth, projection, metric, shape, spacing)
    launch((launch.tiles, launch.output_blocks), bev, weight, *source)
    return bev


def frustum_to_bev_backward(
    grad: Tensor, features: Tensor, depth: Tensor, projection: Tensor, weight: Tensor, *grid: Any
) -> tuple[Tensor, ...]:
    channels = features.shape[3]
    features, weight = _aligned(features, weight)
    grad, source = grad.contiguous(), _source(features, depth, projection, *grid)
    launch = _Launch(lift_kernels.to_bev_bwd_weight, grad, grad.shape, *weight.shape[1:])
    grad_weight = launch.weight_gradient(grad, weight, *source)
    grad_features, grad_depth = _input_gradients(grad, weight, *source)
    return (
        grad_features[..., :channels].contiguous(),
        grad_depth,
        grad_weight[:, :channels].contiguous(),
    )


def _stored(kernel: Any, voxels: Tensor, weight: Tensor) -> tuple[_Launch, Any, tuple[int, ...]]:
    """A collapse kernel's launch, and its last arguments."""
    voxels = voxels.flatten(2, 3)
    batch, levels, cells, _ = voxels.shape
    launch = _Launch(kernel, voxels, (batch, 1, cells), *weight.shape[1:])
    return launch, (voxels, *voxels.stride()), (cells, 1, levels)


def bev_collapse(voxels: Tensor, weight: Tensor) -> Tensor:
    bev = voxels.new_empty(len(voxels), *voxels.shape[2:4], weight.shape[2])
    launch, *source = _stored(collapse_kernels.collapse_fwd, voxels, weight)
    launch((launch.tiles, launch.output_blocks), bev, weight.contiguous(), *source)
    return bev


def bev_collapse_backward(grad: Tensor, voxels: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    grad, grad_voxels = grad.contiguous(), voxels.new_empty(voxels.shape)
    launch, _, shape = _stored(collapse_kernels.collapse_bwd, grad_voxels, weight)
    grid = launch.tiles * len(weight), launch.channel_blocks
    launch(grid, grad_voxels, grad, weight.contiguous(), shape)
    launch, *source = _stored(collapse_kernels.collapse_bwd_weight, voxels, weight)
    return grad_voxels, launch.weight_gradient(grad, weight, *source)

"""Plans the launches of the lift's GPU kernels. Signatures are in `dp_kernels.lift`.

Each public function takes a kernel's arguments, and returns a function that launches it on any
arguments with the same layout. The kernels take their channels last, and the weight as a contiguous
``[Z, C, O]``, where O is the number of output channels.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from dp_kernels.dispatch import Launcher
from dp_kernels.layouts import channels_last, weight_by_level, weight_from_levels
from dp_kernels.triton import collapse_kernels, gather_kernels, lift_kernels
from dp_kernels.triton.frustum import Frustum
from dp_kernels.triton.launch import Launch, allocator, densifier
from dp_kernels.triton.tile_tables import tile_sizes
from dp_kernels.triton.tiles import Tiling

OUTPUTS, BINS = 64, 128  # the most output channels, and depth bins, in one block
VECTOR = 8  # channels are padded to a multiple of this, so that rows are read 16 bytes at a time
WEIGHT_PROGRAMS = 1024  # about this many programs each sum a part of the weight's gradient
# The deterministic backward handles as many samples at once as have this many voxels, or pixels
# times levels, and at least one.
SORTED_VOXELS = 2**22
IMAGE, VOLUME = channels_last(4), channels_last(5)


class Config(NamedTuple):
    across: int  # a tile's cells along x
    down: int  # and along y
    channels: int  # the most input channels in one block
    warps: int
    stages: int


def _block(size: int, most: int) -> int:
    return min(max(next_power_of_2(size), 16), most)


class _Tiles:
    """How a kernel cuts a ``[B, Y, X]`` plane, and its channels in and out, into tiles."""

    def __init__(
        self, kernel: Any, like: Tensor, plane: Sequence[int], channels: int, outputs: int = 1
    ) -> None:
        config = Config(*tile_sizes(kernel.__name__, like))
        # Rows that are not aligned take far more registers. Two kernels loop over the outputs.
        is_narrow = outputs % VECTOR and kernel.__name__ in ("scatter_bwd", "collapse_bwd")
        blocks = (
            _block(channels, 16 if channels % VECTOR else config.channels),
            _block(outputs, 16 if is_narrow else OUTPUTS),
        )
        sizes = channels, outputs, *blocks, config.across, config.down
        self.kernel, self.like, self.tiling = kernel, like, Tiling(*map(tl.constexpr, sizes))
        self.options = {"num_warps": config.warps, "num_stages": config.stages}
        self.count = plane[0] * cdiv(plane[1], config.down) * cdiv(plane[2], config.across)
        self.channel_blocks = cdiv(channels, blocks[0])
        self.output_blocks = cdiv(outputs, blocks[1])

    def launch(self, grid: Sequence[int], *sizes: Any, after: Sequence[int] = ()) -> Launch:
        """Prepares a launch whose last arguments are `sizes`, the tiling and `after`."""
        return Launch(self.kernel, grid, self.like, *sizes, self.tiling, *after, **self.options)

    def weight_gradient(self, levels: int, channels: int, *sizes: Any) -> Callable[..., Tensor]:
        """Returns a function from (BEV gradient, voxel source, weight) to the weight's gradient."""
        grid, tiles = (levels, self.channel_blocks, self.output_blocks), self.count
        shares = min(tiles, max(WEIGHT_PROGRAMS // max(math.prod(grid), 1), 1))
        shape = shares, levels, self.tiling.C.value, self.tiling.O.value
        new_partials = allocator(self.like, shape, dtype=torch.float32)
        accumulate = self.launch((shares * levels, *grid[1:]), *sizes)

        def gradient(grad: Tensor, source: tuple[Any, ...], weight: Tensor) -> Tensor:
            partials = new_partials()
            accumulate(partials, grad, tiles, source)
            return weight_from_levels(partials.sum(dim=0), weight, channels)

        return gradient


def _padder(like: Tensor, order: Sequence[int] | None, channels: int) -> Callable[[Tensor], Tensor]:
    """Returns a function like `densifier`'s, which also zero-pads axis 1 to `channels`."""
    if channels == (given := like.shape[1]):
        return densifier(like, order)
    allocate = allocator(like, (len(like), channels, *like.shape[2:]), order)

    def padded(tensor: Tensor) -> Tensor:
        result = allocate().zero_()
        result[:, :given] = tensor
        return result

    return padded


def _weight_packer(
    weight: Tensor, given: int, levels: int, channels: int
) -> Callable[[Tensor], Tensor]:
    """Returns a function that copies a weight ``[O, given·Z]`` to a padded ``[Z, channels, O]``."""
    padded = _padder(weight_by_level(weight, given, levels), None, channels)
    return lambda weight: padded(weight_by_level(weight, given, levels))


def _frustum_maker(
    features: Tensor, depth: Tensor, metric: list[float], spacing: int, channels: int
) -> Callable[[Tensor, Tensor, Tensor], Frustum]:
    """Returns a function from (features, depth, projection) to a `Frustum` with `channels`."""
    (*grid, near, far), (_, bins, height, width) = metric, depth.shape
    scale = (
        bins * (bins + 1) / (far - near),
        bins / (far - near),
        bins / (math.log1p(far) - math.log1p(near)),
    )[spacing]
    strides, padded = [depth.stride(axis) for axis in IMAGE], _padder(features, IMAGE, channels)
    rest = height, width, bins, *strides, *map(float, (*grid, near, scale))
    return lambda f, d, p: Frustum._make((padded(f), d, p.float().contiguous(), *rest))


def _image_gradients(
    upstream: Tensor, depth: Tensor, channels: int, *space: Any
) -> Callable[[Tensor, Tensor | None, Frustum], tuple[Tensor, ...]]:
    """Returns a function that computes the gradients of the features and of the depth.

    It takes the channels-last gradient of the BEV map, the weight and the frustum. If the weight is
    None, the first is the gradient of the voxels instead. The features' gradient is padded to
    `channels`.
    """
    (nx, ny, nz), _ = space
    batch, bins, *image = depth.shape
    like, outputs = upstream.new_empty(0), upstream.shape[1]
    shapes = (batch, channels, *image), depth.shape
    new_sums = [allocator(like, shape, IMAGE, torch.float32) for shape in shapes]
    new_grads = [allocator(like, shape, IMAGE) for shape in shapes]
    tiles = _Tiles(lift_kernels.scatter_bwd, like, (batch, ny, nx), channels, outputs)
    scatter = tiles.launch((tiles.count * nz, tiles.channel_blocks), *space)

    @cache
    def gather_for(first: int, samples: int) -> Callable[..., None]:
        """Each slice of the batch has its own launcher, as its alignment may differ."""
        return _plan_gather(like, (samples, *image), channels, outputs, bins, *space)

    def gradients(upstream: Tensor, weight: Tensor | None, frustum: Frustum) -> tuple[Tensor, ...]:
        if not torch.are_deterministic_algorithms_enabled():
            sums = new_sums[0]().zero_(), new_sums[1]().zero_()
            scatter(sums, upstream, weight, frustum)
            return sums[0].to(like.dtype), sums[1].to(like.dtype)
        grads = new_grads[0](), new_grads[1]()
        step = max(SORTED_VOXELS // (max(nx * ny, math.prod(image)) * nz), 1)
        for first in range(0, batch, step):
            some = slice(first, first + step)
            part = Frustum._make([*(t[some] for t in frustum[:3]), *frustum[3:]])
            gather = gather_for(first, min(step, batch - first))
            gather((grads[0][some], grads[1][some]), upstream[some], weight, part)
        return grads

    return gradients


def _plan_gather(
    like: Tensor, images: Sequence[int], channels: int, outputs: int, bins: int, *space: Any
) -> Callable[..., None]:
    """Returns the deterministic backward, which sorts voxels by pixel. `images` is (B, H, W)."""
    ((nx, ny, nz), _), (batch, height, width) = space, images
    squares = batch * nz * (height + 1) * (width + 1)
    dtype = torch.int32 if squares < 2**31 else torch.int64
    new_keys = allocator(like, (batch * nz * ny * nx,), dtype=dtype)
    tiles = _Tiles(gather_kernels.voxel_keys, like, (batch, ny, nx), 16)
    find_keys = tiles.launch((tiles.count * nz,), *space)
    tiles, block = (
        _Tiles(gather_kernels.gather_bwd, like, images, channels, outputs),
        _block(bins, BINS),
    )
    sum_pixels = tiles.launch((tiles.count, cdiv(bins, block)), *space, after=[block])

    def gather(grads: Any, upstream: Tensor, weight: Tensor | None, frustum: Frustum) -> None:
        keys = new_keys()
        find_keys(keys, squares, frustum)
        keys, order = keys.sort(stable=True)
        starts = torch.searchsorted(
            keys, torch.arange(squares + 1, dtype=dtype, device=keys.device)
        )
        sum_pixels(grads, upstream, weight, (order, starts), frustum)

    return gather


def frustum_to_voxel(
    features: Tensor, depth: Tensor, _: Tensor, metric: list[float], shape: list[int], spacing: int
) -> Launcher:
    (nx, ny, nz), (batch, channels) = shape, features.shape[:2]
    frustum = _frustum_maker(features, depth, metric, spacing, channels)
    new_voxels = allocator(features, (batch, channels, nz, ny, nx), VOLUME)
    tiles = _Tiles(lift_kernels.to_voxel_fwd, features, (batch, ny, nx), channels)
    sample = tiles.launch((tiles.count,), (nx, ny, nz), spacing)

    def launch(features: Tensor, depth: Tensor, projection: Tensor, *_: Any) -> Tensor:
        voxels = new_voxels()
        sample(voxels, frustum(features, depth, projection))
        return voxels

    return launch


def frustum_to_voxel_backward(
    grad: Tensor, features: Tensor, depth: Tensor, *rest: Any
) -> Launcher:
    (_, metric, shape, spacing), channels = rest, features.shape[1]
    frustum, dense = (
        _frustum_maker(features, depth, metric, spacing, channels),
        densifier(grad, VOLUME),
    )
    gradients = _image_gradients(grad, depth, channels, tuple(shape), spacing)
    return lambda grad, *inputs: gradients(dense(grad), None, frustum(*inputs[:3]))


def frustum_to_bev(
    features: Tensor, depth: Tensor, _: Tensor, weight: Tensor, *grid: Any
) -> Launcher:
    (metric, (nx, ny, nz), spacing), (batch, given) = grid, features.shape[:2]
    channels = cdiv(given, VECTOR) * VECTOR
    frustum = _frustum_maker(features, depth, metric, spacing, channels)
    by_level = _weight_packer(weight, given, nz, channels)
    new_bev = allocator(features, (batch, len(weight), ny, nx), IMAGE)
    tiles = _Tiles(lift_kernels.to_bev_fwd, features, (batch, ny, nx), channels, len(weight))
    lift = tiles.launch((tiles.count, tiles.output_blocks), (nx, ny, nz), spacing)

    def launch(
        features: Tensor, depth: Tensor, projection: Tensor, weight: Tensor, *_: Any
    ) -> Tensor:
        bev = new_bev()
        lift(bev, by_level(weight), frustum(features, depth, projection))
        return bev

    return launch


def frustum_to_bev_backward(
    grad: Tensor, features: Tensor, depth: Tensor, _: Tensor, weight: Tensor, *grid: Any
) -> Launcher:
    (metric, (nx, ny, nz), spacing), (batch, given) = grid, features.shape[:2]
    channels, space = cdiv(given, VECTOR) * VECTOR, ((nx, ny, nz), spacing)
    frustum, dense = (
        _frustum_maker(features, depth, metric, spacing, channels),
        densifier(grad, IMAGE),
    )
    by_level = _weight_packer(weight, given, nz, channels)
    tiles = _Tiles(lift_kernels.to_bev_bwd_weight, grad, (batch, ny, nx), channels, len(weight))
    weight_gradient = tiles.weight_gradient(nz, given, *space)
    image_gradients = _image_gradients(grad, depth, channels, *space)
    new_features = allocator(features, features.shape, IMAGE)

    def launch(grad: Tensor, *inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        grad, source, weight = dense(grad), frustum(*inputs[:3]), inputs[3]
        grad_features, grad_depth = image_gradients(grad, by_level(weight), source)
        if channels != given:
            grad_features = new_features().copy_(grad_features[:, :given])
        return grad_features, grad_depth, weight_gradient(grad, source, weight)

    return launch


def _voxel_reader(voxels: Tensor) -> Callable[[Tensor], tuple[Any, ...]]:
    """Returns a function that gives the collapse kernels' argument `stored`.

    It copies the voxels only if their Y and X axes cannot be merged into one.
    """
    shape, strides = voxels.shape, voxels.stride()
    if 1 in shape[3:] or strides[3] == shape[4] * strides[4]:
        steps = strides[0], strides[2], strides[4 if shape[4] > 1 else 3], strides[1]
        return lambda voxels: (voxels, *steps)
    dense, (channels, levels), cells = densifier(voxels, VOLUME), shape[1:3], shape[3] * shape[4]
    return lambda voxels: (dense(voxels), levels * cells * channels, cells * channels, channels, 1)


def _collapse_tiles(kernel: Any, voxels: Tensor, weight: Tensor) -> tuple[_Tiles, tuple[int, ...]]:
    """Returns a collapse kernel's tiles of consecutive cells, and its argument `shape`."""
    batch, channels, levels, down, across = voxels.shape
    tiles = _Tiles(kernel, voxels, (batch, 1, down * across), channels, len(weight))
    return tiles, (down * across, 1, levels)


def bev_collapse(voxels: Tensor, weight: Tensor) -> Launcher:
    batch, channels, levels, *plane = voxels.shape
    stored, by_level = _voxel_reader(voxels), _weight_packer(weight, channels, levels, channels)
    new_bev = allocator(voxels, (batch, len(weight), *plane), IMAGE)
    tiles, shape = _collapse_tiles(collapse_kernels.collapse_fwd, voxels, weight)
    collapse = tiles.launch((tiles.count, tiles.output_blocks), shape)

    def launch(voxels: Tensor, weight: Tensor) -> Tensor:
        bev = new_bev()
        collapse(bev, by_level(weight), stored(voxels))
        return bev

    return launch


def bev_collapse_backward(grad: Tensor, voxels: Tensor, weight: Tensor) -> Launcher:
    channels, levels = voxels.shape[1:3]
    stored, by_level = _voxel_reader(voxels), _weight_packer(weight, channels, levels, channels)
    dense, new_grad = densifier(grad, IMAGE), allocator(voxels, voxels.shape, VOLUME)
    tiles, shape = _collapse_tiles(collapse_kernels.collapse_bwd, voxels, weight)
    spread = tiles.launch((tiles.count * levels, tiles.channel_blocks), shape)
    tiles, shape = _collapse_tiles(collapse_kernels.collapse_bwd_weight, voxels, weight)
    weight_gradient = tiles.weight_gradient(levels, channels, shape)

    def launch(grad: Tensor, voxels: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        grad, grad_voxels = dense(grad), new_grad()
        spread(grad_voxels, grad, by_level(weight))
        return grad_voxels, weight_gradient(grad, stored(voxels), weight)

    return launch

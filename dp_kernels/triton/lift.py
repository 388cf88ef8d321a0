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
from triton import cdiv

from dp_kernels._core.geometry import Geometry
from dp_kernels._core.layouts import channels_last, image_order, weight_by_level, weight_from_levels
from dp_kernels.dispatch import Launcher
from dp_kernels.triton import collapse_kernels, gather_kernels, lift_kernels
from dp_kernels.triton.frustum import Frustum
from dp_kernels.triton.launch import Launch, allocator, block_size, densifier
from dp_kernels.triton.tiles import Tiling
from dp_kernels.tuning.tables import tile_sizes

OUTPUTS = 64  # the most output channels in one block
BINS = 128  # the most depth bins in one block
VECTOR = 8  # channels are padded to a multiple of this, so that rows are read 16 bytes at a time
WEIGHT_PROGRAMS = 1024  # about this many programs each sum a part of the weight's gradient
# The deterministic backward handles as many samples at once as have this many voxels, or pixels
# times levels, and at least one.
SORTED_VOXELS = 2**22
IMAGE = channels_last(4)
VOLUME = channels_last(5)


class Config(NamedTuple):
    across: int  # a tile's cells along x
    down: int  # and along y
    channels: int  # the most input channels in one block
    warps: int
    stages: int
    registers: int  # the most for each thread. With fewer, more programs run at once


class _Tiles:
    """How a kernel cuts a ``[B, Y, X]`` plane, and its channels in and out, into tiles."""

    def __init__(
        self,
        kernel: Any,
        like: Tensor,
        plane: Sequence[int],
        channels: int,
        outputs: int = 1,
        mean: bool = False,
    ) -> None:
        config = Config(*tile_sizes(kernel.__name__, like))
        # Rows that are not aligned take far more registers. Two kernels loop over the outputs.
        is_narrow = outputs % VECTOR and kernel.__name__ in ("scatter_bwd", "collapse_bwd")
        channel_block = block_size(channels, 16 if channels % VECTOR else config.channels)
        output_block = block_size(outputs, 16 if is_narrow else OUTPUTS)
        sizes = channels, outputs, channel_block, output_block, config.across, config.down, mean
        self.kernel = kernel
        self.like = like
        self.tiling = Tiling(*map(tl.constexpr, sizes))
        # Without `maxnreg`, the compiler may spill a few registers in order to fit more programs.
        most = min(config.registers, 2**16 // (32 * config.warps))
        self.options = {"num_warps": config.warps, "num_stages": config.stages, "maxnreg": most}
        batch, ny, nx = plane
        self.count = batch * cdiv(ny, config.down) * cdiv(nx, config.across)
        self.channel_blocks = cdiv(channels, channel_block)
        self.output_blocks = cdiv(outputs, output_block)

    def launch(self, grid: Sequence[int], *sizes: Any, after: Sequence[int] = ()) -> Launch:
        """Prepares a launch whose last arguments are `sizes`, the tiling and `after`."""
        return Launch(self.kernel, grid, self.like, *sizes, self.tiling, *after, **self.options)

    def weight_gradient(self, levels: int, *sizes: Any) -> Callable[..., Tensor]:
        """Returns a function from the BEV gradient and a voxel source to partial sums.

        They are of the weight's gradient, and each is from a share of one level's tiles.
        """
        grid = levels, self.channel_blocks, self.output_blocks
        shares = min(self.count, max(WEIGHT_PROGRAMS // max(math.prod(grid), 1), 1))
        shape = shares, levels, self.tiling.C.value, self.tiling.O.value
        accumulate = self.launch((shares * levels, *grid[1:]), *sizes)
        new_partials = allocator(self.like, shape, dtype=torch.float32)
        count = self.count  # and not `self`, which would keep an input alive

        def partial_sums(grad: Tensor, source: tuple[Any, ...]) -> Tensor:
            partials = new_partials()
            accumulate(partials, grad, count, source)
            return partials

        return partial_sums


def _padder(like: Tensor, order: Sequence[int] | None, channels: int) -> Callable[[Tensor], Tensor]:
    """Returns a function like `densifier`'s, which also zero-pads the `channels`.

    Those are the innermost axis of `order`, or axis 1 if it is None.
    """
    axis = order[-1] if order else 1
    given = like.shape[axis]
    if channels == given:
        return densifier(like, order)
    allocate = allocator(like, (*like.shape[:axis], channels, *like.shape[axis + 1 :]), order)

    def padded(tensor: Tensor) -> Tensor:
        result = allocate().zero_()
        result.narrow(axis, 0, given).copy_(tensor)
        return result

    return padded


def _weight_packer(
    weight: Tensor, given: int, levels: int, channels: int
) -> Callable[[Tensor], Tensor]:
    """Returns a function that copies a weight ``[O, given·Z]`` to a padded ``[Z, channels, O]``."""
    padded = _padder(weight_by_level(weight, given, levels), None, channels)
    return lambda weight: padded(weight_by_level(weight, given, levels))


def _bin_scale(spacing: str, bins: int, near: float, far: float) -> float:
    """Returns the factor in the spacing's formula, as `bin_scale` in csrc/lift/spacing.h does."""
    if spacing == "lid":
        return bins * (bins + 1) / (far - near)
    if spacing == "uniform":
        return bins / (far - near)
    return bins / (math.log1p(far) - math.log1p(near))


class _Views:
    """A call's geometry, and the layout of its images with channels padded to `unit`s."""

    def __init__(
        self, features: Tensor, depth: Tensor | None, geometry: Geometry, unit: int = 1
    ) -> None:
        *grid, near, far = geometry.metric
        self.like = features.new_empty(0)
        self.shape = geometry.shape
        self.levels = geometry.shape[2]
        self.space = tuple(geometry.shape), geometry.spacing_code  # two arguments of each kernel
        self.lead = features.shape[:-3]  # [B] or [B, N]
        self.given = features.shape[-3]  # the channels before padding
        self.size = features.shape[-2:]
        self.batch = len(features)
        self.cameras = math.prod(self.lead[1:])
        self.channels = cdiv(self.given, unit) * unit
        self.mean = geometry.mean and self.cameras > 1
        self.order = image_order(features.dim())
        self.has_depth = depth is not None
        self.bins = 1 if depth is None else depth.shape[-3]
        scale = _bin_scale(geometry.spacing, self.bins, near, far)
        strides = [0 if depth is None else depth.stride(axis) for axis in self.order]
        if features.dim() == 4:
            strides.insert(1, 0)  # for the axis of cameras
        lengths = [float(length) for length in (*grid, near, scale)]
        self._numbers = self.cameras, *self.size, self.bins, *strides, *lengths  # of a `Frustum`
        self._padded = _padder(features, self.order, self.channels)

    def frustum(self, features: Tensor, depth: Tensor | None, projection: Tensor) -> Frustum:
        tensors = self._padded(features), depth, projection.float().contiguous()
        return Frustum._make(tensors + self._numbers)

    def tiles(self, kernel: Any, outputs: int = 1) -> _Tiles:
        """Returns the kernel's tiles of the grid's plane, over the whole batch."""
        nx, ny, _ = self.shape
        return _Tiles(kernel, self.like, (self.batch, ny, nx), self.channels, outputs, self.mean)

    def allocator(self, planes: int, dtype: torch.dtype | None = None) -> Callable[[], Tensor]:
        return allocator(self.like, (*self.lead, planes, *self.size), self.order, dtype)

    def gradient_allocators(self, dtype: torch.dtype | None = None) -> list[Callable[[], Tensor]]:
        """Returns allocators for the gradients of the padded features and of the depth.

        Without a depth, its gradient is empty.
        """
        no_depth = allocator(self.like, (0,), dtype=dtype)
        depth = self.allocator(self.bins, dtype) if self.has_depth else no_depth
        return [self.allocator(self.channels, dtype), depth]


Backward = Callable[[Tensor, Tensor | None, Frustum], tuple[Any, ...]]


def _backward(views: _Views, outputs: int | None) -> Backward:
    """Returns a function that computes the gradients of the padded features and of the depth.

    It takes the channels-last gradient of the BEV map, the weight and the frustum, and its third
    result is the partial sums of the weight's gradient. Without `outputs`, it takes the gradient of
    the voxels and no weight, and that result is None.
    """
    width = views.channels if outputs is None else outputs
    if torch.are_deterministic_algorithms_enabled():
        image_gradients = _gathering_backward(views, width)
    else:
        image_gradients = _scattering_backward(views, width)
    if outputs is None:
        return lambda grad, weight, frustum: (*image_gradients(grad, weight, frustum), None)
    tiles = views.tiles(lift_kernels.to_bev_bwd_weight, outputs)
    partial_sums = tiles.weight_gradient(views.levels, *views.space)

    def gradients(grad: Tensor, weight: Tensor | None, frustum: Frustum) -> tuple[Tensor, ...]:
        return *image_gradients(grad, weight, frustum), partial_sums(grad, frustum)

    return gradients


def _scattering_backward(views: _Views, outputs: int) -> Backward:
    """Returns the images' backward in which each voxel adds to its pixels atomically."""
    tiles = views.tiles(lift_kernels.scatter_bwd, outputs)
    dtype = views.like.dtype
    grid = tiles.count * views.cameras * views.levels, tiles.channel_blocks
    scatter = tiles.launch(grid, *views.space)
    new_features, new_depth = views.gradient_allocators(torch.float32)

    def gradients(upstream: Tensor, weight: Tensor | None, frustum: Frustum) -> tuple[Tensor, ...]:
        grad_features = new_features().zero_()
        grad_depth = new_depth().zero_()
        scatter((grad_features, grad_depth), upstream, weight, frustum)
        return grad_features.to(dtype), grad_depth.to(dtype)

    return gradients


def _gathering_backward(views: _Views, outputs: int) -> Backward:
    """Returns the images' deterministic backward, in which each pixel sums over its voxels."""
    nx, ny, nz = views.shape
    batch = views.batch
    new_features, new_depth = views.gradient_allocators()
    per_sample = max(nx * ny, math.prod(views.size)) * nz * max(views.cameras, 1)
    step = max(SORTED_VOXELS // per_sample, 1)

    @cache
    def gather_for(first: int) -> Callable[..., None]:
        """Returns the launcher for one slice of the batch, since their alignments may differ."""
        return _plan_gather(views, min(step, batch - first) * views.cameras, outputs)

    def gradients(upstream: Tensor, weight: Tensor | None, frustum: Frustum) -> tuple[Tensor, ...]:
        grad_features = new_features()
        grad_depth = new_depth()
        for first in range(0, batch, step):
            some = slice(first, first + step)
            part = frustum._replace(
                features=frustum.features[some],
                depth=None if frustum.depth is None else frustum.depth[some],
                projection=frustum.projection[some],
            )
            gather_for(first)((grad_features[some], grad_depth[some]), upstream[some], weight, part)
        return grad_features, grad_depth

    return gradients


def _plan_gather(views: _Views, images: int, outputs: int) -> Callable[..., None]:
    """Returns the deterministic backward for this many images, which sorts voxels by pixel."""
    nx, ny, nz = views.shape
    height, width = views.size
    like = views.like
    squares = images * nz * (height + 1) * (width + 1)
    dtype = torch.int32 if squares < 2**31 else torch.int64
    new_keys = allocator(like, (images * nz * ny * nx,), dtype=dtype)
    tiles = _Tiles(gather_kernels.voxel_keys, like, (images, ny, nx), 16)
    find_keys = tiles.launch((tiles.count * nz,), *views.space)
    plane = (images, height, width)
    block = block_size(views.bins, BINS)
    tiles = _Tiles(gather_kernels.gather_bwd, like, plane, views.channels, outputs, views.mean)
    sum_pixels = tiles.launch((tiles.count, cdiv(views.bins, block)), *views.space, after=[block])

    def gather(grads: Any, upstream: Tensor, weight: Tensor | None, frustum: Frustum) -> None:
        keys = new_keys()
        find_keys(keys, squares, frustum)
        keys, order = keys.sort(stable=True)
        starts = torch.searchsorted(
            keys, torch.arange(squares + 1, dtype=dtype, device=keys.device)
        )
        sum_pixels(grads, upstream, weight, (order, starts), frustum)

    return gather


def frustum_to_voxel(features: Tensor, depth: Tensor | None, _: Tensor, *geometry: Any) -> Launcher:
    views = _Views(features, depth, Geometry(*geometry))
    nx, ny, nz = views.shape
    new_voxels = allocator(features, (views.batch, views.channels, nz, ny, nx), VOLUME)
    tiles = views.tiles(lift_kernels.to_voxel_fwd)
    sample = tiles.launch((tiles.count,), *views.space)

    def launch(features: Tensor, depth: Tensor | None, projection: Tensor, *_: Any) -> Tensor:
        voxels = new_voxels()
        sample(voxels, views.frustum(features, depth, projection))
        return voxels

    return launch


def frustum_to_voxel_backward(
    grad: Tensor, features: Tensor, depth: Tensor | None, _: Tensor, *geometry: Any
) -> Launcher:
    views = _Views(features, depth, Geometry(*geometry))
    dense = densifier(grad, VOLUME)
    gradients = _backward(views, None)

    def launch(
        grad: Tensor, features: Tensor, depth: Tensor | None, projection: Tensor, *_: Any
    ) -> tuple[Tensor, Tensor]:
        grad = dense(grad)
        source = views.frustum(features, depth, projection)
        grad_features, grad_depth, _no_weight = gradients(grad, None, source)
        return grad_features, grad_depth

    return launch


def frustum_to_bev(
    features: Tensor, depth: Tensor | None, _: Tensor, weight: Tensor, *geometry: Any
) -> Launcher:
    views = _Views(features, depth, Geometry(*geometry), VECTOR)
    nx, ny, nz = views.shape
    by_level = _weight_packer(weight, views.given, nz, views.channels)
    new_bev = allocator(features, (views.batch, len(weight), ny, nx), IMAGE)
    tiles = views.tiles(lift_kernels.to_bev_fwd, len(weight))
    lift = tiles.launch((tiles.count, tiles.output_blocks), *views.space)

    def launch(
        features: Tensor, depth: Tensor | None, projection: Tensor, weight: Tensor, *_: Any
    ) -> Tensor:
        bev = new_bev()
        lift(bev, by_level(weight), views.frustum(features, depth, projection))
        return bev

    return launch


def frustum_to_bev_backward(
    grad: Tensor, features: Tensor, depth: Tensor | None, _: Tensor, weight: Tensor, *geometry: Any
) -> Launcher:
    views = _Views(features, depth, Geometry(*geometry), VECTOR)
    dense = densifier(grad, IMAGE)
    given = views.given
    by_level = _weight_packer(weight, given, views.levels, views.channels)
    gradients = _backward(views, len(weight))
    new_features = views.allocator(given)

    def launch(
        grad: Tensor,
        features: Tensor,
        depth: Tensor | None,
        projection: Tensor,
        weight: Tensor,
        *_: Any,
    ) -> tuple[Tensor, Tensor, Tensor]:
        grad = dense(grad)
        source = views.frustum(features, depth, projection)
        grad_features, grad_depth, partials = gradients(grad, by_level(weight), source)
        if views.channels != given:
            grad_features = new_features().copy_(grad_features.narrow(-3, 0, given))
        return grad_features, grad_depth, weight_from_levels(partials.sum(dim=0), weight, given)

    return launch


def _voxel_reader(voxels: Tensor) -> Callable[[Tensor], tuple[Any, ...]]:
    """Returns a function that gives the collapse kernels' argument `stored`.

    It copies the voxels only if their Y and X axes cannot be merged into one.
    """
    _, channels, levels, ny, nx = voxels.shape
    per_sample, per_channel, per_level, per_row, per_column = voxels.stride()
    if 1 in (ny, nx) or per_row == nx * per_column:
        per_cell = per_column if nx > 1 else per_row
        steps = per_sample, per_level, per_cell, per_channel
        return lambda voxels: (voxels, *steps)
    dense = densifier(voxels, VOLUME)
    cells = ny * nx
    return lambda voxels: (dense(voxels), levels * cells * channels, cells * channels, channels, 1)


def _collapse_tiles(kernel: Any, voxels: Tensor, weight: Tensor) -> tuple[_Tiles, tuple[int, ...]]:
    """Returns a collapse kernel's tiles of consecutive cells, and its argument `shape`."""
    batch, channels, levels, down, across = voxels.shape
    tiles = _Tiles(kernel, voxels, (batch, 1, down * across), channels, len(weight))
    return tiles, (down * across, 1, levels)


def bev_collapse(voxels: Tensor, weight: Tensor) -> Launcher:
    batch, channels, levels, *plane = voxels.shape
    stored = _voxel_reader(voxels)
    by_level = _weight_packer(weight, channels, levels, channels)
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
    stored = _voxel_reader(voxels)
    by_level = _weight_packer(weight, channels, levels, channels)
    dense = densifier(grad, IMAGE)
    new_grad = allocator(voxels, voxels.shape, VOLUME)
    tiles, shape = _collapse_tiles(collapse_kernels.collapse_bwd, voxels, weight)
    spread = tiles.launch((tiles.count * levels, tiles.channel_blocks), shape)
    tiles, shape = _collapse_tiles(collapse_kernels.collapse_bwd_weight, voxels, weight)
    partial_sums = tiles.weight_gradient(levels, shape)

    def launch(grad: Tensor, voxels: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        grad = dense(grad)
        grad_voxels = new_grad()
        spread(grad_voxels, grad, by_level(weight))
        by_levels = partial_sums(grad, stored(voxels)).sum(dim=0)
        return grad_voxels, weight_from_levels(by_levels, weight, channels)

    return launch

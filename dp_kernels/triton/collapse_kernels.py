"""The Triton kernels of `bev_collapse`. A program works on a tile of consecutive BEV cells.

The argument `stored` is the voxels ``[B, Z, cells, C]`` followed by their four strides, and `shape`
is (cells, 1, Z).
"""

import triton
import triton.language as tl

from dp_kernels.triton.tiles import (
    Tiling,
    add_product,
    cell_tile,
    level_rows,
    load_block,
    load_weight,
    program_block,
    store_block,
    voxel_gradient,
)


@triton.jit
def _voxels(
    stored: tl.tuple,
    b: tl.tensor,
    z: tl.tensor,
    x: tl.tensor,
    count: int,
    channels: tl.tensor,
    T: Tiling,
) -> tl.tensor:
    voxels, per_sample, per_level, per_cell, per_channel = stored
    x = x[:, None]
    channels = channels[None, :]
    level = voxels + b * per_sample + tl.cast(z, tl.int64) * per_level
    offsets = x.to(tl.int64) * per_cell + channels.to(tl.int64) * per_channel
    return tl.load(level + offsets, (x < count) & (channels < T.C), 0.0)


@triton.jit
def collapse_fwd(
    bev: tl.tensor, weight: tl.tensor, stored: tl.tuple, shape: tl.tuple, T: Tiling
) -> None:
    count, _, nz = shape
    b, x, _, cells = cell_tile(tl.program_id(0), count, 1, T)
    outputs = program_block(1, T.OUTPUTS)
    blocks = (T.C + T.CHANNELS - 1) // T.CHANNELS
    total = tl.zeros((T.TILE_X, T.OUTPUTS), tl.float32)
    for step in range(nz * blocks):  # one loop, so that Triton pipelines all its loads
        z = step // blocks
        channels = (step - z * blocks) * T.CHANNELS + tl.arange(0, T.CHANNELS)
        tile = _voxels(stored, b, z, x, count, channels, T)
        total = add_product(total, tile, load_weight(weight, z, channels, outputs, T))
    store_block(bev + b * count * T.O, cells, outputs, T.O, total)


@triton.jit
def collapse_bwd(
    grad_voxels: tl.tensor, grad_bev: tl.tensor, weight: tl.tensor, shape: tl.tuple, T: Tiling
) -> None:
    count, _, nz = shape
    z = tl.program_id(0) % nz
    channels = program_block(1, T.CHANNELS)
    b, _, _, cells = cell_tile(tl.program_id(0) // nz, count, 1, T)
    grad = voxel_gradient(grad_bev + b * count * T.O, cells, weight, z, channels, T)
    store_block(grad_voxels + (b * nz + z) * count * T.C, cells, channels, T.C, grad)


@triton.jit
def collapse_bwd_weight(
    partials: tl.tensor,
    grad_bev: tl.tensor,
    tiles: int,
    stored: tl.tuple,
    shape: tl.tuple,
    T: Tiling,
) -> None:
    """Writes partial sums ``[shares, Z, C, O]`` of the weight's gradient, with no atomics."""
    count, _, nz = shape
    z = tl.program_id(0) % nz
    shares = tl.num_programs(0) // nz
    channels = program_block(1, T.CHANNELS)
    outputs = program_block(2, T.OUTPUTS)
    total = tl.zeros((T.CHANNELS, T.OUTPUTS), tl.float32)
    for step in range(tl.cdiv(tiles - tl.program_id(0) // nz, shares)):
        b, x, _y, cells = cell_tile(tl.program_id(0) // nz + step * shares, count, 1, T)
        upstream = load_block(grad_bev + b * count * T.O, cells, outputs, T.O)
        total = add_product(total, tl.trans(_voxels(stored, b, z, x, count, channels, T)), upstream)
    store_block(partials, level_rows(tl.program_id(0), channels, T), outputs, T.O, total)

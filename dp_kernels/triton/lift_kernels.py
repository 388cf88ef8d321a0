"""The GPU kernels that sample the frustum. A program works on tiles of bird's-eye cells.

The argument `shape` is the grid's (X, Y, Z). A tile is roughly square, so that it reads few pixels
and is often wholly outside a camera's image, in which case that camera is skipped.
"""

import triton
import triton.language as tl

from dp_kernels.triton.frustum import (
    Frustum,
    camera_share,
    corners,
    load_camera,
    locate,
    sample,
    scatter,
)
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
def to_voxel_fwd(
    voxels: tl.tensor, frustum: Frustum, shape: tl.tuple, SPACING: tl.constexpr, T: Tiling
) -> None:
    nx, ny, nz = shape
    b, x, y, cells = cell_tile(tl.program_id(0), nx, ny, T)
    for z in range(nz):
        share = camera_share(frustum, b, x, y, z, T.MEAN)
        for first in range(0, T.C, T.CHANNELS):
            channels = first + tl.arange(0, T.CHANNELS)
            total = tl.zeros((T.TILE_X * T.TILE_Y, T.CHANNELS), tl.float32)
            for n in range(frustum.N):
                camera = load_camera(frustum, (b, n))
                at, inside = locate(frustum, camera, x, y, z, cells >= 0, SPACING)
                if tl.max(inside.to(tl.int32)) > 0:
                    taps = corners(frustum, (b, n), at, share)
                    total += sample(frustum, (b, n), taps, channels, T.C)
            store_block(voxels + (b * nz + z) * ny * nx * T.C, cells, channels, T.C, total)


@triton.jit
def to_bev_fwd(
    bev: tl.tensor,
    weight: tl.tensor,
    frustum: Frustum,
    shape: tl.tuple,
    SPACING: tl.constexpr,
    T: Tiling,
) -> None:
    nx, ny, nz = shape
    b, x, y, cells = cell_tile(tl.program_id(0), nx, ny, T)
    outputs = program_block(1, T.OUTPUTS)
    # As a product's first factor, each of a voxel's four pixels would pass through shared memory.
    total = tl.zeros((T.OUTPUTS, T.TILE_X * T.TILE_Y), tl.float32)
    for step in range(nz * frustum.N):
        z = step // frustum.N
        view = (b, step % frustum.N)
        at, inside = locate(frustum, load_camera(frustum, view), x, y, z, cells >= 0, SPACING)
        if tl.max(inside.to(tl.int32)) > 0:
            taps = corners(frustum, view, at, camera_share(frustum, b, x, y, z, T.MEAN))
            for first in range(0, T.C, T.CHANNELS):
                channels = first + tl.arange(0, T.CHANNELS)
                tile = sample(frustum, view, taps, channels, T.C).to(weight.dtype.element_ty)
                matrix = load_weight(weight, z, channels, outputs, T)
                total = add_product(total, tl.trans(matrix), tl.trans(tile))
    store_block(bev + b * ny * nx * T.O, cells, outputs, T.O, tl.trans(total))


@triton.jit
def scatter_bwd(
    grads: tl.tuple,
    upstream: tl.tensor,
    weight: tl.tensor,
    frustum: Frustum,
    shape: tl.tuple,
    SPACING: tl.constexpr,
    T: Tiling,
) -> None:
    """Atomically adds the gradients of the features and the depth to `grads`.

    `upstream` is the gradient of the BEV map or, if `weight` is None, that of the voxels.
    """
    nx, ny, nz = shape
    z = tl.program_id(0) % nz
    channels = program_block(1, T.CHANNELS)
    b, x, y, cells = cell_tile(tl.program_id(0) // nz // frustum.N, nx, ny, T)
    view = b, tl.program_id(0) // nz % frustum.N
    at, inside = locate(frustum, load_camera(frustum, view), x, y, z, cells >= 0, SPACING)
    if tl.max(inside.to(tl.int32)) > 0:
        if weight is None:
            level = upstream + (b * nz + z) * ny * nx * T.C
            grad = load_block(level, cells, channels, T.C).to(tl.float32)
        else:
            grad = voxel_gradient(upstream + b * ny * nx * T.O, cells, weight, z, channels, T)
        share = camera_share(frustum, b, x, y, z, T.MEAN)
        scatter(grads, grad, frustum, view, at, share, channels, T.C)


@triton.jit
def to_bev_bwd_weight(
    partials: tl.tensor,
    grad_bev: tl.tensor,
    tiles: int,
    frustum: Frustum,
    shape: tl.tuple,
    SPACING: tl.constexpr,
    T: Tiling,
) -> None:
    """Writes partial sums ``[shares, Z, C, O]`` of the weight's gradient, with no atomics."""
    nx, ny, nz = shape
    z = tl.program_id(0) % nz
    shares = tl.num_programs(0) // nz
    channels = program_block(1, T.CHANNELS)
    outputs = program_block(2, T.OUTPUTS)
    total = tl.zeros((T.OUTPUTS, T.CHANNELS), tl.float32)
    for step in range(tl.cdiv(tiles - tl.program_id(0) // nz, shares) * frustum.N):
        b, x, y, cells = cell_tile(tl.program_id(0) // nz + step // frustum.N * shares, nx, ny, T)
        view = b, step % frustum.N
        at, inside = locate(frustum, load_camera(frustum, view), x, y, z, cells >= 0, SPACING)
        if tl.max(inside.to(tl.int32)) > 0:
            taps = corners(frustum, view, at, camera_share(frustum, b, x, y, z, T.MEAN))
            voxels = sample(frustum, view, taps, channels, T.C)
            upstream = load_block(grad_bev + b * ny * nx * T.O, cells, outputs, T.O)
            total = add_product(total, tl.trans(upstream), voxels.to(upstream.dtype))
    store_block(partials, level_rows(tl.program_id(0), channels, T), outputs, T.O, tl.trans(total))

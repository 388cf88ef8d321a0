"""The lift's deterministic backward pass, in which each pixel gathers from its voxels.

Voxels are sorted by a key, once for each camera: the image, their level, and the square between
four pixels into which they project. Each pixel then sums over the four squares around it. At each
level, those are two contiguous ranges of the sorted voxels. No atomic addition is needed.
"""

import triton
import triton.language as tl

from dp_kernels.triton.frustum import (
    Frustum,
    camera_share,
    depth_at,
    image_of,
    linear_weight,
    load_camera,
    locate,
)
from dp_kernels.triton.tiles import (
    Tiling,
    add_product,
    cell_tile,
    load_block,
    load_weight,
    program_block,
    store_block,
)


@triton.jit
def _key(frustum: Frustum, level: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Returns the sort key of the square to this pixel's top left. `level` is image·Z + z."""
    return (level * (frustum.H + 1) + row) * (frustum.W + 1) + column


@triton.jit
def voxel_keys(
    keys: tl.tensor,
    outside: tl.int64,
    frustum: Frustum,
    shape: tl.tuple,
    SPACING: tl.constexpr,
    T: Tiling,
) -> None:
    nx, ny, nz = shape
    z = tl.program_id(0) % nz
    image, x, y, cells = cell_tile(tl.program_id(0) // nz, nx, ny, T)
    camera = load_camera(frustum, (image // frustum.N, image % frustum.N))
    at, inside = locate(frustum, camera, x, y, z, cells >= 0, SPACING)
    row = tl.floor(at[1]).to(tl.int32) + 1
    column = tl.floor(at[0]).to(tl.int32) + 1
    key = tl.where(inside, _key(frustum, image * nz + z, row, column), outside)
    tl.store(keys + (image * nz + z) * ny * nx + cells, key.to(keys.dtype.element_ty), cells >= 0)


@triton.jit
def _sum_level(
    grad_depth: tl.tensor,
    probe: tl.tensor,
    upstream: tl.tuple,
    sorting: tl.tuple,
    place: tl.tuple,
    frustum: Frustum,
    shape: tl.tuple,
    SPACING: tl.constexpr,
    MEAN: tl.constexpr,
) -> tl.tuple:
    """Sums the gradients of one level's voxels for each pixel, weighted by its part in each.

    Returns that sum, and `grad_depth` with this level's terms added. Those come from the dot
    product of each voxel's gradient with the pixel's row of `probe`: its features, multiplied by
    the weight if there is one.
    """
    nx, ny, nz = shape
    matrix, columns, width = upstream
    order, starts = sorting
    view, z, row, column, exists, bins = place
    level = image_of(frustum, view) * nz + z
    camera = load_camera(frustum, view)
    total = tl.zeros(probe.shape, tl.float32)
    for below in range(2):
        bounds = starts + _key(frustum, level, row + below, column)
        start = tl.load(bounds, exists, 0)
        count = (tl.load(bounds + 2, exists, 0) - start).to(tl.int32)
        for step in range(tl.max(count)):
            busy = step < count
            cell = (tl.load(order + start + step, busy, 0) - level * ny * nx).to(tl.int32)
            at, _ = locate(frustum, camera, cell % nx, cell // nx, z, busy, SPACING)
            weight = linear_weight(at[0], column) * linear_weight(at[1], row)
            weight *= camera_share(frustum, view[0], cell % nx, cell // nx, z, MEAN)
            grad = load_block(matrix, tl.where(busy, cell, -1), columns, width).to(tl.float32)
            total += (weight * depth_at(frustum, view, row, column, at[2], busy))[:, None] * grad
            if frustum.depth is not None:
                along = tl.where(busy, weight * tl.sum(grad * probe, axis=1), 0.0)
                grad_depth += along[:, None] * linear_weight(at[2][:, None], bins[None, :])
    return total, grad_depth


@triton.jit
def gather_bwd(
    grads: tl.tuple,
    upstream: tl.tensor,
    weight: tl.tensor,
    sorting: tl.tuple,
    frustum: Frustum,
    shape: tl.tuple,
    SPACING: tl.constexpr,
    T: Tiling,
    BINS: tl.constexpr,
) -> None:
    """Writes the gradients that `scatter_bwd` would give, for a tile of pixels.

    `sorting` holds the voxels' sorted order, and where each key starts in it. The weight is linear,
    so it is applied once to a level's sum, not to each voxel.
    """
    nx, ny, nz = shape
    index, column, row, pixels = cell_tile(tl.program_id(0), frustum.W, frustum.H, T)
    b = index // frustum.N
    bins = program_block(1, BINS)
    image = index * frustum.H * frustum.W
    grad_depth = tl.zeros((pixels.shape[0], BINS), tl.float32)
    for first in range(0, T.C, T.CHANNELS):
        channels = first + tl.arange(0, T.CHANNELS)
        features = load_block(frustum.features + image * T.C, pixels, channels, T.C)
        grad = tl.zeros(features.shape, tl.float32)
        for z in range(nz):
            place = (b, index % frustum.N), z, row, column, pixels >= 0, bins
            if weight is None:
                rows = upstream + (b * nz + z) * ny * nx * T.C, channels, T.C
                total, grad_depth = _sum_level(
                    grad_depth,
                    features.to(tl.float32),
                    rows,
                    sorting,
                    place,
                    frustum,
                    shape,
                    SPACING,
                    T.MEAN,
                )
                grad += total
            else:
                for left in range(0, T.O, T.OUTPUTS):
                    outputs = left + tl.arange(0, T.OUTPUTS)
                    matrix = load_weight(weight, z, channels, outputs, T)
                    probe = tl.dot(features, matrix, input_precision="ieee")
                    rows = upstream + b * ny * nx * T.O, outputs, T.O
                    total, grad_depth = _sum_level(
                        grad_depth, probe, rows, sorting, place, frustum, shape, SPACING, T.MEAN
                    )
                    grad = add_product(grad, total, tl.trans(matrix))
        if tl.program_id(1) == 0:
            store_block(grads[0] + image * T.C, pixels, channels, T.C, grad)
    if frustum.depth is not None:
        store_block(grads[1] + image * frustum.D, pixels, bins, frustum.D, grad_depth)

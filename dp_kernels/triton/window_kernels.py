"""The lift's whole backward pass in 16 bits, as matrix products over windows of pixels.

Atomic additions limit `scatter_bwd`, which makes one for each of a voxel's four pixels. But most
tiles of voxels read one small window of pixels and depth bins. Interpolation is then a matrix
``[pixels, voxels]``, and products with it sum a tile's terms for each pixel on tensor cores. The
weight is applied to those sums, which also give its own gradient.

An image's offsets must fit in 32 bits.
"""

import triton
import triton.language as tl

from dp_kernels.triton.frustum import (
    Frustum,
    camera_share,
    corner,
    depth_of,
    image_of,
    linear_weight,
    load_camera,
    locate,
    scatter_along_rays,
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
)

BINS = tl.constexpr(16)  # the most depth bins in a window
PIXELS_PER_VOXEL = tl.constexpr(4)  # and the most pixels


@triton.jit
def _ends(x: tl.tensor, inside: tl.tensor, size: tl.tensor) -> tl.tuple:
    """Returns the first integer that interpolation at x reads, and the one after its last."""
    low = x.to(tl.int32)  # 0 for an x between -1 and 0, and -2 outside
    return tl.where(inside, low, size), tl.minimum(low + 2, size)


@triton.jit
def _least(
    a: int, b: int, c: int, d: int, e: int, f: int, u: int, v: int, w: int, x: int, y: int, z: int
) -> tl.tuple:
    """Combines two sets of six, for `tl.reduce`."""
    first = tl.minimum(a, u), tl.minimum(b, v), tl.minimum(c, w)
    return first[0], first[1], first[2], tl.minimum(d, x), tl.minimum(e, y), tl.minimum(f, z)


@triton.jit
def _window(frustum: Frustum, at: tl.tuple, inside: tl.tensor) -> tl.tuple:
    """Returns the first column that the voxels read and how many, and the same for rows and bins.

    Those numbers are negative if no voxel is inside.
    """
    left, right = _ends(at[0], inside, frustum.W)
    top, bottom = _ends(at[1], inside, frustum.H)
    near, far = _ends(at[2], inside, frustum.D)
    ends = tl.reduce((left, top, near, -right, -bottom, -far), 0, _least)
    return ends[0], -ends[3] - ends[0], ends[1], -ends[4] - ends[1], ends[2], -ends[5] - ends[2]


@triton.jit
def _add_sums(
    targets: tl.tensor,
    mask: tl.tensor,
    grad_matrix: tl.tensor,
    sums: tl.tensor,
    features: tl.tensor,
    matrix: tl.tensor,
) -> tl.tensor:
    """Applies the weight `matrix`, if any, to pixels' weighted sums of the upstream gradient.

    Adds the result to the features' gradient at `targets`. Returns `grad_matrix` with its terms.
    """
    if matrix is not None:
        grad_matrix = add_product(grad_matrix, tl.trans(features), sums.to(features.dtype))
        sums = tl.dot(sums.to(features.dtype), tl.trans(matrix))
    is_read = tl.sum(tl.abs(sums), axis=1, keep_dims=True) != 0
    tl.atomic_add(targets, sums, mask & is_read, "relaxed")
    return grad_matrix


@triton.jit
def _probe(features: tl.tensor, matrix: tl.tensor) -> tl.tensor:
    """Returns the rows whose dot with the upstream gradient is that of their weight in a voxel."""
    return features if matrix is None else tl.dot(features, matrix).to(features.dtype)


@triton.jit
def _scatter_by_corners(
    grads: tl.tuple,
    grad_matrix: tl.tensor,
    grad: tl.tensor,
    matrix: tl.tensor,
    frustum: Frustum,
    place: tl.tuple,
    T: Tiling,
) -> tl.tensor:
    """Does what `_scatter_in_window` does, for one pixel of each voxel at a time."""
    view, at, share, channels = place
    image = image_of(frustum, view) * frustum.H * frustum.W
    for k in tl.range(4, disable_licm=True):
        pixel, weight, scale = corner(frustum, view, at, share, k)
        offsets = pixel[:, None] * T.C + channels
        mask = (pixel >= 0)[:, None] & (channels < T.C)
        features = tl.load(frustum.features + image * T.C + offsets, mask, 0.0)
        targets, sums = grads[0] + image * T.C + offsets, scale[:, None] * grad
        grad_matrix = _add_sums(targets, mask, grad_matrix, sums, features, matrix)
        if frustum.depth is not None:
            dots = tl.sum(_probe(features, matrix).to(tl.float32) * grad, axis=1)
            scatter_along_rays(grads[1] + image * frustum.D, weight * dots, frustum, pixel, at[2])
    return grad_matrix


@triton.jit
def _scatter_in_window(
    grads: tl.tuple,
    grad_matrix: tl.tensor,
    grad: tl.tensor,
    matrix: tl.tensor,
    frustum: Frustum,
    place: tl.tuple,
    window: tl.tuple,
    T: Tiling,
    PIXELS: tl.constexpr,
) -> tl.tensor:
    """Adds a tile's terms to `grads`, and returns `grad_matrix` with its terms added."""
    view, at, share, channels = place
    left, width, top, height, nearest, count = window
    image, bins = image_of(frustum, view) * frustum.H * frustum.W, nearest + tl.arange(0, BINS)
    along = linear_weight(at[2][None, :], bins[:, None]).to(grad.dtype)
    for start in tl.range(0, width * height, PIXELS, disable_licm=True):
        i = (start + tl.arange(0, PIXELS))[:, None]
        lower = ((i + 0.5) * (1 / width)).to(tl.int32)  # i // width, in far fewer instructions
        row, column = top + lower, left + i - lower * width
        pixel, exists = row * frustum.W + column, i < width * height
        offsets, mask = pixel * T.C + channels, exists & (channels < T.C)
        if frustum.depth is not None:
            has_bin = exists & (bins < nearest + count)
            steps = row * frustum.per_row + column * frustum.per_column + bins * frustum.per_bin
            depth = tl.load(depth_of(frustum, view) + steps, has_bin, 0.0)
        features = tl.load(frustum.features + image * T.C + offsets, mask, 0.0)

        # With a product as their first factor, these are computed in its layout.
        across, down = linear_weight(at[0], column), linear_weight(at[1], row) * share
        scale = across * down if frustum.depth is None else tl.dot(depth, along) * across * down
        targets, sums = grads[0] + image * T.C + offsets, tl.dot(scale.to(grad.dtype), grad)
        grad_matrix = _add_sums(targets, mask, grad_matrix, sums, features, matrix)
        if frustum.depth is not None:
            dots = tl.dot(_probe(features, matrix), tl.trans(grad)) * across * down
            terms = tl.dot(dots.to(grad.dtype), tl.trans(along))
            rays = grads[1] + image * frustum.D + (pixel * frustum.D + bins)
            tl.atomic_add(rays, terms, has_bin & (terms != 0), "relaxed")
    return grad_matrix


@triton.jit
def window_bwd(
    partials: tl.tensor,
    upstream: tl.tensor,
    tiles: int,
    frustum: Frustum,
    grads: tl.tuple,
    weight: tl.tensor,
    shape: tl.tuple,
    SPACING: tl.constexpr,
    T: Tiling,
    PIXELS: tl.constexpr,
) -> None:
    """Does the work of both `scatter_bwd` and `to_bev_bwd_weight`, whose arguments it has.

    It takes PIXELS of a window at a time. A tile whose window is large goes voxel by voxel.
    """
    nx, ny, nz = shape
    z, shares = tl.program_id(0) % nz, tl.num_programs(0) // nz
    channels, outputs = program_block(1, T.CHANNELS), program_block(2, T.OUTPUTS)
    matrix = None if weight is None else load_weight(weight, z, channels, outputs, T)
    total = tl.zeros((T.CHANNELS, T.OUTPUTS), tl.float32)
    steps = tl.cdiv(tiles - tl.program_id(0) // nz, shares) * frustum.N
    for step in tl.range(steps, disable_licm=True):  # what it would hoist spills registers
        b, x, y, cells = cell_tile(tl.program_id(0) // nz + step // frustum.N * shares, nx, ny, T)
        view = b, step % frustum.N
        at, inside = locate(frustum, load_camera(frustum, view), x, y, z, cells >= 0, SPACING)
        seen = tl.where(inside, cells, -1)
        if weight is None:
            grad = load_block(upstream + (b * nz + z) * ny * nx * T.C, seen, channels, T.C)
        else:
            grad = load_block(upstream + b * ny * nx * T.O, seen, outputs, T.O)
        window = _window(frustum, at, inside)
        if window[1] > 0:
            place = view, at, camera_share(frustum, b, x, y, z, T.MEAN), channels
            if (window[1] * window[3] <= PIXELS_PER_VOXEL * cells.shape[0]) & (window[5] <= BINS):
                total = _scatter_in_window(
                    grads, total, grad, matrix, frustum, place, window, T, PIXELS
                )
            else:
                total = _scatter_by_corners(grads, total, grad, matrix, frustum, place, T)
    if weight is not None:
        store_block(partials, level_rows(tl.program_id(0), channels, T), outputs, T.O, total)

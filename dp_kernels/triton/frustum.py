"""Device functions that sample a tile of voxels, as csrc/lift/frustum.h does on the CPU."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from dp_kernels._core import geometry
from dp_kernels.triton.tiles import block, load_block

LID = tl.constexpr(0)
UNIFORM = tl.constexpr(1)
UNALIGNED = tl.constexpr(geometry.UNALIGNED)


class Frustum(NamedTuple):
    """A kernel's view of the inputs, and of the grid that samples them."""

    features: Any  # [B, N, H, W, C], contiguous
    depth: Any  # [B, N, H, W, D], with the five strides below, or None
    projection: Any  # [B, N, 3, 4], contiguous
    N: Any
    H: Any
    W: Any
    D: Any
    per_sample: Any
    per_camera: Any
    per_row: Any
    per_column: Any
    per_bin: Any
    x: Any  # the first voxel's centre
    y: Any
    z: Any
    dx: Any  # a voxel's size
    dy: Any
    dz: Any
    near: Any
    scale: Any  # converts depth to bins; see `locate` for each spacing's formula


@triton.jit
def image_of(frustum: Frustum, view: tl.tuple) -> tl.tensor:
    """Counts through all images. A view is a sample's index, as an int64, and a camera's."""
    return view[0] * frustum.N + view[1]


@triton.jit
def _camera_row(frustum: Frustum, row: tl.tensor) -> tl.tuple:
    x = tl.load(row)
    y = tl.load(row + 1)
    z = tl.load(row + 2)
    first = x * frustum.x + y * frustum.y + z * frustum.z + tl.load(row + 3)
    return x * frustum.dx, y * frustum.dy, z * frustum.dz, first


@triton.jit
def load_camera(frustum: Frustum, view: tl.tuple) -> tl.tuple:
    """Returns the rows of a view's projection, rescaled to take a voxel's integer indices."""
    rows = frustum.projection + 12 * image_of(frustum, view)
    return (
        _camera_row(frustum, rows),
        _camera_row(frustum, rows + 4),
        _camera_row(frustum, rows + 8),
    )


@triton.jit
def _project(row: tl.tuple, x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tensor:
    return row[0] * x + row[1] * y + (row[2] * z + row[3])


@triton.jit
def _pixel(
    frustum: Frustum, camera: tl.tuple, x: tl.tensor, y: tl.tensor, z: tl.tensor
) -> tl.tuple:
    """Returns each voxel's u, v and depth, and whether the camera sees it."""
    w = _project(camera[2], x, y, z)
    u = _project(camera[0], x, y, z) / w
    v = _project(camera[1], x, y, z) / w
    is_ahead = (w > 0) & (w < float("inf"))
    return u, v, w, is_ahead & (u > -1) & (u < frustum.W) & (v > -1) & (v < frustum.H)


@triton.jit
def camera_share(
    frustum: Frustum, b: tl.tensor, x: tl.tensor, y: tl.tensor, z: tl.tensor, MEAN: tl.constexpr
) -> tl.tensor:
    """Returns the factor by which each camera's sample of a voxel is multiplied."""
    if MEAN:
        count = tl.zeros(x.shape, tl.float32)
        for n in range(frustum.N):
            count += _pixel(frustum, load_camera(frustum, (b, n)), x, y, z)[3].to(tl.float32)
        return 1 / tl.maximum(count, 1.0)
    else:
        return 1.0


@triton.jit
def computed_once(x: tl.tensor) -> tl.tensor:
    """Returns x, through a scan of two elements, which Triton's compiler does not look past.

    It would otherwise compute a voxel's x again in every thread that shares the voxel's channels.
    """
    first, _ = tl.split(tl.cumsum(tl.join(x, x), axis=-1))
    return first


@triton.jit
def locate(
    frustum: Frustum,
    camera: tl.tuple,
    x: tl.tensor,
    y: tl.tensor,
    z: tl.tensor,
    exists: tl.tensor,
    SPACING: tl.constexpr,
) -> tl.tuple:
    """Returns each voxel's (u, v, depth bin), and whether it is inside the frustum.

    A voxel outside gets -2 for all three, so that none of its interpolation taps exists.
    """
    u, v, w, is_seen = _pixel(frustum, camera, x, y, z)
    if frustum.depth is None:
        i = tl.zeros(w.shape, tl.float32)
    elif SPACING == LID or SPACING == UNALIGNED + LID:
        i = tl.sqrt(0.25 + (w - frustum.near) * frustum.scale) - 0.5
    elif SPACING == UNIFORM or SPACING == UNALIGNED + UNIFORM:
        i = (w - frustum.near) * frustum.scale
    else:
        i = tl.log((1 + w) / (1 + frustum.near)) * frustum.scale
    if SPACING >= UNALIGNED:
        i = i * (frustum.D / (frustum.D - 1.0)) - 0.5
    inside = exists & is_seen & (i > -1) & (i < frustum.D)
    u = computed_once(tl.where(inside, u, -2.0))
    v = computed_once(tl.where(inside, v, -2.0))
    return (u, v, computed_once(tl.where(inside, i, -2.0))), u > -2


@triton.jit
def tap(x: tl.tensor, size: tl.tensor, upper: tl.tensor) -> tl.tuple:
    """Returns the index and weight of the lower or upper tap at x, and whether it exists."""
    floored = tl.floor(x)
    index = floored.to(tl.int32) + upper
    weight = tl.where(upper == 1, x - floored, 1 - (x - floored))
    return index, weight, (index >= 0) & (index < size)


@triton.jit
def linear_weight(x: tl.tensor, center: tl.tensor) -> tl.tensor:
    """The weight that linear interpolation at x gives to the integer `center`."""
    return tl.maximum(1 - tl.abs(x - center), 0.0)


@triton.jit
def depth_of(frustum: Frustum, view: tl.tuple) -> tl.tensor:
    """Returns a pointer to the start of a view's depth."""
    sample = frustum.depth + view[0] * frustum.per_sample
    return sample + tl.cast(view[1], tl.int64) * frustum.per_camera


@triton.jit
def depth_at(
    frustum: Frustum,
    view: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    i: tl.tensor,
    exists: tl.tensor,
) -> tl.tensor:
    """Returns these pixels' depth distributions, interpolated at bin i, or 1 without a depth."""
    if frustum.depth is None:
        along = exists.to(tl.float32)
    else:
        ray = depth_of(frustum, view)
        along = tl.zeros(exists.shape, tl.float32)
        ray += row.to(tl.int64) * frustum.per_row + column.to(tl.int64) * frustum.per_column
        for upper in tl.static_range(2):
            index, weight, has_bin = tap(i, frustum.D, upper)
            value = tl.load(ray + index.to(tl.int64) * frustum.per_bin, exists & has_bin, 0.0)
            along += weight * value.to(tl.float32)
    return along


@triton.jit
def corner(
    frustum: Frustum, view: tl.tuple, at: tl.tuple, share: tl.tensor, k: tl.tensor
) -> tl.tuple:
    """Returns pixel k of each voxel's four, its weight, and that times the depth.

    The weight is the bilinear one times `share`. The pixel's index is -1 outside the image.
    """
    column, across, has_column = tap(at[0], frustum.W, k % 2)
    row, down, has_row = tap(at[1], frustum.H, k // 2)
    exists = has_column & has_row
    weight = across * down * share
    scale = weight * depth_at(frustum, view, row, column, at[2], exists)
    return tl.where(exists, row * frustum.W + column, -1), weight, scale


@triton.jit
def corners(frustum: Frustum, view: tl.tuple, at: tl.tuple, share: tl.tensor) -> tl.tuple:
    return (
        corner(frustum, view, at, share, 0),
        corner(frustum, view, at, share, 1),
        corner(frustum, view, at, share, 2),
        corner(frustum, view, at, share, 3),
    )


@triton.jit
def sample(
    frustum: Frustum, view: tl.tuple, taps: tl.tuple, channels: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Returns the float32 voxels ``[cells, channels]``. `taps` is the result of `corners`."""
    features = frustum.features + image_of(frustum, view) * frustum.H * frustum.W * C
    # All four reads start before any scale is used, since that waits for the reads of the depth.
    rows = [load_block(features, each[0], channels, C) for each in taps]
    tile = taps[0][2][:, None] * rows[0].to(tl.float32)
    for k in tl.static_range(1, 4):
        tile += taps[k][2][:, None] * rows[k].to(tl.float32)
    return tile


@triton.jit
def scatter_along_rays(
    grad_depth: tl.tensor, terms: tl.tensor, frustum: Frustum, pixel: tl.tensor, i: tl.tensor
) -> None:
    """Atomically adds each term to the two bins around i, in one image's ``[H·W, D]``."""
    ray = grad_depth + pixel.to(tl.int64) * frustum.D
    for upper in tl.static_range(2):
        index, part, has_bin = tap(i, frustum.D, upper)
        tl.atomic_add(ray + index, part * terms, (pixel >= 0) & has_bin, "relaxed")


@triton.jit
def scatter(
    grads: tl.tuple,
    grad: tl.tensor,
    frustum: Frustum,
    view: tl.tuple,
    at: tl.tuple,
    share: tl.tensor,
    channels: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Atomically adds the gradients of `sample` to `grads`: float32, for features and depth."""
    first = image_of(frustum, view) * frustum.H * frustum.W
    for k in range(4):  # unrolled, it would spill registers
        pixel, weight, scale = corner(frustum, view, at, share, k)
        offsets, mask = block(pixel, channels, C)
        tl.atomic_add(grads[0] + first * C + offsets, scale[:, None] * grad, mask, "relaxed")
        if frustum.depth is not None:
            rows = tl.load(frustum.features + first * C + offsets, mask, 0.0)
            along = weight * tl.sum(rows.to(tl.float32) * grad, axis=1)
            scatter_along_rays(grads[1] + first * frustum.D, along, frustum, pixel, at[2])

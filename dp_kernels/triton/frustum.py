"""Device functions that sample and scatter a tile of voxels. csrc/lift/lift.h is their CPU twin.

`frustum` is (features, depth, projection, H, W, D, nx, x, y, z, dx, dy, dz, near, far), where
(x, y, z) is the first voxel's centre and (dx, dy, dz) the size of one.
"""

import triton
import triton.language as tl

LID, UNIFORM = tl.constexpr(0), tl.constexpr(1)


@triton.jit
def _locate(
    frustum: tl.tuple, b: tl.tensor, cells: tl.tensor, z: tl.tensor, SPACING: tl.constexpr
) -> tl.tuple:
    """Each voxel's (u, v, depth bin). One that is outside the frustum gets -2, beyond any tap."""
    _, _, projection, H, W, D, nx, x0, y0, z0, dx, dy, dz, near, far = frustum
    p = projection + 12 * b
    px, py, pz = x0 + (cells % nx) * dx, y0 + (cells // nx) * dy, z0 + z * dz
    w = tl.load(p + 8) * px + tl.load(p + 9) * py + tl.load(p + 10) * pz + tl.load(p + 11)
    u = (tl.load(p) * px + tl.load(p + 1) * py + tl.load(p + 2) * pz + tl.load(p + 3)) / w
    v = (tl.load(p + 4) * px + tl.load(p + 5) * py + tl.load(p + 6) * pz + tl.load(p + 7)) / w
    if SPACING == LID:
        i = tl.sqrt(0.25 + (w - near) / (far - near) * D * (D + 1)) - 0.5
    elif SPACING == UNIFORM:
        i = (w - near) / (far - near) * D
    else:
        i = tl.log((1 + w) / (1 + near)) / tl.log((1 + far) / (1 + near)) * D
    inside = (w > 0) & (u > -1) & (u < W) & (v > -1) & (v < H) & (i > -1) & (i < D)
    return tl.where(inside, u, -2.0), tl.where(inside, v, -2.0), tl.where(inside, i, -2.0)


@triton.jit
def _tap(x: tl.tensor, size: int, UPPER: tl.constexpr) -> tl.tuple:
    """One end of a linear interpolation: its index, its weight and whether it exists."""
    floored = tl.floor(x)
    index = floored.to(tl.int32) + UPPER
    weight = x - floored if UPPER else 1 - (x - floored)
    return index, weight, (index >= 0) & (index < size)


@triton.jit
def _corner(
    frustum: tl.tuple, b: tl.tensor, u: tl.tensor, v: tl.tensor, i: tl.tensor, CORNER: tl.constexpr
) -> tl.tuple:
    """One of the four pixels: its offset, bilinear weight, depth at bin i and whether it exists."""
    depth, H, W, D = frustum[1], frustum[3], frustum[4], frustum[5]
    column, across, has_column = _tap(u, W, CORNER % 2)
    row, down, has_row = _tap(v, H, CORNER // 2)
    pixel, exists = (b * H + row) * W + column, has_column & has_row
    along = tl.zeros_like(u)
    for upper in tl.static_range(2):
        index, weight, has_bin = _tap(i, D, upper)
        along += weight * tl.load(depth + pixel * D + index, exists & has_bin, 0.0).to(tl.float32)
    return pixel, across * down, along, exists


@triton.jit
def sample_tile(
    frustum: tl.tuple,
    b: tl.tensor,
    cells: tl.tensor,
    z: tl.tensor,
    channels: tl.tensor,
    mask: tl.tensor,
    C: int,
    SPACING: tl.constexpr,
) -> tl.tensor:
    """The float32 voxels [cells, channels] at level z of sample b, which must be an int64."""
    u, v, i = _locate(frustum, b, cells, z, SPACING)
    tile = tl.zeros(mask.shape, tl.float32)
    for corner in tl.static_range(4):
        pixel, weight, along, exists = _corner(frustum, b, u, v, i, corner)
        offsets = pixel[:, None] * C + channels[None, :]
        rows = tl.load(frustum[0] + offsets, mask & exists[:, None], 0.0)
        tile += (weight * along)[:, None] * rows.to(tl.float32)
    return tile


@triton.jit
def scatter_tile(
    grad: tl.tensor,
    grad_features: tl.tensor,
    grad_depth: tl.tensor,
    frustum: tl.tuple,
    b: tl.tensor,
    cells: tl.tensor,
    z: tl.tensor,
    channels: tl.tensor,
    cell_count: int,
    C: int,
    SPACING: tl.constexpr,
) -> None:
    """Adds the gradient of `sample_tile` into the two float32 buffers."""
    D = frustum[5]
    u, v, i = _locate(frustum, b, cells, z, SPACING)
    for corner in tl.static_range(4):
        pixel, weight, along, exists = _corner(frustum, b, u, v, i, corner)
        exists = exists & (cells < cell_count)
        offsets = pixel[:, None] * C + channels[None, :]
        mask = exists[:, None] & (channels < C)[None, :]
        tl.atomic_add(grad_features + offsets, (weight * along)[:, None] * grad, mask, "relaxed")
        rows = tl.load(frustum[0] + offsets, mask, 0.0).to(tl.float32)
        grad_along = weight * tl.sum(grad * rows, axis=1)
        for upper in tl.static_range(2):
            index, share, has_bin = _tap(i, D, upper)
            target = grad_depth + pixel * D + index
            tl.atomic_add(target, share * grad_along, exists & has_bin, "relaxed")

"""The lift's GPU kernels. A program owns a tile of bird's-eye cells of one sample.

`sizes` is (Z, cells, C, O). With FUSED, `source` is the frustum tuple and voxels are sampled where
they are needed; without, it is a one-element tuple of the stored voxels [B, Z, cells, C].
"""

import triton
import triton.language as tl

from dp_kernels.triton.frustum import sample_tile, scatter_tile


@triton.jit
def _cell_tile(tile: tl.tensor, cell_count: int, CELLS: tl.constexpr) -> tl.tuple:
    """The sample, as an int64, and the cells of this tile."""
    tiles = (cell_count + CELLS - 1) // CELLS
    return (tile // tiles).to(tl.int64), (tile % tiles) * CELLS + tl.arange(0, CELLS)


@triton.jit
def _block(
    base: tl.tensor, rows: tl.tensor, height: int, columns: tl.tensor, width: int
) -> tl.tuple:
    """Offsets and mask of a block of a [height, width] matrix that starts at row `base`."""
    offsets = (base + rows)[:, None] * width + columns[None, :]
    return offsets, (rows < height)[:, None] & (columns < width)[None, :]


@triton.jit
def _voxels(
    source: tl.tuple,
    sizes: tl.tuple,
    b: tl.tensor,
    cells: tl.tensor,
    z: tl.tensor,
    channels: tl.tensor,
    FUSED: tl.constexpr,
    SPACING: tl.constexpr,
) -> tl.tensor:
    Z, cell_count, C, _ = sizes
    offsets, mask = _block((b * Z + z) * cell_count, cells, cell_count, channels, C)
    if FUSED:
        tile = sample_tile(source, b, cells, z, channels, mask, C, SPACING)
    else:
        tile = tl.load(source[0] + offsets, mask, 0.0)
    return tile.to(source[0].dtype.element_ty)


@triton.jit
def sample_fwd(
    voxels: tl.tensor,
    frustum: tl.tuple,
    sizes: tl.tuple,
    SPACING: tl.constexpr,
    CELLS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    Z, cell_count, C, _ = sizes
    b, cells = _cell_tile(tl.program_id(0), cell_count, CELLS)
    z, channels = tl.program_id(1), tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)
    offsets, mask = _block((b * Z + z) * cell_count, cells, cell_count, channels, C)
    tl.store(voxels + offsets, _voxels(frustum, sizes, b, cells, z, channels, True, SPACING), mask)


@triton.jit
def sample_bwd(
    grad_features: tl.tensor,
    grad_depth: tl.tensor,
    grad_voxels: tl.tensor,
    frustum: tl.tuple,
    sizes: tl.tuple,
    SPACING: tl.constexpr,
    CELLS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    _, cell_count, C, _ = sizes
    b, cells = _cell_tile(tl.program_id(0), cell_count, CELLS)
    z, channels = tl.program_id(1), tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)
    grad = _voxels((grad_voxels,), sizes, b, cells, z, channels, False, SPACING).to(tl.float32)
    scatter_tile(
        grad, grad_features, grad_depth, frustum, b, cells, z, channels, cell_count, C, SPACING
    )


@triton.jit
def collapse_fwd(
    bev: tl.tensor,
    weight: tl.tensor,
    source: tl.tuple,
    sizes: tl.tuple,
    FUSED: tl.constexpr,
    SPACING: tl.constexpr,
    CELLS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    Z, cell_count, C, outputs = sizes
    b, cells = _cell_tile(tl.program_id(0), cell_count, CELLS)
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    total = tl.zeros((CELLS, WIDTH), tl.float32)
    for z in range(Z):
        for first in range(0, C, WIDTH):
            channels = first + tl.arange(0, WIDTH)
            tile = _voxels(source, sizes, b, cells, z, channels, FUSED, SPACING)
            at, inside = _block(z * C, channels, C, columns, outputs)
            total = tl.dot(tile, tl.load(weight + at, inside, 0.0), total, input_precision="ieee")
    offsets, mask = _block(b * cell_count, cells, cell_count, columns, outputs)
    tl.store(bev + offsets, total.to(bev.dtype.element_ty), mask)


@triton.jit
def collapse_bwd_input(
    grads: tl.tuple,
    grad_bev: tl.tensor,
    weight: tl.tensor,
    source: tl.tuple,
    sizes: tl.tuple,
    FUSED: tl.constexpr,
    SPACING: tl.constexpr,
    CELLS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """`grads` is (features', depth's) with FUSED, and otherwise (voxels',)."""
    Z, cell_count, C, outputs = sizes
    b, cells = _cell_tile(tl.program_id(0), cell_count, CELLS)
    z, channels = tl.program_id(1), tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)
    grad = tl.zeros((CELLS, WIDTH), tl.float32)
    for first in range(0, outputs, WIDTH):
        columns = first + tl.arange(0, WIDTH)
        at, inside = _block(b * cell_count, cells, cell_count, columns, outputs)
        upstream = tl.load(grad_bev + at, inside, 0.0)
        weight_at, weight_inside = _block(z * C, channels, C, columns, outputs)
        matrix = tl.load(weight + weight_at, weight_inside, 0.0)
        grad = tl.dot(upstream, tl.trans(matrix), grad, input_precision="ieee")
    if FUSED:
        scatter_tile(
            grad, grads[0], grads[1], source, b, cells, z, channels, cell_count, C, SPACING
        )
    else:
        offsets, mask = _block((b * Z + z) * cell_count, cells, cell_count, channels, C)
        tl.store(grads[0] + offsets, grad.to(grads[0].dtype.element_ty), mask)


@triton.jit
def collapse_bwd_weight(
    partials: tl.tensor,
    grad_bev: tl.tensor,
    source: tl.tuple,
    sizes: tl.tuple,
    tiles: int,
    FUSED: tl.constexpr,
    SPACING: tl.constexpr,
    CELLS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Sums a share of the tiles into `partials` [shares, Z, C, O], with no atomics."""
    Z, cell_count, C, outputs = sizes
    share, z, blocks = tl.program_id(0), tl.program_id(1), (outputs + WIDTH - 1) // WIDTH
    channels = tl.program_id(2) // blocks * WIDTH + tl.arange(0, WIDTH)
    columns = tl.program_id(2) % blocks * WIDTH + tl.arange(0, WIDTH)
    total = tl.zeros((WIDTH, WIDTH), tl.float32)
    for step in range((tiles - share + tl.num_programs(0) - 1) // tl.num_programs(0)):
        b, cells = _cell_tile(share + step * tl.num_programs(0), cell_count, CELLS)
        tile = _voxels(source, sizes, b, cells, z, channels, FUSED, SPACING)
        at, inside = _block(b * cell_count, cells, cell_count, columns, outputs)
        upstream = tl.load(grad_bev + at, inside, 0.0)
        total = tl.dot(tl.trans(tile), upstream, total, input_precision="ieee")
    offsets, mask = _block((share.to(tl.int64) * Z + z) * C, channels, C, columns, outputs)
    tl.store(partials + offsets, total, mask)

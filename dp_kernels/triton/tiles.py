"""Device functions for the tiles and blocks into which the lift's kernels cut their work.

A row number of -1 stands for a row that does not exist: it reads as zeros and is not written.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Tiling(NamedTuple):
    """A kernel's compile-time sizes."""

    C: Any  # the number of input channels
    O: Any  # noqa: E741  # the number of output channels
    CHANNELS: Any  # the input channels in one block
    OUTPUTS: Any  # the output channels in one block
    TILE_X: Any  # a tile's cells along x
    TILE_Y: Any  # and along y
    MEAN: Any  # whether a voxel is divided by the number of cameras that see it


@triton.jit
def cell_tile(tile: tl.tensor, nx: int, ny: int, T: Tiling) -> tl.tuple:
    """Returns the tile's batch index as an int64, and each cell's x, y and flat index."""
    across = (nx + T.TILE_X - 1) // T.TILE_X
    down = (ny + T.TILE_Y - 1) // T.TILE_Y
    i = tl.arange(0, T.TILE_X * T.TILE_Y)
    x = tile % across * T.TILE_X + i % T.TILE_X
    y = tile // across % down * T.TILE_Y + i // T.TILE_X
    cells = tl.where((x < nx) & (y < ny), y * nx + x, -1)
    return (tile // across // down).to(tl.int64), x, y, cells


@triton.jit
def program_block(AXIS: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """Returns the indices of the block that this program owns along one axis of its grid."""
    return tl.program_id(AXIS) * SIZE + tl.arange(0, SIZE)


@triton.jit
def block(rows: tl.tensor, columns: tl.tensor, width: tl.constexpr) -> tl.tuple:
    """Returns the 64-bit offsets and the mask of a block of a row-major matrix."""
    rows = rows[:, None]
    columns = columns[None, :]
    return rows.to(tl.int64) * width + columns, (rows >= 0) & (columns < width)


@triton.jit
def load_block(
    matrix: tl.tensor, rows: tl.tensor, columns: tl.tensor, width: tl.constexpr
) -> tl.tensor:
    offsets, mask = block(rows, columns, width)
    return tl.load(matrix + offsets, mask, 0.0)


@triton.jit
def store_block(
    matrix: tl.tensor, rows: tl.tensor, columns: tl.tensor, width: tl.constexpr, values: tl.tensor
) -> None:
    offsets, mask = block(rows, columns, width)
    tl.store(matrix + offsets, values.to(matrix.dtype.element_ty), mask)


@triton.jit
def level_rows(z: tl.tensor, channels: tl.tensor, T: Tiling) -> tl.tensor:
    """Returns the rows of a weight ``[Z·C, O]`` that belong to these channels at level z."""
    return tl.where(channels < T.C, z * T.C + channels, -1)


@triton.jit
def load_weight(
    weight: tl.tensor, z: tl.tensor, channels: tl.tensor, outputs: tl.tensor, T: Tiling
) -> tl.tensor:
    return load_block(weight, level_rows(z, channels, T), outputs, T.O)


@triton.jit
def add_product(total: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Returns `total` + `a` @ `b`, with `a` rounded to the dtype of `b`, and without TF32."""
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")


@triton.jit
def voxel_gradient(
    grad_bev: tl.tensor,
    cells: tl.tensor,
    weight: tl.tensor,
    z: tl.tensor,
    channels: tl.tensor,
    T: Tiling,
) -> tl.tensor:
    """Returns the gradient ``[cells, channels]`` of the voxels at level z, from the BEV map's."""
    grad = tl.zeros((cells.shape[0], T.CHANNELS), tl.float32)
    for first in range(0, T.O, T.OUTPUTS):
        outputs = first + tl.arange(0, T.OUTPUTS)
        matrix = tl.trans(load_weight(weight, z, channels, outputs, T))
        grad = add_product(grad, load_block(grad_bev, cells, outputs, T.O), matrix)
    return grad

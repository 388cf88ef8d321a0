"""Device functions for the tiles and blocks into which the lift's kernels cut their work.

A row number of -1 stands for a row that does not exist: it reads as zeros and is not written.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Tiling(NamedTuple):
    """A kernel's compile-time sizes."""

    C: Any  # channels in, and out
    O: Any  # noqa: E741
    CHANNELS: Any  # how many of each make a block
    OUTPUTS: Any
    ACROSS: Any  # a tile's cells in x, and in y
    DOWN: Any


@triton.jit
def cell_tile(tile: tl.tensor, nx: int, ny: int, T: Tiling) -> tl.tuple:
    """A tile's sample, as an int64, and each cell's x, y and number."""
    across, down = (nx + T.ACROSS - 1) // T.ACROSS, (ny + T.DOWN - 1) // T.DOWN
    i = tl.arange(0, T.ACROSS * T.DOWN)
    x = tile % across * T.ACROSS + i % T.ACROSS
    y = tile // across % down * T.DOWN + i // T.ACROSS
    cells = tl.where((x < nx) & (y < ny), y * nx + x, -1)
    return (tile // across // down).to(tl.int64), x, y, cells


@triton.jit
def own_block(AXIS: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    return tl.program_id(AXIS) * SIZE + tl.arange(0, SIZE)


@triton.jit
def block(rows: tl.tensor, columns: tl.tensor, width: tl.constexpr) -> tl.tuple:
    """The 64-bit offsets, and the mask, of a block of a row-major matrix."""
    rows, columns = rows[:, None], columns[None, :]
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
    """Rows of a weight ``[Z, C, O]``."""
    return tl.where(channels < T.C, z * T.C + channels, -1)


@triton.jit
def load_weight(
    weight: tl.tensor, z: tl.tensor, channels: tl.tensor, outputs: tl.tensor, T: Tiling
) -> tl.tensor:
    return load_block(weight, level_rows(z, channels, T), outputs, T.O)


@triton.jit
def add_product(total: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`total` + `a` @ `b`, with `a` rounded to the dtype of `b`, and no TF32."""
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")


@triton.jit
def through_weight(
    grad_bev: tl.tensor,
    cells: tl.tensor,
    weight: tl.tensor,
    z: tl.tensor,
    channels: tl.tensor,
    T: Tiling,
) -> tl.tensor:
    """The gradient of the voxels ``[cells, channels]`` at level z, from one sample's map's."""
    grad = tl.zeros((cells.shape[0], T.CHANNELS), tl.float32)
    for first in range(0, T.O, T.OUTPUTS):
        outputs = first + tl.arange(0, T.OUTPUTS)
        matrix = tl.trans(load_weight(weight, z, channels, outputs, T))
        grad = add_product(grad, load_block(grad_bev, cells, outputs, T.O), matrix)
    return grad

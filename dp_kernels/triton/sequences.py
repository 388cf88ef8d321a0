"""Device functions that find attention's tokens, in plain sequences or in an image's windows.

An operand is a tensor, and where ``[B, rows, heads, d]`` lies in it: an offset and four strides.
`sizes` is (heads, N, M, H, W): a sequence has N queries and M keys. With windows, a sample's rows
are its H x W pixels, and each window is a sequence. Without, H is N and W is 1.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Tiling(NamedTuple):
    """A kernel's compile-time sizes."""

    WIDTH: Any  # of a head
    D: Any  # that, padded to a power of two
    WINDOW: Any  # its side, or 0
    ROWS: Any  # the tokens that a program owns
    STEP: Any  # the other side's tokens that it takes at a time
    WHOLE: Any  # whether every tile is full, so that nothing needs a mask


@triton.jit
def own_tile(count: int, sizes: tl.tuple, T: Tiling) -> tl.tuple:
    """This program's sequence, as (sample, head, top, left), and its first of `count` tokens."""
    heads, _, _, height, width = sizes
    tiles = tl.maximum((count + T.ROWS - 1) // T.ROWS, 1)
    rest = tl.program_id(0) // tiles
    head, rest, top, left = rest % heads, rest // heads, 0, 0
    if T.WINDOW > 0:
        across, down = (width + T.WINDOW - 1) // T.WINDOW, (height + T.WINDOW - 1) // T.WINDOW
        top, left = rest // across % down * T.WINDOW, rest % across * T.WINDOW
        rest = rest // across // down
    sequence = rest.to(tl.int64), head.to(tl.int64), top, left
    return sequence, tl.program_id(0) % tiles * T.ROWS


@triton.jit
def tokens(
    sequence: tl.tuple, first: tl.tensor, SIZE: tl.constexpr, count: int, sizes: tl.tuple, T: Tiling
) -> tl.tuple:
    """The rows of SIZE tokens from `first`, and which of them exist."""
    rows = first + tl.arange(0, SIZE)
    exists = rows < count
    if T.WINDOW > 0:
        y, x = sequence[2] + rows // T.WINDOW, sequence[3] + rows % T.WINDOW
        rows, exists = y * sizes[4] + x, exists & (y < sizes[3]) & (x < sizes[4])
    if T.WHOLE:
        exists = tl.full((SIZE,), True, tl.int1)
    return rows, exists


@triton.jit
def _tile(operand: tl.tuple, sequence: tl.tuple, some: tl.tuple, T: Tiling) -> tl.tuple:
    first, per_sample, per_row, per_head, per_channel = operand[1]
    channels = tl.arange(0, T.D)[None, :]
    offsets = some[0].to(tl.int64)[:, None] * per_row + channels.to(tl.int64) * per_channel
    pointers = operand[0] + first + sequence[0] * per_sample + sequence[1] * per_head + offsets
    return pointers, some[1][:, None] & (channels < T.WIDTH)


@triton.jit
def load(operand: tl.tuple, sequence: tl.tuple, some: tl.tuple, T: Tiling) -> tl.tensor:
    pointers, mask = _tile(operand, sequence, some, T)
    return tl.load(pointers, mask, 0.0)


@triton.jit
def store(
    value: tl.tensor, operand: tl.tuple, sequence: tl.tuple, some: tl.tuple, T: Tiling
) -> None:
    pointers, mask = _tile(operand, sequence, some, T)
    tl.store(pointers, value.to(operand[0].dtype.element_ty), mask)


@triton.jit
def per_query(values: tl.tensor, sequence: tl.tuple, some: tl.tuple, sizes: tl.tuple) -> tl.tensor:
    """Pointers into a contiguous ``[B, heads, rows]``."""
    return values + (sequence[0] * sizes[0] + sequence[1]) * sizes[3] * sizes[4] + some[0]


@triton.jit
def key_count(key_lengths: tl.tensor, sequence: tl.tuple, sizes: tl.tuple) -> tl.tensor:
    count = sizes[2]
    if key_lengths is not None:
        length = tl.load(key_lengths + sequence[0]).to(tl.int64)
        count = tl.minimum(tl.maximum(length, 0), sizes[2]).to(tl.int32)
    return count

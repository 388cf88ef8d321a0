"""Triton device functions that locate attention's tokens, in sequences or in an image's windows.

An `operand` is a pair: a tensor, and the offset and four strides at which a ``[B, rows, heads, d]``
array lies within it. `sizes` is (heads, N, M, H, W), where a sequence has N queries and M keys.
With windows, the rows of a sample are its H x W pixels and each window is one sequence. Without
windows, H equals N and W is 1. A `block` is a pair of row numbers and their validity mask.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Tiling(NamedTuple):
    """The sizes for which an attention kernel is compiled."""

    HEAD_DIM: Any  # The number of channels in a head.
    BLOCK_D: Any  # HEAD_DIM, padded to a power of two.
    WINDOW: Any  # The side of a window, or 0 for plain sequences.
    BLOCK_M: Any  # The number of tokens whose results one program computes.
    BLOCK_N: Any  # The number of tokens that its inner loop reads in each step.
    EVEN: Any  # Whether every block is full, so that no mask is needed.
    THREE_TF32: Any  # Whether a float32 product is three TF32 products of high and low parts.
    MASK: Any  # The kind of mask, as `attention_masks.py` numbers them.
    ALIGNMENT: Any  # A power of two that divides M, and the offset of each row of an additive mask.


@triton.jit
def locate_program(count: int, sizes: tl.tuple, T: Tiling) -> tl.tuple:
    """Returns this program's sequence as (sample, head, top, left), and its first token.

    The `count` tokens of each sequence are divided among programs in blocks of BLOCK_M.
    """
    heads, _, _, height, width = sizes
    tiles = tl.maximum((count + T.BLOCK_M - 1) // T.BLOCK_M, 1)
    rest = tl.program_id(0) // tiles
    head = rest % heads
    rest = rest // heads
    top = 0
    left = 0
    if T.WINDOW > 0:
        across = (width + T.WINDOW - 1) // T.WINDOW
        down = (height + T.WINDOW - 1) // T.WINDOW
        top = rest // across % down * T.WINDOW
        left = rest % across * T.WINDOW
        rest = rest // across // down
    sequence = rest.to(tl.int64), head.to(tl.int64), top, left
    return sequence, tl.program_id(0) % tiles * T.BLOCK_M


@triton.jit
def token_rows(
    sequence: tl.tuple, first: tl.tensor, SIZE: tl.constexpr, count: int, sizes: tl.tuple, T: Tiling
) -> tl.tuple:
    """Returns the rows of the SIZE tokens from `first` on, and a mask of those that exist."""
    rows = first + tl.arange(0, SIZE)
    valid = rows < count
    if T.WINDOW > 0:
        y = sequence[2] + rows // T.WINDOW
        x = sequence[3] + rows % T.WINDOW
        rows = y * sizes[4] + x
        valid = valid & (y < sizes[3]) & (x < sizes[4])
    if T.EVEN:
        valid = tl.full((SIZE,), True, tl.int1)
    return rows, valid


@triton.jit
def _tile(operand: tl.tuple, sequence: tl.tuple, block: tl.tuple, T: Tiling) -> tl.tuple:
    first, per_sample, per_row, per_head, per_channel = operand[1]
    channels = tl.arange(0, T.BLOCK_D)[None, :]
    offsets = block[0].to(tl.int64)[:, None] * per_row + channels.to(tl.int64) * per_channel
    pointers = operand[0] + first + sequence[0] * per_sample + sequence[1] * per_head + offsets
    return pointers, block[1][:, None] & (channels < T.HEAD_DIM)


@triton.jit
def load(operand: tl.tuple, sequence: tl.tuple, block: tl.tuple, T: Tiling) -> tl.tensor:
    pointers, mask = _tile(operand, sequence, block, T)
    return tl.load(pointers, mask, 0.0)


@triton.jit
def store(
    value: tl.tensor, operand: tl.tuple, sequence: tl.tuple, block: tl.tuple, T: Tiling
) -> None:
    pointers, mask = _tile(operand, sequence, block, T)
    tl.store(pointers, value.to(operand[0].dtype.element_ty), mask)


@triton.jit
def row_pointers(
    values: tl.tensor, sequence: tl.tuple, block: tl.tuple, sizes: tl.tuple
) -> tl.tensor:
    """Returns pointers to the block's entries of `values`, a contiguous ``[B, heads, rows]``."""
    return values + (sequence[0] * sizes[0] + sequence[1]) * sizes[3] * sizes[4] + block[0]


@triton.jit
def key_count(key_lengths: tl.tensor, sequence: tl.tuple, sizes: tl.tuple) -> tl.tensor:
    count = sizes[2]
    if key_lengths is not None:
        length = tl.load(key_lengths + sequence[0]).to(tl.int64)
        count = tl.minimum(tl.maximum(length, 0), sizes[2]).to(tl.int32)
    return count

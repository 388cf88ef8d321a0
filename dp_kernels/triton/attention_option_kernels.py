"""Triton kernels that prepare a boolean mask and dropout's numbers, before attention runs.

In attention's inner loop, every warp would repeat this work for the columns of its scores.
"""

import triton
import triton.language as tl

from dp_kernels._core import dropout
from dp_kernels.triton.attention_masks import WORD_BITS

INCREMENT = tl.constexpr(dropout.INCREMENT)
FIRST_MULTIPLIER = tl.constexpr(dropout.MULTIPLIERS[0])
SECOND_MULTIPLIER = tl.constexpr(dropout.MULTIPLIERS[1])


@triton.jit
def attention_pack_mask(
    words: tl.tensor, mask: tl.tensor, strides: tl.tuple, sizes: tl.tuple, BLOCK: tl.constexpr
) -> None:
    """Packs ``[B, heads, rows, columns]`` booleans into ``[B, heads, words, rows]`` words."""
    heads, row_count, column_count, word_count = sizes
    tiles = (row_count + BLOCK - 1) // BLOCK
    line = (tl.program_id(0) // tiles).to(tl.int64)
    rows = tl.program_id(0) % tiles * BLOCK + tl.arange(0, BLOCK)
    bits = tl.arange(0, WORD_BITS)
    columns = line % word_count * WORD_BITS + bits
    plane = line // word_count
    offsets = rows.to(tl.int64)[:, None] * strides[2] + columns[None, :] * strides[3]
    pointers = mask + plane // heads * strides[0] + plane % heads * strides[1] + offsets
    exists = (rows < row_count)[:, None] & (columns < column_count)[None, :]
    is_set = tl.load(pointers, exists, 0) != 0
    word = tl.sum(is_set.to(tl.int32) << bits[None, :], axis=1)
    tl.store(words + line * row_count + rows, word, rows < row_count)


@triton.jit
def attention_draw(numbers: tl.tensor, seed: tl.tensor, count: int, BLOCK: tl.constexpr) -> None:
    """Writes the first `count` numbers of the seed's SplitMix64 sequence."""
    counter = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(seed).to(tl.uint64) + counter.to(tl.uint64) * INCREMENT
    x = (x ^ (x >> 30)) * FIRST_MULTIPLIER
    x = (x ^ (x >> 27)) * SECOND_MULTIPLIER
    tl.store(numbers + counter, (x ^ (x >> 31)).to(tl.int64), counter < count)

"""Triton device functions that read attention's mask, and that find which weights dropout keeps.

A block of scores has a row for each of a program's `outer` tokens, and a column for each of a
step's `inner` tokens. Either may be the queries. `attention_options.py` prepares these arguments:

- An additive `mask` is a tensor, and its strides for each sample, head, query and key. The first
  three are in units of `T.ALIGNMENT`, which tells the compiler how wide a load may be.
- A boolean `mask` is a tensor of words, each with the bits of 32 inner tokens, and its strides for
  each sample, head, outer token and word.
- `dropout` is the tokens' random numbers, the threshold and the gain of `_core.dropout`.
"""

import triton
import triton.language as tl

from dp_kernels.triton.attention_indexing import Tiling

# The values of `Tiling.MASK`. The last two are additive, and all queries share the last.
NO_MASK = tl.constexpr(0)
BITS = tl.constexpr(1)
TERMS = tl.constexpr(2)
KEY_TERMS = tl.constexpr(3)
WORD_BITS = tl.constexpr(32)


@triton.jit
def visible(
    mask: tl.tuple, sequence: tl.tuple, outer: tl.tuple, first: tl.tensor, T: Tiling
) -> tl.tensor:
    """Returns a boolean mask's block, whose inner tokens start at `first`."""
    words, per_sample, per_head, per_row, per_word = mask
    pointers = words + sequence[0] * per_sample + sequence[1] * per_head + outer[0] * per_row
    word_number = tl.cast(first // WORD_BITS, tl.int64)
    columns = tl.arange(0, T.BLOCK_N)[None, :]
    word = tl.load(pointers + word_number * per_word, outer[1], 0)[:, None]
    if T.BLOCK_N < WORD_BITS:
        word = word >> (tl.cast(first, tl.int32) % WORD_BITS)
    for i in tl.static_range(1, T.BLOCK_N // WORD_BITS):
        later = tl.load(pointers + (word_number + i) * per_word, outer[1], 0)[:, None]
        word = tl.where(columns >= i * WORD_BITS, later, word)
    return (word & (1 << (columns % WORD_BITS))) != 0


@triton.jit
def term_pointers(
    mask: tl.tuple,
    sequence: tl.tuple,
    queries: tl.tuple,
    keys: tl.tuple,
    sizes: tl.tuple,
    T: Tiling,
) -> tl.tuple:
    """Returns pointers to a block of terms, with a row for each query, and which of them exist."""
    terms, per_sample, per_head, per_query, per_key = mask
    rows = sequence[0] * per_sample + sequence[1] * per_head + queries[0].to(tl.int64) * per_query
    pointers = terms + (rows * T.ALIGNMENT)[:, None] + (keys[0].to(tl.int64) * per_key)[None, :]
    has_key = keys[0] < sizes[2] // T.ALIGNMENT * T.ALIGNMENT
    return pointers, queries[1][:, None] & has_key[None, :]


@triton.jit
def load_terms(
    mask: tl.tuple,
    sequence: tl.tuple,
    queries: tl.tuple,
    keys: tl.tuple,
    sizes: tl.tuple,
    T: Tiling,
    KEYS_ARE_OUTER: tl.constexpr,
) -> tl.tensor:
    """Returns an additive mask's block, or a row or column that broadcasts to it."""
    if T.MASK == KEY_TERMS:
        start = (sequence[0] * mask[1] + sequence[1] * mask[2]) * T.ALIGNMENT
        line = tl.load(mask[0] + start + keys[0].to(tl.int64) * mask[4], keys[1], 0.0)
        terms = line[:, None] if KEYS_ARE_OUTER else line[None, :]
    else:
        pointers, exists = term_pointers(mask, sequence, queries, keys, sizes, T)
        terms = tl.load(pointers, exists, 0.0)
        if KEYS_ARE_OUTER:
            terms = tl.trans(terms)
    return terms.to(tl.float32)


@triton.jit
def token_numbers(
    dropout: tl.tuple, sequence: tl.tuple, block: tl.tuple, sizes: tl.tuple, ARE_KEYS: tl.constexpr
) -> tl.tensor:
    """Returns the random numbers of a block of queries or of keys."""
    first = (sequence[0] * sizes[0] + sequence[1]) * (sizes[1] + sizes[2])
    if ARE_KEYS:
        first += sizes[1]
    return tl.load(dropout[0] + first + block[0], block[1], 0)


@triton.jit
def kept(dropout: tl.tuple, outer_numbers: tl.tensor, inner_numbers: tl.tensor) -> tl.tensor:
    """Returns which of a block's weights dropout keeps."""
    low = outer_numbers.to(tl.int32)[:, None] ^ inner_numbers.to(tl.int32)[None, :]
    high = (outer_numbers >> 32).to(tl.int32)[:, None] ^ (inner_numbers >> 32).to(tl.int32)[None, :]
    return low * (high | 1) >= dropout[1]

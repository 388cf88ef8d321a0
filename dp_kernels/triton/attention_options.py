"""Plans how a mask and dropout reach the Triton kernels, in the forms of `attention_masks.py`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from dp_kernels._core.dropout import gain_of, threshold_of
from dp_kernels._core.layouts import dense_strides
from dp_kernels.triton import attention_masks as masks
from dp_kernels.triton import attention_option_kernels as kernels
from dp_kernels.triton.launch import Launch, allocator

LONGEST_STEP = 64  # The inner loop takes at most this many tokens, with a mask or dropout.
PACKED_ROWS = 64  # for each program of `attention_pack_mask`
DRAWN_NUMBERS = 512  # for each program of `attention_draw`

# Turns a call's mask or seed into the kernels' argument.
Preparer = Callable[[Any], tuple[Any, ...] | None]


def _nothing(_: None) -> None:
    return None


def _broadcast_strides(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    return [0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True)]


def mask_kind(mask: Tensor | None) -> int:
    """Returns the value of `Tiling.MASK`."""
    if mask is None:
        return masks.NO_MASK.value
    if mask.dtype == torch.bool:
        return masks.BITS.value
    return masks.KEY_TERMS.value if mask.shape[2] == 1 else masks.TERMS.value


def mask_alignment(mask: Tensor | None, keys: int) -> int:
    """Returns the largest power of two, up to 8, that divides `keys` and every row's offset."""
    if mask is None or mask.dtype == torch.bool:
        return 1
    return math.gcd(8, keys, *_broadcast_strides(mask.shape, mask.stride())[:3])


def term_strides(shape: Sequence[int], strides: Sequence[int], alignment: int) -> tuple[int, ...]:
    """Returns the strides of an additive mask, or of its gradient, as the kernels take them."""
    *of_rows, per_key = _broadcast_strides(shape, strides)
    return *(stride // alignment for stride in of_rows), per_key


def mask_preparer(mask: Tensor | None, keys: int, keys_are_outer: bool = False) -> Preparer:
    if mask is None:
        return _nothing
    if mask.dtype == torch.bool:
        return _packer(mask.mT if keys_are_outer else mask)
    strides = term_strides(mask.shape, mask.stride(), mask_alignment(mask, keys))
    return lambda mask: (mask, *strides)


def _packer(mask: Tensor) -> Preparer:
    """Plans the packing of a boolean mask along its last axis. Repeated entries are packed once."""
    strides = tuple(_broadcast_strides(mask.shape, mask.stride()))
    samples, heads, rows, columns = (
        size if stride else min(size, 1) for size, stride in zip(mask.shape, strides, strict=True)
    )
    word_bits = masks.WORD_BITS.value
    words = cdiv(columns, LONGEST_STEP) * LONGEST_STEP // word_bits
    if columns == 1:  # One word then serves all inner tokens.
        columns = word_bits
        words = 1
    shape = samples, heads, words, rows
    per_sample, per_head, per_word, per_row = _broadcast_strides(shape, dense_strides(shape))
    new_words = allocator(mask, shape, dtype=torch.int32)
    grid = (samples * heads * words * cdiv(rows, PACKED_ROWS),)
    sizes = heads, rows, columns, words
    pack = Launch(kernels.attention_pack_mask, grid, mask, strides, sizes, PACKED_ROWS)

    def prepare(mask: Tensor) -> tuple[Any, ...]:
        packed = new_words()
        pack(packed, mask)
        return packed, per_sample, per_head, per_row, per_word

    return prepare


def dropout_preparer(q: Tensor, k: Tensor, seed: Tensor | None, rate: float) -> Preparer:
    if seed is None:
        return _nothing
    count = q.shape[0] * q.shape[1] * (q.shape[2] + k.shape[2])
    new_numbers = allocator(seed, (count,))
    draw = Launch(kernels.attention_draw, (cdiv(count, DRAWN_NUMBERS),), q, count, DRAWN_NUMBERS)
    threshold = threshold_of(rate)
    gain = gain_of(rate)

    def prepare(seed: Tensor) -> tuple[Any, ...]:
        numbers = new_numbers()
        draw(numbers, seed)
        return numbers, threshold, gain

    return prepare

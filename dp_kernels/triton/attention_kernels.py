"""Triton kernels for attention with an online softmax, following FlashAttention-2.

`attention_indexing.py` describes the arguments. Softmax statistics are float32 and in base 2, so
that a score costs one multiply-add and one `exp2`. The scale must be positive. No kernel uses
atomic additions, so the gradients are deterministic.
"""

import triton
import triton.language as tl

from dp_kernels.triton.attention_indexing import (
    Tiling,
    key_count,
    load,
    locate_program,
    row_pointers,
    store,
    token_rows,
)

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _dot(T: Tiling, a: tl.tensor, b: tl.tensor, acc: tl.tensor = None) -> tl.tensor:
    return tl.dot(a.to(b.dtype), b, acc, input_precision="tf32x3" if T.THREE_TF32 else "ieee")


@triton.jit
def _scores(
    queries: tl.tensor, key: tl.tensor, valid: tl.tensor, remaining: tl.tensor, T: Tiling
) -> tl.tensor:
    """Returns the unscaled scores, which are -inf for keys that are not `valid`.

    `remaining` is the number of keys from the start of this block to the end of the sequence.
    """
    scores = _dot(T, queries, tl.trans(key))
    # The first condition is known at compile time, and the second only at run time.
    if not T.EVEN:  # noqa: SIM102
        if T.WINDOW > 0 or remaining < T.BLOCK_N:
            scores = tl.where(valid[None, :], scores, float("-inf"))
    return scores


@triton.jit
def _delta(grad_out: tl.tensor, out: tl.tensor) -> tl.tensor:
    """Returns grad_out · out for each query, the term that the softmax's gradient subtracts."""
    return tl.sum(grad_out.to(tl.float32) * out.to(tl.float32), axis=1)


@triton.jit
def attention_fwd(
    out: tl.tuple, lse: tl.tensor, inputs: tl.tuple, scale: float, sizes: tl.tuple, T: Tiling
) -> None:
    q, k, v, key_lengths = inputs
    sequence, start = locate_program(sizes[1], sizes, T)
    outer = token_rows(sequence, start, T.BLOCK_M, sizes[1], sizes, T)
    keys = key_count(key_lengths, sequence, sizes)
    queries = load(q, sequence, outer, T)
    factor = scale * LOG2_E
    row_max = tl.full((T.BLOCK_M,), float("-inf"), tl.float32)
    row_sum = tl.zeros((T.BLOCK_M,), tl.float32)
    acc = tl.zeros((T.BLOCK_M, T.BLOCK_D), tl.float32)
    for first in range(0, keys, T.BLOCK_N):
        inner = token_rows(sequence, first, T.BLOCK_N, keys, sizes, T)
        scores = _scores(queries, load(k, sequence, inner, T), inner[1], keys - first, T)
        new_max = tl.maximum(row_max, tl.max(scores, axis=1) * factor)
        p = tl.exp2(scores * factor - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(p, axis=1)
        acc = _dot(T, p, load(v, sequence, inner, T), acc * rescale[:, None])
        row_max = new_max
    empty = row_sum == 0
    row_sum = tl.where(empty, 1.0, row_sum)
    store(acc * (1 / row_sum)[:, None], out, sequence, outer, T)
    row_lse = tl.where(empty, 0.0, row_max + tl.log2(row_sum))
    tl.store(row_pointers(lse, sequence, outer, sizes), row_lse, outer[1])


@triton.jit
def attention_bwd_q(
    grad_q: tl.tuple,
    delta: tl.tensor,
    saved: tl.tuple,
    inputs: tl.tuple,
    scale: float,
    sizes: tl.tuple,
    T: Tiling,
) -> None:
    """Computes the gradient of the queries, and stores `delta` for `attention_bwd_kv`."""
    grad, out, lse = saved
    q, k, v, key_lengths = inputs
    sequence, start = locate_program(sizes[1], sizes, T)
    outer = token_rows(sequence, start, T.BLOCK_M, sizes[1], sizes, T)
    keys = key_count(key_lengths, sequence, sizes)
    queries = load(q, sequence, outer, T)
    grad_out = load(grad, sequence, outer, T)
    row_delta = _delta(grad_out, load(out, sequence, outer, T))
    tl.store(row_pointers(delta, sequence, outer, sizes), row_delta, outer[1])
    row_lse = tl.load(row_pointers(lse, sequence, outer, sizes), outer[1], 0.0)
    acc = tl.zeros((T.BLOCK_M, T.BLOCK_D), tl.float32)
    for first in range(0, keys, T.BLOCK_N):
        inner = token_rows(sequence, first, T.BLOCK_N, keys, sizes, T)
        key = load(k, sequence, inner, T)
        value = load(v, sequence, inner, T)
        p = tl.exp2(
            _scores(queries, key, inner[1], keys - first, T) * (scale * LOG2_E) - row_lse[:, None]
        )
        acc = _dot(T, p * (_dot(T, grad_out, tl.trans(value)) - row_delta[:, None]), key, acc)
    store(acc * scale, grad_q, sequence, outer, T)


@triton.jit
def attention_bwd_kv(
    grads: tl.tuple,
    delta: tl.tensor,
    saved: tl.tuple,
    inputs: tl.tuple,
    scale: float,
    sizes: tl.tuple,
    T: Tiling,
) -> None:
    """Computes the gradients of the keys and the values.

    If `delta` is None, one program must hold all keys of a sequence, and it also computes the
    gradient of the queries. That takes five matrix products and one exponential for each score,
    where two kernels take seven and two.
    """
    grad, out, lse = saved
    q, k, v, key_lengths = inputs
    sequence, start = locate_program(sizes[2], sizes, T)
    keys = key_count(key_lengths, sequence, sizes)
    outer = token_rows(sequence, start, T.BLOCK_M, keys, sizes, T)
    key = load(k, sequence, outer, T)
    value = load(v, sequence, outer, T)
    grad_k = tl.zeros((T.BLOCK_M, T.BLOCK_D), tl.float32)
    grad_v = tl.zeros((T.BLOCK_M, T.BLOCK_D), tl.float32)
    for first in range(0, tl.where((start < keys) | (start == 0), sizes[1], 0), T.BLOCK_N):
        # A padded query has an output gradient of zero, so it needs no mask.
        inner = token_rows(sequence, first, T.BLOCK_N, sizes[1], sizes, T)
        queries = load(q, sequence, inner, T)
        grad_out = load(grad, sequence, inner, T)
        row_lse = tl.load(row_pointers(lse, sequence, inner, sizes), inner[1], 0.0)
        p = tl.exp2(_dot(T, key, tl.trans(queries)) * (scale * LOG2_E) - row_lse[None, :])
        if delta is None:
            p = tl.where(outer[1][:, None], p, 0.0)
            row_delta = _delta(grad_out, load(out, sequence, inner, T))
        else:
            row_delta = tl.load(row_pointers(delta, sequence, inner, sizes), inner[1], 0.0)
        grad_v = _dot(T, p, grad_out, grad_v)
        grad_scores = (p * (_dot(T, value, tl.trans(grad_out)) - row_delta[None, :])).to(key.dtype)
        grad_k = _dot(T, grad_scores, queries, grad_k)
        if delta is None:
            store(_dot(T, tl.trans(grad_scores), key) * scale, grads[0], sequence, inner, T)
    stored = token_rows(sequence, start, T.BLOCK_M, sizes[2], sizes, T)
    store(tl.where(outer[1][:, None], grad_k * scale, 0.0), grads[1], sequence, stored, T)
    store(tl.where(outer[1][:, None], grad_v, 0.0), grads[2], sequence, stored, T)

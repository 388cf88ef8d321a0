"""Triton kernels for attention with an online softmax, following FlashAttention-2.

`attention_indexing.py` and `attention_masks.py` describe the arguments. `mask` and `dropout` may be
None. Softmax statistics are float32 and in base 2, so that a score costs one multiply-add and one
`exp2`. The scale must be positive. No kernel uses atomic additions, so the gradients are
deterministic.

With an additive mask, the scores and their maximum are in base e, since the lowest float would
overflow in base 2. `lse` then holds that maximum, and the base-2 logarithm of the weights' sum.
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
from dp_kernels.triton.attention_masks import (
    BITS,
    KEY_TERMS,
    NO_MASK,
    TERMS,
    kept,
    load_terms,
    term_pointers,
    token_numbers,
    visible,
)

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-3.4028234663852886e38)  # of float32


@triton.jit
def _dot(T: Tiling, a: tl.tensor, b: tl.tensor, acc: tl.tensor = None) -> tl.tensor:
    return tl.dot(a.to(b.dtype), b, acc, input_precision="tf32x3" if T.THREE_TF32 else "ieee")


@triton.jit
def _masked(
    scores: tl.tensor,
    mask: tl.tuple,
    place: tl.tuple,
    scale: float,
    sizes: tl.tuple,
    T: Tiling,
    KEYS_ARE_OUTER: tl.constexpr,
) -> tl.tensor:
    """Applies the mask. An additive one also scales the scores.

    `place` is the sequence, the blocks of outer and of inner tokens, and the first inner token.
    """
    sequence, outer, inner, first = place
    if T.MASK == BITS:
        scores = tl.where(visible(mask, sequence, outer, first, T), scores, float("-inf"))
    elif T.MASK >= TERMS:
        if KEYS_ARE_OUTER:
            terms = load_terms(mask, sequence, inner, outer, sizes, T, True)
        else:
            terms = load_terms(mask, sequence, outer, inner, sizes, T, False)
        scores = scores * scale + terms
    return scores


@triton.jit
def _scores(
    queries: tl.tensor,
    key: tl.tensor,
    keys: tl.tensor,
    mask: tl.tuple,
    place: tl.tuple,
    scale: float,
    sizes: tl.tuple,
    T: Tiling,
) -> tl.tensor:
    """Returns the scores as `_masked` leaves them, and -inf beyond the sequence's `keys` keys."""
    scores = _masked(_dot(T, queries, tl.trans(key)), mask, place, scale, sizes, T, False)
    # The first condition is known at compile time, and the second only at run time.
    if not T.EVEN:  # noqa: SIM102
        if T.WINDOW > 0 or keys - place[3] < T.BLOCK_N:
            scores = tl.where(place[2][1][None, :], scores, float("-inf"))
    return scores


@triton.jit
def _statistics(
    lse: tl.tensor, sequence: tl.tuple, queries: tl.tuple, sizes: tl.tuple, T: Tiling
) -> tl.tuple:
    """Returns the queries' two numbers in `lse`, or twice their one."""
    if T.MASK >= TERMS:
        pointers = lse + 2 * row_pointers(0, sequence, queries, sizes)
        row_max = tl.load(pointers, queries[1], 0.0)
        log_sum = tl.load(pointers + 1, queries[1], 0.0)
    else:
        log_sum = tl.load(row_pointers(lse, sequence, queries, sizes), queries[1], 0.0)
        row_max = log_sum
    return row_max, log_sum


@triton.jit
def _weights(
    scores: tl.tensor, statistics: tl.tuple, scale: float, T: Tiling, KEY_AXIS: tl.constexpr
) -> tl.tensor:
    """Recomputes the softmax's weights."""
    log_sum = tl.expand_dims(statistics[1], KEY_AXIS)
    if T.MASK >= TERMS:
        # Beside a huge term, a score that rounds otherwise than in the forward is far too large.
        below_max = tl.minimum(scores - tl.expand_dims(statistics[0], KEY_AXIS), 0.0)
        exponent = below_max * LOG2_E - log_sum
    else:
        exponent = scores * (scale * LOG2_E) - log_sum
    return tl.exp2(exponent)


@triton.jit
def _delta(grad_out: tl.tensor, out: tl.tensor) -> tl.tensor:
    """Returns grad_out · out for each query, the term that the softmax's gradient subtracts."""
    return tl.sum(grad_out.to(tl.float32) * out.to(tl.float32), axis=1)


@triton.jit
def attention_fwd(
    out: tl.tuple,
    lse: tl.tensor,
    inputs: tl.tuple,
    scale: float,
    mask: tl.tuple,
    dropout: tl.tuple,
    sizes: tl.tuple,
    T: Tiling,
) -> None:
    q, k, v, key_lengths = inputs
    sequence, start = locate_program(sizes[1], sizes, T)
    outer = token_rows(sequence, start, T.BLOCK_M, sizes[1], sizes, T)
    keys = key_count(key_lengths, sequence, sizes)
    queries = load(q, sequence, outer, T)
    if dropout is not None:
        numbers = token_numbers(dropout, sequence, outer, sizes, False)
    factor = scale * LOG2_E
    # A mask may hide a whole block, whose maximum must not be subtracted as -inf.
    row_max = tl.full((T.BLOCK_M,), float("-inf") if T.MASK == NO_MASK else LOWEST, tl.float32)
    row_sum = tl.zeros((T.BLOCK_M,), tl.float32)
    acc = tl.zeros((T.BLOCK_M, T.BLOCK_D), tl.float32)
    for first in range(0, keys, T.BLOCK_N):
        inner = token_rows(sequence, first, T.BLOCK_N, keys, sizes, T)
        place = sequence, outer, inner, first
        scores = _scores(queries, load(k, sequence, inner, T), keys, mask, place, scale, sizes, T)
        if T.MASK >= TERMS:
            new_max = tl.maximum(row_max, tl.max(scores, axis=1))
            p = tl.exp2((scores - new_max[:, None]) * LOG2_E)
            rescale = tl.exp2((row_max - new_max) * LOG2_E)
        else:
            new_max = tl.maximum(row_max, tl.max(scores, axis=1) * factor)
            p = tl.exp2(scores * factor - new_max[:, None])
            rescale = tl.exp2(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(p, axis=1)
        if dropout is not None:
            key_numbers = token_numbers(dropout, sequence, inner, sizes, True)
            p = tl.where(kept(dropout, numbers, key_numbers), p, 0.0)
        acc = _dot(T, p, load(v, sequence, inner, T), acc * rescale[:, None])
        row_max = new_max
    empty = row_sum == 0
    row_sum = tl.where(empty, 1.0, row_sum)
    share = 1 / row_sum
    if dropout is not None:
        share *= dropout[2]
    store(acc * share[:, None], out, sequence, outer, T)
    if T.MASK >= TERMS:
        pointers = lse + 2 * row_pointers(0, sequence, outer, sizes)
        tl.store(pointers, row_max, outer[1])
        tl.store(pointers + 1, tl.log2(row_sum), outer[1])
    else:
        row_lse = tl.where(empty, 0.0, row_max + tl.log2(row_sum))
        tl.store(row_pointers(lse, sequence, outer, sizes), row_lse, outer[1])


@triton.jit
def _score_gradients(
    of_queries: tl.tuple,
    of_keys: tl.tuple,
    mask: tl.tuple,
    dropout: tl.tuple,
    place: tl.tuple,
    scale: float,
    sizes: tl.tuple,
    T: Tiling,
) -> tl.tensor:
    """Returns the gradient of a block of scaled scores, with a row for each query."""
    queries, grad_out, statistics, row_delta = of_queries
    key, value, keys = of_keys
    p = _weights(_scores(queries, key, keys, mask, place, scale, sizes, T), statistics, scale, T, 1)
    grad_p = _dot(T, grad_out, tl.trans(value))
    if dropout is not None:
        numbers = token_numbers(dropout, place[0], place[1], sizes, False)
        key_numbers = token_numbers(dropout, place[0], place[2], sizes, True)
        grad_p = tl.where(kept(dropout, numbers, key_numbers), grad_p, 0.0) * dropout[2]
    return p * (grad_p - row_delta[:, None])


@triton.jit
def attention_bwd_q(
    grad_q: tl.tuple,
    grad_mask: tl.tuple,
    delta: tl.tensor,
    saved: tl.tuple,
    inputs: tl.tuple,
    scale: float,
    mask: tl.tuple,
    dropout: tl.tuple,
    sizes: tl.tuple,
    T: Tiling,
) -> None:
    """Computes the gradient of the queries, and stores `delta` for the other two kernels.

    `grad_mask` is None, or else the gradient of a mask that has a term for every score.
    """
    grad, out, lse = saved
    q, k, v, key_lengths = inputs
    sequence, start = locate_program(sizes[1], sizes, T)
    outer = token_rows(sequence, start, T.BLOCK_M, sizes[1], sizes, T)
    keys = key_count(key_lengths, sequence, sizes)
    queries = load(q, sequence, outer, T)
    grad_out = load(grad, sequence, outer, T)
    row_delta = _delta(grad_out, load(out, sequence, outer, T))
    tl.store(row_pointers(delta, sequence, outer, sizes), row_delta, outer[1])
    of_queries = queries, grad_out, _statistics(lse, sequence, outer, sizes, T), row_delta
    acc = tl.zeros((T.BLOCK_M, T.BLOCK_D), tl.float32)
    for first in range(0, keys, T.BLOCK_N):
        inner = token_rows(sequence, first, T.BLOCK_N, keys, sizes, T)
        key = load(k, sequence, inner, T)
        of_keys = key, load(v, sequence, inner, T), keys
        place = sequence, outer, inner, first
        grad_scores = _score_gradients(of_queries, of_keys, mask, dropout, place, scale, sizes, T)
        if grad_mask is not None:
            pointers, exists = term_pointers(grad_mask, sequence, outer, inner, sizes, T)
            tl.store(pointers, grad_scores.to(pointers.dtype.element_ty), exists)
        acc = _dot(T, grad_scores, key, acc)
    store(acc * scale, grad_q, sequence, outer, T)


@triton.jit
def attention_bwd_mask(
    sums: tl.tuple,
    sharing: tl.tuple,
    delta: tl.tensor,
    saved: tl.tuple,
    inputs: tl.tuple,
    scale: float,
    mask: tl.tuple,
    dropout: tl.tuple,
    sizes: tl.tuple,
    T: Tiling,
) -> None:
    """Computes the gradient of a mask that is broadcast, with a program for each block of it.

    The mask has `planes` matrices, which are `mask_heads` for each of its samples. Each of them
    serves `sharers` sequences, and those are divided into `parts`. `sums` is laid out as a mask of
    ``[parts · planes, 1, rows, M]``. If the queries share the mask, it has a row for each block.
    """
    grad, _, lse = saved
    q, k, v, key_lengths = inputs
    planes, mask_heads, sharers, parts = sharing
    key_tiles = (sizes[2] + T.BLOCK_N - 1) // T.BLOCK_N
    query_tiles = (sizes[1] + T.BLOCK_M - 1) // T.BLOCK_M
    first = tl.program_id(0) % key_tiles * T.BLOCK_N
    query_tile = tl.program_id(0) // key_tiles % query_tiles
    result = tl.program_id(0) // key_tiles // query_tiles
    plane = result % planes
    target = result.to(tl.int64), 0, 0, 0
    outer = token_rows(target, query_tile * T.BLOCK_M, T.BLOCK_M, sizes[1], sizes, T)
    sharing_heads = sizes[0] // mask_heads
    acc = tl.zeros((T.BLOCK_M, T.BLOCK_N), tl.float32)
    for i in range(result // planes, sharers, parts):
        sample = plane // mask_heads + i // sharing_heads
        head = plane % mask_heads + i % sharing_heads
        sequence = sample.to(tl.int64), head.to(tl.int64), 0, 0
        keys = key_count(key_lengths, sequence, sizes)
        inner = token_rows(sequence, first, T.BLOCK_N, keys, sizes, T)
        of_queries = (
            load(q, sequence, outer, T),
            load(grad, sequence, outer, T),
            _statistics(lse, sequence, outer, sizes, T),
            tl.load(row_pointers(delta, sequence, outer, sizes), outer[1], 0.0),
        )
        of_keys = load(k, sequence, inner, T), load(v, sequence, inner, T), keys
        place = sequence, outer, inner, first
        acc += _score_gradients(of_queries, of_keys, mask, dropout, place, scale, sizes, T)
    columns = token_rows(target, first, T.BLOCK_N, sizes[2], sizes, T)
    if T.MASK == KEY_TERMS:
        row = target[0] * query_tiles + query_tile
        tl.store(sums[0] + row * sizes[2] + columns[0], tl.sum(acc, axis=0), columns[1])
    else:
        pointers, exists = term_pointers(sums, target, outer, columns, sizes, T)
        tl.store(pointers, acc, exists)


@triton.jit
def attention_bwd_kv(
    grads: tl.tuple,
    delta: tl.tensor,
    saved: tl.tuple,
    inputs: tl.tuple,
    scale: float,
    mask: tl.tuple,
    dropout: tl.tuple,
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
    if dropout is not None:
        numbers = token_numbers(dropout, sequence, outer, sizes, True)
    grad_k = tl.zeros((T.BLOCK_M, T.BLOCK_D), tl.float32)
    grad_v = tl.zeros((T.BLOCK_M, T.BLOCK_D), tl.float32)
    for first in range(0, tl.where((start < keys) | (start == 0), sizes[1], 0), T.BLOCK_N):
        # A padded query has an output gradient of zero, so it needs no mask.
        inner = token_rows(sequence, first, T.BLOCK_N, sizes[1], sizes, T)
        queries = load(q, sequence, inner, T)
        grad_out = load(grad, sequence, inner, T)
        statistics = _statistics(lse, sequence, inner, sizes, T)
        place = sequence, outer, inner, first
        scores = _masked(_dot(T, key, tl.trans(queries)), mask, place, scale, sizes, T, True)
        p = _weights(scores, statistics, scale, T, 0)
        if delta is None:
            p = tl.where(outer[1][:, None], p, 0.0)
            row_delta = _delta(grad_out, load(out, sequence, inner, T))
        else:
            row_delta = tl.load(row_pointers(delta, sequence, inner, sizes), inner[1], 0.0)
        if dropout is None:
            grad_v = _dot(T, p, grad_out, grad_v)
            grad_scores = p * (_dot(T, value, tl.trans(grad_out)) - row_delta[None, :])
        else:
            query_numbers = token_numbers(dropout, sequence, inner, sizes, False)
            kept_p = tl.where(kept(dropout, numbers, query_numbers), p, 0.0)
            grad_v = _dot(T, kept_p, grad_out, grad_v)
            grad_p = _dot(T, value, tl.trans(grad_out)) * dropout[2]
            grad_scores = kept_p * grad_p - p * row_delta[None, :]
        grad_scores = grad_scores.to(key.dtype)
        grad_k = _dot(T, grad_scores, queries, grad_k)
        if delta is None:
            store(_dot(T, tl.trans(grad_scores), key) * scale, grads[0], sequence, inner, T)
    if dropout is not None:
        grad_v *= dropout[2]
    stored = token_rows(sequence, start, T.BLOCK_M, sizes[2], sizes, T)
    store(tl.where(outer[1][:, None], grad_k * scale, 0.0), grads[1], sequence, stored, T)
    store(tl.where(outer[1][:, None], grad_v, 0.0), grads[2], sequence, stored, T)

"""Streaming-softmax attention, after FlashAttention-2, over the sequences of `sequences.py`.

Statistics are float32 and in base 2, so that a score costs one multiply-add and one `exp2`. The
scale must be positive. No kernel adds atomically, so gradients repeat exactly.
"""

import triton
import triton.language as tl

from dp_kernels.triton.sequences import Tiling, key_count, load, own_tile, per_query, store, tokens

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")


@triton.jit
def _scores(
    queries: tl.tensor, key: tl.tensor, exists: tl.tensor, left: tl.tensor, T: Tiling
) -> tl.tensor:
    """Unscaled, and -inf for keys that do not exist. `left` counts the keys from this step on."""
    scores = _dot(queries, tl.trans(key))
    if not T.WHOLE:  # noqa: SIM102, the second test is made as the kernel runs
        if T.WINDOW > 0 or left < T.STEP:
            scores = tl.where(exists[None, :], scores, float("-inf"))
    return scores


@triton.jit
def _delta(upstream: tl.tensor, out: tl.tensor) -> tl.tensor:
    """Each query's grad · out, which the softmax's gradient subtracts."""
    return tl.sum(upstream.to(tl.float32) * out.to(tl.float32), axis=1)


@triton.jit
def attention_fwd(
    out: tl.tuple, log_sum: tl.tensor, inputs: tl.tuple, scale: float, sizes: tl.tuple, T: Tiling
) -> None:
    q, k, v, key_lengths = inputs
    sequence, start = own_tile(sizes[1], sizes, T)
    own, keys = (
        tokens(sequence, start, T.ROWS, sizes[1], sizes, T),
        key_count(key_lengths, sequence, sizes),
    )
    queries, factor = load(q, sequence, own, T), scale * LOG2_E
    peak = tl.full((T.ROWS,), float("-inf"), tl.float32)
    total, weighted = tl.zeros((T.ROWS,), tl.float32), tl.zeros((T.ROWS, T.D), tl.float32)
    for first in range(0, keys, T.STEP):
        some = tokens(sequence, first, T.STEP, keys, sizes, T)
        scores = _scores(queries, load(k, sequence, some, T), some[1], keys - first, T)
        new_peak = tl.maximum(peak, tl.max(scores, axis=1) * factor)
        p, fade = tl.exp2(scores * factor - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * fade + tl.sum(p, axis=1)
        weighted = _dot(p, load(v, sequence, some, T), weighted * fade[:, None])
        peak = new_peak
    empty = total == 0
    total = tl.where(empty, 1.0, total)
    store(weighted * (1 / total)[:, None], out, sequence, own, T)
    logs = tl.where(empty, 0.0, peak + tl.log2(total))
    tl.store(per_query(log_sum, sequence, own, sizes), logs, own[1])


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
    """Also stores `delta` for `attention_bwd_kv`."""
    grad, out, log_sum = saved
    q, k, v, key_lengths = inputs
    sequence, start = own_tile(sizes[1], sizes, T)
    own, keys = (
        tokens(sequence, start, T.ROWS, sizes[1], sizes, T),
        key_count(key_lengths, sequence, sizes),
    )
    queries, upstream = load(q, sequence, own, T), load(grad, sequence, own, T)
    mean = _delta(upstream, load(out, sequence, own, T))
    tl.store(per_query(delta, sequence, own, sizes), mean, own[1])
    logs = tl.load(per_query(log_sum, sequence, own, sizes), own[1], 0.0)
    total = tl.zeros((T.ROWS, T.D), tl.float32)
    for first in range(0, keys, T.STEP):
        some = tokens(sequence, first, T.STEP, keys, sizes, T)
        key, value = load(k, sequence, some, T), load(v, sequence, some, T)
        p = tl.exp2(
            _scores(queries, key, some[1], keys - first, T) * (scale * LOG2_E) - logs[:, None]
        )
        total = _dot(p * (_dot(upstream, tl.trans(value)) - mean[:, None]), key, total)
    store(total * scale, grad_q, sequence, own, T)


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
    """Without `delta`, a program has all of a sequence's keys, and gives the queries' gradient too.

    That takes five products and one exponential a score, where two kernels take seven and two.
    """
    grad, out, log_sum = saved
    q, k, v, key_lengths = inputs
    sequence, start = own_tile(sizes[2], sizes, T)
    keys = key_count(key_lengths, sequence, sizes)
    own = tokens(sequence, start, T.ROWS, keys, sizes, T)
    key, value = load(k, sequence, own, T), load(v, sequence, own, T)
    for_k, for_v = tl.zeros((T.ROWS, T.D), tl.float32), tl.zeros((T.ROWS, T.D), tl.float32)
    for first in range(0, tl.where((start < keys) | (start == 0), sizes[1], 0), T.STEP):
        # A query that does not exist has no upstream gradient, so it needs no mask.
        some = tokens(sequence, first, T.STEP, sizes[1], sizes, T)
        queries, upstream = load(q, sequence, some, T), load(grad, sequence, some, T)
        logs = tl.load(per_query(log_sum, sequence, some, sizes), some[1], 0.0)
        p = tl.exp2(_dot(key, tl.trans(queries)) * (scale * LOG2_E) - logs[None, :])
        if delta is None:
            p, mean = (
                tl.where(own[1][:, None], p, 0.0),
                _delta(upstream, load(out, sequence, some, T)),
            )
        else:
            mean = tl.load(per_query(delta, sequence, some, sizes), some[1], 0.0)
        for_v = _dot(p, upstream, for_v)
        grad_scores = (p * (_dot(value, tl.trans(upstream)) - mean[None, :])).to(key.dtype)
        for_k = _dot(grad_scores, queries, for_k)
        if delta is None:
            store(_dot(tl.trans(grad_scores), key) * scale, grads[0], sequence, some, T)
    stored = tokens(sequence, start, T.ROWS, sizes[2], sizes, T)
    store(tl.where(own[1][:, None], for_k * scale, 0.0), grads[1], sequence, stored, T)
    store(tl.where(own[1][:, None], for_v, 0.0), grads[2], sequence, stored, T)

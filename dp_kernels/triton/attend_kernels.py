"""Streaming-softmax attention, after FlashAttention-2. Statistics are float32.

An operand is a tuple of a [B, rows, heads, d] tensor and its four strides. `sizes` is
(heads, N, M, d). A program owns a tile of rows of one head. The backward has one kernel for the
queries and one for the keys and values, so it needs no atomics and is deterministic.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _place(row_count: int, heads: int, ROWS: tl.constexpr) -> tl.tuple:
    """This program's sample, head and rows."""
    tiles = (row_count + ROWS - 1) // ROWS
    pair = (tl.program_id(0) // tiles).to(tl.int64)
    return pair // heads, pair % heads, tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)


@triton.jit
def _tile(
    operand: tl.tuple,
    b: tl.tensor,
    h: tl.tensor,
    rows: tl.tensor,
    count: int,
    d: int,
    D: tl.constexpr,
) -> tl.tuple:
    base, per_sample, per_row, per_head, per_channel = operand
    channels = tl.arange(0, D)
    offsets = rows.to(tl.int64)[:, None] * per_row + channels.to(tl.int64)[None, :] * per_channel
    mask = (rows < count)[:, None] & (channels < d)[None, :]
    return base + b * per_sample + h * per_head + offsets, mask


@triton.jit
def _load(
    operand: tl.tuple,
    b: tl.tensor,
    h: tl.tensor,
    rows: tl.tensor,
    count: int,
    d: int,
    D: tl.constexpr,
) -> tl.tensor:
    pointers, mask = _tile(operand, b, h, rows, count, d, D)
    return tl.load(pointers, mask, 0.0)


@triton.jit
def _store(
    value: tl.tensor,
    operand: tl.tuple,
    b: tl.tensor,
    h: tl.tensor,
    rows: tl.tensor,
    count: int,
    d: int,
) -> None:
    pointers, mask = _tile(operand, b, h, rows, count, d, value.shape[1])
    tl.store(pointers, value.to(operand[0].dtype.element_ty), mask)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.dot(a.to(b.dtype), b, input_precision="ieee")


@triton.jit
def _key_count(key_lengths: tl.tensor, b: tl.tensor, M: int) -> tl.tensor:
    count = M
    if key_lengths is not None:
        count = tl.load(key_lengths + b).to(tl.int32)
    return count


@triton.jit
def attention_fwd(
    out: tl.tuple,
    log_sum: tl.tensor,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    key_lengths: tl.tensor,
    sizes: tl.tuple,
    scale: float,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    D: tl.constexpr,
) -> None:
    heads, N, M, d = sizes
    b, h, rows = _place(N, heads, ROWS)
    keys, queries = _key_count(key_lengths, b, M), _load(q, b, h, rows, N, d, D)
    peak = tl.full((ROWS,), float("-inf"), tl.float32)
    total, weighted = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, D), tl.float32)
    for first in range(0, keys, STEP):
        columns = first + tl.arange(0, STEP)
        scores = _dot(queries, tl.trans(_load(k, b, h, columns, keys, d, D))) * (scale * LOG2_E)
        scores = tl.where((columns < keys)[None, :], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        p, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * fade + tl.sum(p, axis=1)
        weighted = weighted * fade[:, None] + _dot(p, _load(v, b, h, columns, keys, d, D))
        peak = new_peak
    empty = total == 0
    total = tl.where(empty, 1.0, total)
    _store(weighted / total[:, None], out, b, h, rows, N, d)
    logs = tl.where(empty, 0.0, (peak + tl.log2(total)) / LOG2_E)
    tl.store(log_sum + (b * N + rows) * heads + h, logs, rows < N)


@triton.jit
def attention_bwd_q(
    grad_q: tl.tuple,
    delta: tl.tensor,
    grad: tl.tuple,
    out: tl.tuple,
    log_sum: tl.tensor,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    key_lengths: tl.tensor,
    sizes: tl.tuple,
    scale: float,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    D: tl.constexpr,
) -> None:
    """Also stores `delta`, each query's grad · out, for `attention_bwd_kv`."""
    heads, N, M, d = sizes
    b, h, rows = _place(N, heads, ROWS)
    keys, queries = _key_count(key_lengths, b, M), _load(q, b, h, rows, N, d, D)
    upstream, at = _load(grad, b, h, rows, N, d, D), (b * N + rows) * heads + h
    mean = tl.sum(upstream.to(tl.float32) * _load(out, b, h, rows, N, d, D).to(tl.float32), axis=1)
    tl.store(delta + at, mean, rows < N)
    logs, total = tl.load(log_sum + at, rows < N, 0.0), tl.zeros((ROWS, D), tl.float32)
    for first in range(0, keys, STEP):
        columns = first + tl.arange(0, STEP)
        key, value = _load(k, b, h, columns, keys, d, D), _load(v, b, h, columns, keys, d, D)
        scores = _dot(queries, tl.trans(key)) * scale - logs[:, None]
        p = tl.exp(tl.where((columns < keys)[None, :], scores, float("-inf")))
        total += _dot(p * (_dot(upstream, tl.trans(value)) - mean[:, None]), key)
    _store(total * scale, grad_q, b, h, rows, N, d)


@triton.jit
def attention_bwd_kv(
    grad_k: tl.tuple,
    grad_v: tl.tuple,
    delta: tl.tensor,
    grad: tl.tuple,
    log_sum: tl.tensor,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    key_lengths: tl.tensor,
    sizes: tl.tuple,
    scale: float,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    D: tl.constexpr,
) -> None:
    heads, N, M, d = sizes
    b, h, rows = _place(M, heads, ROWS)
    keys = _key_count(key_lengths, b, M)
    key, value = _load(k, b, h, rows, keys, d, D), _load(v, b, h, rows, keys, d, D)
    for_k, for_v = tl.zeros((ROWS, D), tl.float32), tl.zeros((ROWS, D), tl.float32)
    for first in range(0, N, STEP):
        columns = first + tl.arange(0, STEP)
        queries, upstream = _load(q, b, h, columns, N, d, D), _load(grad, b, h, columns, N, d, D)
        at, present = (b * N + columns) * heads + h, columns < N
        scores = _dot(key, tl.trans(queries)) * scale - tl.load(log_sum + at, present, 0.0)[None, :]
        p = tl.exp(tl.where((rows < keys)[:, None] & present[None, :], scores, float("-inf")))
        for_v += _dot(p, upstream)
        grad_p = _dot(value, tl.trans(upstream)) - tl.load(delta + at, present, 0.0)[None, :]
        for_k += _dot(p * grad_p, queries)
    _store(for_k * scale, grad_k, b, h, rows, M, d)
    _store(for_v, grad_v, b, h, rows, M, d)

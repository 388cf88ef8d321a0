"""Attention through torch's fused CPU kernel. Signatures are in `dp_kernels.attend`."""

from collections.abc import Iterator
from itertools import groupby, product

import torch
from torch import Tensor

from dp_kernels.checks import widened

_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward

WINDOW_VALUES = 1 << 21  # windows are gathered about this many values at a time, in the cache


def _forward(*qkv: Tensor, scale: float | None = None) -> tuple[Tensor, Tensor]:
    q, k, v = _heads_first(*qkv)
    out, log_sum = _flash(q, k, v, scale=scale)
    if k.shape[2] < 16:  # with less than a vector of keys, torch takes a NaN row for a masked one
        out += (0 * q).sum(3, keepdim=True) + (0 * k).sum((2, 3), keepdim=True)
    return out, log_sum


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [(t if t.stride(3) == 1 else t.contiguous()).transpose(1, 2) for t in tensors]


def _runs(q: Tensor, k: Tensor, key_lengths: Tensor) -> Iterator[tuple[slice, int]]:
    """Runs of samples with one number of keys, and that number. Those with none are left out."""
    first = 0
    for count, run in groupby(key_lengths.long().clamp(0, k.shape[1]).tolist()):
        samples = slice(first, first := first + len(list(run)))
        if count and q.numel():
            yield samples, count


def attention(
    q: Tensor, k: Tensor, v: Tensor, key_lengths: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    if key_lengths is None and q.numel() and k.numel():
        out, log_sum = _forward(q, k, v, scale=scale)
        return out.transpose(1, 2).contiguous(), log_sum.contiguous()
    out = q.new_zeros(q.shape)
    log_sum = q.new_zeros(len(q), q.shape[2], q.shape[1], dtype=widened(q.dtype))
    for some, count in () if key_lengths is None else _runs(q, k, key_lengths):
        out[some], log_sum[some] = attention(q[some], k[some, :count], v[some, :count], None, scale)
    return out, log_sum


def attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_lengths: Tensor | None,
    out: Tensor,
    log_sum: Tensor,
    scale: float,
) -> tuple[Tensor, ...]:
    if key_lengths is None and q.numel() and k.numel():
        grads = _backward(*_heads_first(grad, q, k, v, out), log_sum, 0.0, False, scale=scale)
        return tuple(t.transpose(1, 2).contiguous() for t in grads)
    grad_q, grad_k, grad_v = (t.new_zeros(t.shape) for t in (q, k, v))
    for some, count in () if key_lengths is None else _runs(q, k, key_lengths):
        keys = some, slice(count)
        grad_q[some], grad_k[keys], grad_v[keys] = attention_backward(
            grad[some], q[some], k[keys], v[keys], None, out[some], log_sum[some], scale
        )
    return grad_q, grad_k, grad_v


def _window_views(window: int, *images: Tensor) -> Iterator[list[Tensor]]:
    """Cuts ``[B, H, W, ...]`` tensors alike into views ``[b, y, x, h, w, ...]`` of windows."""
    batch, height, width = images[0].shape[:3]
    if not images[0].numel():
        return
    rows = max(WINDOW_VALUES // (images[0][0, 0].numel() * window), 1) * window
    samples = max(rows // height, 1)

    def spans(size: int, step: int) -> list[tuple[slice, int]]:
        whole = size - size % window
        parts = [(slice(i, min(i + step, whole)), window) for i in range(0, whole, step)]
        return parts + [(slice(whole, size), size - whole)] * (whole < size)

    for b, (ys, h), (xs, w) in product(
        range(0, batch, samples), spans(height, rows), spans(width, width)
    ):
        parts = (t[b : b + samples, ys, xs] for t in images)
        yield [t.unflatten(2, (-1, w)).unflatten(1, (-1, h)).transpose(2, 3) for t in parts]


def _sequences(windows: Tensor) -> Tensor:
    return windows.reshape(-1, windows.shape[3] * windows.shape[4], *windows.shape[5:])


def _by_pixel(log_sum: Tensor, qkv: Tensor) -> Tensor:
    return log_sum.mT.unflatten(1, qkv.shape[1:3])


def window_attention(qkv: Tensor, window: int) -> tuple[Tensor, Tensor]:
    batch, height, width, _, heads, d = qkv.shape
    if window >= max(height, width):
        q, k, v = qkv.flatten(1, 2).unbind(2)
        out, log_sum = attention(q, k, v, None, d**-0.5)
        return out.view(batch, height, width, heads, d), log_sum
    out = qkv.new_empty(batch, height, width, heads, d)
    log_sum = qkv.new_empty(batch, heads, height * width, dtype=widened(qkv.dtype))
    for inputs, *targets in _window_views(window, qkv, out, _by_pixel(log_sum, qkv)):
        results = _forward(*_sequences(inputs).unbind(2))
        for target, result in zip(targets, results, strict=True):
            target.copy_(result.transpose(1, 2).view(target.shape))
    return out, log_sum


def window_attention_backward(
    grad: Tensor, qkv: Tensor, out: Tensor, log_sum: Tensor, window: int
) -> Tensor:
    grad_qkv = qkv.new_empty(qkv.shape)
    for target, *views in _window_views(window, grad_qkv, grad, qkv, out, _by_pixel(log_sum, qkv)):
        upstream, inputs, result, logs = map(_sequences, views)
        grads = _backward(*_heads_first(upstream, *inputs.unbind(2), result), logs.mT, 0.0, False)
        for part, gradient in zip(target.unbind(5), grads, strict=True):
            part.copy_(gradient.transpose(1, 2).view(part.shape))
    return grad_qkv

"""Attention through torch's fused CPU kernel. Signatures are in `dp_kernels.attention`."""

import math
from collections.abc import Iterator
from itertools import groupby, product

import torch
from torch import Tensor

from dp_kernels.checks import widened
from dp_kernels.layouts import TOKENS_FIRST, empty_channels_last, empty_in_order

_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward

WINDOW_VALUES = 1 << 21  # windows are gathered about this many values at a time, in the cache


def _forward(*qkv: Tensor, scale: float | None = None) -> tuple[Tensor, Tensor]:
    q, k, v = _with_dense_rows(*qkv)
    out, lse = _flash(q, k, v, scale=scale)
    if k.shape[2] < 16:  # with less than a vector of keys, torch takes a NaN row for a masked one
        out += (0 * q).sum(3, keepdim=True) + (0 * k).sum((2, 3), keepdim=True)
    return out, lse


def _with_dense_rows(*tensors: Tensor) -> list[Tensor]:
    return [
        t if t.stride(3) == 1 else empty_in_order(t, t.shape, TOKENS_FIRST).copy_(t)
        for t in tensors
    ]


def _tokens_first(t: Tensor) -> Tensor:
    """A result of torch's kernel in our layout, which it has already for most inputs."""
    return t.transpose(1, 2).contiguous().transpose(1, 2).detach()  # a view could not be modified


def _zeros_like(t: Tensor) -> Tensor:
    return empty_in_order(t, t.shape, TOKENS_FIRST).zero_()


def _runs(q: Tensor, k: Tensor, key_lengths: Tensor) -> Iterator[tuple[slice, tuple[slice, ...]]]:
    """Runs of samples with one number of keys, and those keys. Samples with none are left out."""
    first = 0
    for count, run in groupby(key_lengths.long().clamp(0, k.shape[2]).tolist()):
        samples = slice(first, first := first + len(list(run)))
        if count and q.numel():
            yield samples, (samples, slice(None), slice(count))


def attention(
    q: Tensor, k: Tensor, v: Tensor, key_lengths: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    if key_lengths is None and q.numel() and k.numel():
        out, lse = _forward(q, k, v, scale=scale)
        return _tokens_first(out), lse.contiguous()
    out, lse = _zeros_like(q), q.new_zeros(q.shape[:3], dtype=widened(q.dtype))
    for some, keys in () if key_lengths is None else _runs(q, k, key_lengths):
        out[some], lse[some] = _forward(q[some], k[keys], v[keys], scale=scale)
    return out, lse


def attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_lengths: Tensor | None,
    out: Tensor,
    lse: Tensor,
    scale: float,
) -> tuple[Tensor, ...]:
    if key_lengths is None and q.numel() and k.numel():
        grads = _backward(*_with_dense_rows(grad, q, k, v, out), lse, 0.0, False, scale=scale)
        return tuple(map(_tokens_first, grads))
    grad_q, grad_k, grad_v = map(_zeros_like, (q, k, v))
    for some, keys in () if key_lengths is None else _runs(q, k, key_lengths):
        grad_q[some], grad_k[keys], grad_v[keys] = attention_backward(
            grad[some], q[some], k[keys], v[keys], None, out[some], lse[some], scale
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


def _heads_first(*sequences: Tensor) -> list[Tensor]:
    return [t.transpose(1, 2) for t in sequences]


def _by_pixel(image: Tensor, *split: int) -> Tensor:
    """``[B, H, W, *split, d]``, as a view."""
    return image.movedim(1, -1).unflatten(3, (*split, image.shape[1] // math.prod(split)))


def _logs_by_pixel(lse: Tensor, qkv: Tensor) -> Tensor:
    return lse.mT.unflatten(1, qkv.shape[2:])


def window_attention(qkv: Tensor, heads: int, window: int) -> tuple[Tensor, Tensor]:
    batch, channels, height, width = qkv.shape
    pixels, shape = _by_pixel(qkv, 3, heads), (batch, channels // 3, height, width)
    if window >= max(height, width):
        q, k, v = _heads_first(*pixels.flatten(1, 2).unbind(2))
        out, lse = attention(q, k, v, None, q.shape[3] ** -0.5)
        return out.mT.view(shape).detach(), lse
    out = empty_channels_last(qkv, shape)
    lse = qkv.new_empty(batch, heads, height * width, dtype=widened(qkv.dtype))
    images = pixels, _by_pixel(out, heads), _logs_by_pixel(lse, qkv)
    for inputs, *targets in _window_views(window, *images):
        results = _forward(*_heads_first(*_sequences(inputs).unbind(2)))
        for target, result in zip(targets, results, strict=True):
            target.copy_(result.transpose(1, 2).view(target.shape))
    return out, lse


def window_attention_backward(
    grad: Tensor, qkv: Tensor, out: Tensor, lse: Tensor, heads: int, window: int
) -> Tensor:
    grad_qkv = empty_channels_last(qkv, qkv.shape)
    images = [_by_pixel(t, 3, heads) for t in (grad_qkv, qkv)]
    images += [_by_pixel(grad, heads), _by_pixel(out, heads), _logs_by_pixel(lse, qkv)]
    for target, *views in _window_views(window, *images):
        inputs, upstream, result, logs = map(_sequences, views)
        operands = _with_dense_rows(*_heads_first(upstream, *inputs.unbind(2), result))
        grads = _backward(*operands, logs.mT, 0.0, False)
        for part, gradient in zip(target.unbind(5), grads, strict=True):
            part.copy_(gradient.transpose(1, 2).view(part.shape))
    return grad_qkv

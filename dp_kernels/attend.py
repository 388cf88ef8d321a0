"""Fused softmax attention.

The registered ops take ``[B, N, heads, d]``, or for windows ``[B, H, W, 3, heads, d]``. With the
result they return the logarithm of each query's softmax denominator, in a base of their choice.
"""

from typing import Any

import torch
from torch import Tensor

from dp_kernels.checks import INTEGERS, Arguments, widened
from dp_kernels.dispatch import register

MAX_GPU_HEAD_WIDTH = 128


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    key_lengths: Tensor | None = None,
) -> Tensor:
    """softmax(scale·q kᵀ) v, never storing the scores. Gradients reach q, k and v.

    Args:
        q: ``[B, heads, N, d]``, with any strides. On the GPU, d is at most 128.
        k: ``[B, heads, M, d]``.
        v: ``[B, heads, M, d]``.
        scale: 1/√d by default.
        key_lengths: ``[B]`` integers, clamped to 0..M. Sample b ignores its keys and values from
            ``key_lengths[b]`` on, whatever they hold. With no keys, the result is zero.

    Returns:
        ``[B, heads, N, d]``.
    """
    check = Arguments("attention")
    check.tensor("q", q, "B heads N d")
    check.tensor("k", k, "B heads M d")
    check.tensor("v", v, "B heads M d")
    _check_width(check, q, q.shape[3])
    if key_lengths is not None:
        check.tensor("key_lengths", key_lengths, "B", INTEGERS)
        key_lengths = key_lengths.contiguous()
    if scale is None:
        scale = q.shape[3] ** -0.5
    elif isinstance(scale, Tensor):
        check.constant("scale", scale)
        scale = float(scale)
    check.number("scale", scale)
    if scale <= 0:  # the kernels scale a row's largest score, which must stay the largest
        q, scale = q * (-1 if scale else 0), -scale or 1.0
    q, k, v = (t.transpose(1, 2) for t in check.one_dtype(q=q, k=k, v=v))
    out, _ = _attention(q, k, v, key_lengths, float(scale))
    return out.transpose(1, 2)


def window_attention(qkv: Tensor, heads: int, window: int) -> Tensor:
    """Self-attention within each `window` × `window` square of a feature map.

    Squares start at the top left, and those at the right and bottom borders are simply smaller. A
    window as large as the map gives global attention. The scale is 1/√d. On a GPU the windows are
    read and written in place.

    Args:
        qkv: ``[B, 3·heads·d, H, W]``, with its channels ordered as (3, heads, d).

    Returns:
        ``[B, heads·d, H, W]``, with channels-last strides.
    """
    check = Arguments("window_attention")
    check.tensor("qkv", qkv, "B 3·heads·d H W")
    check.count("heads", heads, least=1)
    check.count("window", window, least=1)
    channels = qkv.shape[1]
    if channels % (3 * heads):
        raise ValueError(
            f"window_attention: 3·heads = {3 * heads} must divide the {channels} channels of qkv"
        )
    _check_width(check, qkv, channels // (3 * heads))
    (qkv,) = check.one_dtype(qkv=qkv)
    out, _ = _window_attention(qkv.movedim(1, -1).unflatten(3, (3, heads, -1)), window)
    return out.flatten(3).movedim(-1, 1)


def _check_width(check: Arguments, like: Tensor, width: int) -> None:
    check.count("the head width d", width, least=1)
    if like.is_cuda and width > MAX_GPU_HEAD_WIDTH:
        raise ValueError(
            f"{check.op}: d must be at most {MAX_GPU_HEAD_WIDTH} on a GPU, got {width}"
        )


@register("attend")
def _attention(
    q: Tensor, k: Tensor, v: Tensor, key_lengths: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    batch, rows, heads, _ = q.shape
    return q.new_empty(q.shape), q.new_empty(batch, heads, rows, dtype=widened(q.dtype))


@register("attend")
def _attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_lengths: Tensor | None,
    out: Tensor,
    log_sum: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


@register("attend")
def _window_attention(qkv: Tensor, window: int) -> tuple[Tensor, Tensor]:
    batch, height, width, _, heads, d = qkv.shape
    log_sum = qkv.new_empty(batch, heads, height * width, dtype=widened(qkv.dtype))
    return qkv.new_empty(batch, height, width, heads, d), log_sum


@register("attend")
def _window_attention_backward(
    grad: Tensor, qkv: Tensor, out: Tensor, log_sum: Tensor, window: int
) -> Tensor:
    return qkv.new_empty(qkv.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.last = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*tensors, *output)


def _gradients(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    q, k, v, key_lengths, out, log_sum = ctx.saved_tensors
    return *_attention_backward(grad, q, k, v, key_lengths, out, log_sum, ctx.last), None, None


def _window_gradients(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, None]:
    qkv, out, log_sum = ctx.saved_tensors
    return _window_attention_backward(grad, qkv, out, log_sum, ctx.last), None


torch.library.register_autograd("dp_kernels::attention", _gradients, setup_context=_save)
torch.library.register_autograd(
    "dp_kernels::window_attention", _window_gradients, setup_context=_save
)

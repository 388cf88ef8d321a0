"""Fused softmax attention. The registered ops take ``[B, N, heads, d]``."""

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
    width = q.shape[3]
    check.count("the head width d", width, least=1)
    if q.is_cuda and width > MAX_GPU_HEAD_WIDTH:
        raise ValueError(f"attention: d must be at most {MAX_GPU_HEAD_WIDTH} on a GPU, got {width}")
    if key_lengths is not None:
        check.tensor("key_lengths", key_lengths, "B", INTEGERS)
        key_lengths = key_lengths.long().clamp(0, k.shape[2]).contiguous()
    q, k, v = (t.transpose(1, 2) for t in check.one_dtype(q=q, k=k, v=v))
    out, _ = _attention(q, k, v, key_lengths, width**-0.5 if scale is None else float(scale))
    return out.transpose(1, 2)


@register("attend")
def _attention(
    q: Tensor, k: Tensor, v: Tensor, key_lengths: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """The result, and the logarithm of each query's softmax denominator."""
    return q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=widened(q.dtype))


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


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*tensors, *output)


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    q, k, v, key_lengths, out, log_sum = ctx.saved_tensors
    return *_attention_backward(grad, q, k, v, key_lengths, out, log_sum, ctx.scale), None, None


torch.library.register_autograd("dp_kernels::attention", _backward, setup_context=_save)

"""Attention through torch's fused CPU kernel. Signatures are in `dp_kernels.attend`."""

import torch
from torch import Tensor

from dp_kernels.checks import widened

_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [(t if t.stride(3) == 1 else t.contiguous()).transpose(1, 2) for t in tensors]


def _masked(
    k: Tensor, v: Tensor, key_lengths: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Clears the ignored keys and values, and returns the bias that hides them."""
    if key_lengths is None:
        return k, v, None
    ignored = torch.arange(k.shape[1]) >= key_lengths[:, None]
    k, v = (t.masked_fill(ignored[..., None, None], 0) for t in (k, v))
    bias = k.new_zeros(ignored.shape).masked_fill(ignored, -torch.inf)
    return k, v, bias[:, None, None]


def attention(
    q: Tensor, k: Tensor, v: Tensor, key_lengths: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    if q.numel() == 0 or k.numel() == 0:
        return q.new_zeros(q.shape), q.new_zeros(q.shape[:3], dtype=widened(q.dtype))
    k, v, bias = _masked(k, v, key_lengths)
    out, log_sum = _forward(*_heads_first(q, k, v), attn_mask=bias, scale=scale)
    return out.transpose(1, 2).contiguous(), log_sum.transpose(1, 2).contiguous()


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
    if q.numel() == 0 or k.numel() == 0:
        return tuple(t.new_zeros(t.shape) for t in (q, k, v))
    k, v, bias = _masked(k, v, key_lengths)
    operands = *_heads_first(grad, q, k, v, out), log_sum.transpose(1, 2)
    grads = _backward(*operands, dropout_p=0.0, is_causal=False, attn_mask=bias, scale=scale)
    return tuple(t.transpose(1, 2).contiguous() for t in grads)

"""Launches the attention kernels. Signatures are in `dp_kernels.attend`."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from dp_kernels.triton import attend_kernels as kernels


def _operands(*tensors: Tensor) -> list[tuple[Any, ...]]:
    return [(t, *t.stride()) for t in tensors]


def _launch(kernel: Any, rows: int, outputs: list[Any], *inputs: Any) -> None:
    q, k, v, key_lengths, scale = inputs
    batch, queries, heads, width = q.shape
    # Not tuned: these sizes only keep every dtype within 100 kB of shared memory.
    tile = 32 if q.dtype == torch.float32 else 64
    kernel[(batch * heads * cdiv(rows, tile),)](
        *outputs,
        *_operands(q, k, v),
        key_lengths,
        (heads, queries, k.shape[1], width),
        scale,
        ROWS=tile,
        STEP=tile if width <= 64 else tile // 2,
        D=max(next_power_of_2(width), 16),
        num_warps=4,
        num_stages=2,
    )


def attention(
    q: Tensor, k: Tensor, v: Tensor, key_lengths: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    out, log_sum = q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=torch.float32)
    outputs = [*_operands(out), log_sum]
    _launch(kernels.attention_fwd, q.shape[1], outputs, q, k, v, key_lengths, scale)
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
) -> tuple[Tensor, Tensor, Tensor]:
    grad_q, grad_k, grad_v, delta = (t.new_empty(t.shape) for t in (q, k, v, log_sum))
    inputs = q, k, v, key_lengths, scale
    for_q = [*_operands(grad_q), delta, *_operands(grad, out), log_sum]
    for_kv = [*_operands(grad_k, grad_v), delta, *_operands(grad), log_sum]
    _launch(kernels.attention_bwd_q, q.shape[1], for_q, *inputs)
    _launch(kernels.attention_bwd_kv, k.shape[1], for_kv, *inputs)
    return grad_q, grad_k, grad_v

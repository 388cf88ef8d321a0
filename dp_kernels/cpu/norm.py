"""Allocates for the normalisation's C++ passes. Signatures are in `dp_kernels.norm`."""

from typing import Any

import torch
from torch import Tensor

from dp_kernels.checks import widened


def _inputs(x: Tensor, *rest: Any) -> list[Any]:
    return [
        x.contiguous(),
        *(t.double().contiguous() if isinstance(t, Tensor) else t for t in rest),
    ]


def group_norm(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *inputs, groups, eps = _inputs(x, *rest)
    y, stats = x.new_empty(x.shape), x.new_zeros(len(x), groups, 2, dtype=torch.float64)
    if x.numel():
        torch.ops.dp_kernels._normalize(y, stats, eps, *inputs)
    return y, stats


def group_norm_backward(grad: Tensor, stats: Tensor, x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *_, planar, _ = inputs = _inputs(x, *rest)
    grad_x = x.new_empty(x.shape)
    grads = x.new_zeros(4, len(x), x.shape[1 if planar else 2], dtype=widened(x.dtype))
    if x.numel():
        torch.ops.dp_kernels._normalize_backward(grad_x, grads, grad.contiguous(), stats, *inputs)
    return grad_x, grads

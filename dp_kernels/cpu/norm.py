"""Allocates for the normalisation's C++ passes. Signatures are in `dp_kernels.norm`."""

from typing import Any

import torch
from torch import Tensor

from dp_kernels.checks import widened
from dp_kernels.layouts import empty_in_layout
from dp_kernels.native import compiled_op

_normalize, _normalize_backward = compiled_op("_normalize"), compiled_op("_normalize_backward")


def _flat(x: Tensor, channels_first: bool) -> Tensor:
    """A contiguous ``[B, C, pixels]`` if channels_first, else ``[B, pixels, C]``."""
    batch, channels = x.shape[:2]
    if channels_first:
        return x.contiguous().view(batch, channels, -1)
    return x.movedim(1, -1).contiguous().view(batch, -1, channels)


def _in_float64(parameters: list[Tensor | None]) -> list[Tensor | None]:
    return [None if t is None else t.double().contiguous() for t in parameters]


def group_norm(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *parameters, channels_first, silu, groups, eps = rest
    y, stats = (
        empty_in_layout(x, channels_first),
        x.new_zeros((x.shape[0], groups, 2), dtype=torch.float64),
    )
    if x.numel():
        inputs = _flat(x, channels_first), *_in_float64(parameters), channels_first, silu
        _normalize(_flat(y, channels_first), stats, eps, *inputs)
    return y, stats


def group_norm_backward(grad: Tensor, stats: Tensor, x: Tensor, *rest: Any) -> list[Tensor]:
    *parameters, channels_first, silu = rest
    grad_x = empty_in_layout(x, channels_first)
    per_sample = x.new_zeros((4, *x.shape[:2]), dtype=widened(x.dtype))
    if x.numel():
        inputs = _flat(x, channels_first), *_in_float64(parameters), channels_first, silu
        given = _flat(grad, channels_first), stats.contiguous(), *inputs
        _normalize_backward(_flat(grad_x, channels_first), per_sample, *given)
    grads = [
        part.sum(dim=0).to(t.dtype) if t.dim() == 1 else part.to(t.dtype, copy=True)
        for t, part in zip(parameters, per_sample.unbind(), strict=True)
        if t is not None
    ]
    return [grad_x, *grads]

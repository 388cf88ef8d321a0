"""Launches the C++ attention kernels of csrc/attention. `dp_kernels.attention` declares them."""

from typing import Any

from torch import Tensor

from dp_kernels.cpu.isa import launcher

_forward = launcher("_cpu_attention")
_backward = launcher("_cpu_attention_backward")
window_attention = launcher("_cpu_window_attention")
window_attention_backward = launcher("_cpu_window_attention_backward")


def _as_int64(key_lengths: Tensor | None) -> Tensor | None:
    return None if key_lengths is None else key_lengths.long()


def attention(
    q: Tensor, k: Tensor, v: Tensor, key_lengths: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    return _forward(q, k, v, _as_int64(key_lengths), scale)


def attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, key_lengths: Tensor | None, *rest: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return _backward(grad, q, k, v, _as_int64(key_lengths), *rest)

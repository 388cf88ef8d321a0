"""Launches the C++ attention kernels of csrc/attention. `dp_kernels.attention` declares them."""

from torch import Tensor

from dp_kernels._core.dropout import gain_of, threshold_of
from dp_kernels.cpu.isa import launcher

_forward = launcher("_cpu_attention")
_backward = launcher("_cpu_attention_backward")
window_attention = launcher("_cpu_window_attention")
window_attention_backward = launcher("_cpu_window_attention_backward")


def _as_int64(key_lengths: Tensor | None) -> Tensor | None:
    return None if key_lengths is None else key_lengths.long()


def _threshold_and_gain(dropout: float) -> tuple[int, float]:
    return (threshold_of(dropout), gain_of(dropout)) if dropout else (0, 1.0)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_lengths: Tensor | None,
    scale: float,
    mask: Tensor | None,
    seed: Tensor | None,
    dropout: float,
) -> tuple[Tensor, Tensor]:
    lengths = _as_int64(key_lengths)
    return _forward(q, k, v, lengths, scale, mask, seed, *_threshold_and_gain(dropout))


def attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_lengths: Tensor | None,
    out: Tensor,
    lse: Tensor,
    scale: float,
    mask: Tensor | None,
    seed: Tensor | None,
    dropout: float,
    mask_needs_grad: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    lengths = _as_int64(key_lengths)
    options = mask, mask_needs_grad, seed, *_threshold_and_gain(dropout)
    grads = _backward(grad, q, k, v, lengths, out, lse, scale, *options)
    if mask is None or not mask_needs_grad:
        return grads
    # Where the queries share the mask, the kernel leaves a sum for each block of them.
    return *grads[:3], grads[3].sum_to_size(mask.shape).to(mask.dtype)

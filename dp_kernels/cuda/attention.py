"""Chooses attention's CUDA kernels, in csrc/attention. Signatures are in `dp_kernels.attention`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dp_kernels.cuda import availability
from dp_kernels.dispatch import Launcher
from dp_kernels.tuning.tables import chosen_kernel

WIDTH = 32  # of a head
# A thread block takes this many queries in the forward, and keys in the backward. Triton's smaller
# blocks suit sequences that would fill at most half of one.
BLOCK = 256
LARGEST_WINDOW = 1024


def _is_aligned(tensor: Tensor, channel_axis: int) -> bool:
    """Whether the kernels can load a tensor's channels 16 bytes at a time."""
    others = [axis for axis in range(4) if axis != channel_axis and tensor.shape[axis] > 1]
    strides = [tensor.stride(axis) for axis in others]
    has_vectors = tensor.stride(channel_axis) == 1 and tensor.data_ptr() % 16 == 0
    is_small = 0 < tensor.numel() < 2**34
    return has_vectors and is_small and all(n % 8 == 0 and n < 2**31 for n in strides)


def _suits(entry: str, like: Tensor, width: int, tokens: int) -> bool:
    """Whether the kernel is chosen, and suits dividing a sequence of `tokens` among its blocks."""
    if width != WIDTH or tokens <= BLOCK // 2 or not availability.is_available(like):
        return False
    adds_atomically = entry.endswith("backward") and tokens > BLOCK
    if adds_atomically and torch.are_deterministic_algorithms_enabled():
        return False
    return chosen_kernel(entry, like, WIDTH) == "cuda"


def _for_sequences(name: str, tensors: Sequence[Tensor], tokens: int) -> Launcher | None:
    if not _suits(name, tensors[0], tensors[0].shape[3], tokens):
        return None
    if not all(_is_aligned(tensor, 3) for tensor in tensors):
        return None
    return availability.launcher(name)


def _for_windows(name: str, images: Sequence[Tensor], heads: int, window: int) -> Launcher | None:
    """Returns the launcher for windows, if it suits the `images`, of which the first is `qkv`."""
    _, channels, height, width = images[0].shape
    tokens = min(window, height) * min(window, width)
    if not _suits(name, images[0], channels // 3 // heads, tokens):
        return None
    if LARGEST_WINDOW < window < max(height, width):
        return None
    for image in images:
        has_even_pixels = 1 in (height, width) or image.stride(2) == width * image.stride(3)
        if not (has_even_pixels and _is_aligned(image, 1)):
            return None
    return availability.launcher(name)


def attention(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Launcher | None:
    *_, mask, seed, _ = rest
    if mask is not None or seed is not None:
        return None
    launcher = _for_sequences("attention", (q, k, v), q.shape[2])
    if launcher is None:
        return None
    return lambda q, k, v, key_lengths, scale, *_: launcher(q, k, v, key_lengths, scale)


def attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, _: Any, out: Tensor, lse: Tensor, *rest: Any
) -> Launcher | None:
    _, mask, seed, *_ = rest
    if mask is not None or seed is not None or not lse.is_contiguous():
        return None
    launcher = _for_sequences("attention_backward", (q, k, v, out, grad), k.shape[2])
    if launcher is None:
        return None
    # The CUDA kernel takes the arguments that come before the mask, and gives no gradient for that.
    return lambda grad, *others: (*launcher(grad, *others[:7]), grad.new_empty(0))


def window_attention(qkv: Tensor, heads: int, window: int) -> Launcher | None:
    return _for_windows("window_attention", [qkv], heads, window)


def window_attention_backward(
    grad: Tensor, qkv: Tensor, out: Tensor, lse: Tensor, heads: int, window: int
) -> Launcher | None:
    if not lse.is_contiguous():
        return None
    return _for_windows("window_attention_backward", (qkv, out, grad), heads, window)

"""Fused softmax attention, over sequences or within the windows of a feature map.

Each forward kernel returns the output and `lse`, the log-sum-exp of each query's scores, from which
the backward kernel recomputes the softmax. Its units differ between the CPU and the GPU. Outputs
and gradients are laid out in memory as ``[B, N, heads, d]``, or channels-last for windows.
"""

from typing import Any

from torch import Tensor

from dp_kernels import sdpa
from dp_kernels.calls import checked
from dp_kernels.checks import INTEGERS, Arguments, widened
from dp_kernels.dispatch import TritonKernel
from dp_kernels.examples import Examples
from dp_kernels.layouts import TOKENS_FIRST, empty_channels_last, empty_in_order
from dp_kernels.ops import declare

MAX_GPU_HEAD_WIDTH = 128


@TritonKernel
def _attention(
    q: Tensor, k: Tensor, v: Tensor, key_lengths: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    lse = q.new_empty(q.shape[:3], dtype=widened(q.dtype))
    return empty_in_order(q, q.shape, TOKENS_FIRST), lse


@TritonKernel
def _attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_lengths: Tensor | None,
    out: Tensor,
    lse: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    grad_q, grad_k, grad_v = (empty_in_order(t, t.shape, TOKENS_FIRST) for t in (q, k, v))
    return grad_q, grad_k, grad_v


@TritonKernel
def _window_attention(qkv: Tensor, heads: int, window: int) -> tuple[Tensor, Tensor]:
    batch, channels, height, width = qkv.shape
    lse = qkv.new_empty(batch, heads, height * width, dtype=widened(qkv.dtype))
    return empty_channels_last(qkv, (batch, channels // 3, height, width)), lse


@TritonKernel
def _window_attention_backward(
    grad: Tensor, qkv: Tensor, out: Tensor, lse: Tensor, heads: int, window: int
) -> Tensor:
    return empty_channels_last(qkv, qkv.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.scale = inputs[4]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:4], *output)


def _gradients(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 5
    return *_attention_backward(grad, *ctx.saved_tensors, ctx.scale), None, None


def _save_windows(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.sizes = inputs[1:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(inputs[0], *output)


def _window_gradients(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 3
    return _window_attention_backward(grad, *ctx.saved_tensors, *ctx.sizes), None, None


_attention.differentiable(_save, _gradients)
_window_attention.differentiable(_save_windows, _window_gradients)


def _example(make: Examples) -> dict[str, Any]:
    if make.regular:
        return {name: make.leaf(2, 3, 256, 32) for name in "qkv"}
    queries, keys, width = make.sizes((5, 9, 16), (200, 300, 32))
    q, k, v = (make.leaf(2, 3, count, width) for count in (queries, keys, keys))
    return {"q": q, "k": k, "v": v, "key_lengths": make.tensor([keys, keys // 2])}


def _window_example(make: Examples) -> dict[str, Any]:
    *image, window = (32, 48, 16) if make.regular else make.sizes((5, 7, 4), (20, 27, 8))
    return {"qkv": make.leaf(2, 96, *image), "heads": 2, "window": window}


@declare(_attention, _example, autocasts=True)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    key_lengths: Tensor | None = None,
) -> Tensor:
    """Computes softmax(scale·q kᵀ) v without storing the scores.

    Gradients flow to q, k and v. On a GPU they are deterministic only under
    ``torch.use_deterministic_algorithms(True)``. An eager call without `key_lengths` runs
    PyTorch's `scaled_dot_product_attention`, where that GPU's table says so.

    Args:
        q: The queries, ``[B, heads, N, d]``, with any strides. On a GPU, d is at most 128.
        k: The keys, ``[B, heads, M, d]``.
        v: The values, ``[B, heads, M, d]``.
        scale: The factor on the scores. The default is 1/√d.
        key_lengths: ``[B]`` integers, clamped to 0..M. Sample b ignores its keys and values from
            ``key_lengths[b]`` on, whatever they hold. With no keys, the result is zero.

    Returns:
        ``[B, heads, N, d]``.
    """
    if scale is not None and isinstance(scale, Tensor):
        Arguments("attention").constant("scale", scale)
        scale = float(scale)
    call = _check_sequences("attention", q, k, v, key_lengths, scale)
    scale, uses_sdpa = call.derived
    if scale <= 0:  # The kernels take a row's maximum before scaling, so they need scale > 0.
        q, scale = q * (-1 if scale else 0), -scale or 1.0
    if uses_sdpa:
        return sdpa.attention(q, k, v, scale)
    return call.run(_attention, *call.autocast(q, k, v), key_lengths, scale)[0]


@declare(_window_attention, _window_example, autocasts=True)
def window_attention(qkv: Tensor, heads: int, window: int) -> Tensor:
    """Computes self-attention within each `window` × `window` square of a feature map.

    Windows start at the top left, and those at the right and bottom borders are simply smaller. A
    window as large as the map gives global attention. The scale is 1/√d. The windows are read and
    written in place, with no partitioning or merging copies. On a GPU, the gradient for windows of
    over 256 pixels is deterministic only under ``torch.use_deterministic_algorithms(True)``.

    Args:
        qkv: ``[B, 3·heads·d, H, W]``, with its channels ordered as (3, heads, d).
        heads: The number of attention heads.
        window: The side of a window, in pixels.

    Returns:
        ``[B, heads·d, H, W]``, with channels-last strides.
    """
    call = _check_windows("window_attention", qkv, heads, window)
    return call.run(_window_attention, *call.autocast(qkv), *call.derived)[0]


@checked
def _check_sequences(
    check: Arguments,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_lengths: Tensor | None,
    scale: float | None,
) -> tuple[float, bool]:
    """Checks the arguments of `attention`. Returns the scale, and whether SDPA takes the call."""
    check.tensor("q", q, "B heads N d")
    check.tensor("k", k, "B heads M d")
    check.tensor("v", v, "B heads M d")
    width = _check_width(check, q, q.shape[3])
    if key_lengths is not None:
        check.tensor("key_lengths", key_lengths, "B", INTEGERS)
    scale = width**-0.5 if scale is None else scale
    check.number("scale", scale)
    check.one_dtype(q=q, k=k, v=v)
    dtype = check.autocast_dtype or q.dtype
    return float(scale), key_lengths is None and sdpa.is_faster(q, k, v, dtype)


@checked
def _check_windows(check: Arguments, qkv: Tensor, heads: int, window: int) -> tuple[int, int]:
    """Checks the arguments of `window_attention`, and returns `heads` and `window` as ints."""
    check.tensor("qkv", qkv, "B 3·heads·d H W")
    heads, window = check.count("heads", heads, least=1), check.count("window", window, least=1)
    channels = qkv.shape[1]
    if channels % (3 * heads):
        raise ValueError(
            f"window_attention: 3·heads = {3 * heads} must divide the {channels} channels of qkv"
        )
    _check_width(check, qkv, channels // (3 * heads))
    check.one_dtype(qkv=qkv)
    return heads, window


def _check_width(check: Arguments, like: Tensor, width: int) -> int:
    width = check.count("the head width d", width, least=1)
    if like.is_cuda and width > MAX_GPU_HEAD_WIDTH:
        raise ValueError(
            f"{check.op}: d must be at most {MAX_GPU_HEAD_WIDTH} on a GPU, got {width}"
        )
    return width

"""Fused softmax attention, over sequences or within the windows of a feature map.

Each forward kernel returns the output and `lse`, the log-sum-exp of each query's scores, from which
the backward kernel recomputes the softmax. Its units differ between the CPU and the GPU. Beside an
additive mask's terms, such as -1e9, the logarithm would be lost to rounding. So `lse` then holds
two numbers for each query: its largest score, and a measure of the sum relative to that.

Outputs and gradients are laid out in memory as ``[B, N, heads, d]``, or channels-last for windows.
"""

from typing import Any

import torch
from torch import Tensor

from dp_kernels._core.dropout import new_seed
from dp_kernels._core.examples import Examples
from dp_kernels._core.layouts import TOKENS_FIRST, empty_channels_last, empty_in_order
from dp_kernels.calls import checked
from dp_kernels.checks import FLOATS, INTEGERS, Arguments, widened
from dp_kernels.cuda import sdpa
from dp_kernels.dispatch import TritonKernel
from dp_kernels.ops import declare

MAX_GPU_HEAD_WIDTH = 128


@TritonKernel
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_lengths: Tensor | None,
    scale: float,
    mask: Tensor | None,
    seed: Tensor | None,
    dropout: float,
) -> tuple[Tensor, Tensor]:
    is_additive = mask is not None and mask.is_floating_point()
    lse = q.new_empty((*q.shape[:3], 2) if is_additive else q.shape[:3], dtype=widened(q.dtype))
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
    mask: Tensor | None,
    seed: Tensor | None,
    dropout: float,
    mask_needs_grad: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    grad_q, grad_k, grad_v = (empty_in_order(t, t.shape, TOKENS_FIRST) for t in (q, k, v))
    if mask is not None and mask_needs_grad:
        return grad_q, grad_k, grad_v, mask.new_empty(mask.shape)
    return grad_q, grad_k, grad_v, q.new_empty(0)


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
    q, k, v, key_lengths, ctx.scale, mask, seed, ctx.dropout = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(q, k, v, key_lengths, *output, mask, seed)


def _gradients(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 8
    *saved, mask, seed = ctx.saved_tensors
    # A term that all of a query's keys share has no effect on its softmax.
    mask_has_effect = ctx.needs_input_grad[5] and bool(mask.shape[3] > 1)
    *grads, grad_mask = _attention_backward(
        grad, *saved, ctx.scale, mask, seed, ctx.dropout, mask_has_effect
    )
    if not mask_has_effect:
        grad_mask = torch.zeros_like(mask) if ctx.needs_input_grad[5] else None
    return *grads, None, None, grad_mask, None, None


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
    q = make.leaf(2, 3, queries, width)
    k = make.leaf(2, 3, keys, width)
    v = make.leaf(2, 3, keys, width)
    lengths = make.tensor([keys, keys // 2])
    return {"q": q, "k": k, "v": v, "key_lengths": lengths, "mask": make.leaf(3, queries, keys)}


def _masked_example(make: Examples) -> dict[str, Any]:
    """A call that a GPU may leave to SDPA. Its first query sees no key."""
    mask = make.constant(70, 150) > 0.3
    mask[0] = False
    q = make.leaf(1, 2, 70, 64)
    return {"q": q, "k": make.leaf(1, 2, 150, 64), "v": make.leaf(1, 2, 150, 64), "mask": mask}


def _dropout_example(make: Examples) -> dict[str, Any]:
    """With `key_lengths`, our own kernels run. Only they draw as the reference does."""
    return _masked_example(make) | {"dropout": 0.2, "key_lengths": make.tensor([140])}


def _window_example(make: Examples) -> dict[str, Any]:
    *image, window = (32, 48, 16) if make.regular else make.sizes((5, 7, 4), (20, 27, 8))
    return {"qkv": make.leaf(2, 96, *image), "heads": 2, "window": window}


@declare(_attention, _example, autocasts=True, more_examples=(_masked_example, _dropout_example))
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    key_lengths: Tensor | None = None,
    mask: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Computes dropout(softmax(scale·q kᵀ + mask)) v without storing the scores.

    Gradients flow to q, k, v and an additive mask. On a GPU they are deterministic only under
    ``torch.use_deterministic_algorithms(True)``. An eager call without `key_lengths` runs
    PyTorch's `scaled_dot_product_attention`, where that GPU's table says so.

    Args:
        q: The queries, ``[B, heads, N, d]``, with any strides. On a GPU, d is at most 128.
        k: The keys, ``[B, heads, M, d]``.
        v: The values, ``[B, heads, M, d]``.
        scale: The factor on the scores. The default is 1/√d.
        key_lengths: ``[B]`` integers, clamped to 0..M. Sample b ignores its keys and values from
            ``key_lengths[b]`` on, whatever they hold.
        mask: Any shape that broadcasts to ``[B, heads, N, M]``. It is either boolean, and True
            where a query may see a key, or floats that are added to the scaled scores.
        dropout: The probability that a weight becomes zero. The others are divided by
            1 − dropout. The draws follow torch's generator. Pass 0 when evaluating.

    Returns:
        ``[B, heads, N, d]``. A query that sees no key gives zeros.
    """
    if scale is not None and isinstance(scale, Tensor):
        Arguments("attention").constant("scale", scale)
        scale = float(scale)
    call = _check_sequences("attention", q, k, v, key_lengths, scale, mask, dropout)
    scale, dropout, mask_dtype, prefers_sdpa = call.derived
    if scale <= 0:  # The kernels take a row's maximum before scaling, so they need scale > 0.
        q, scale = _with_positive_scale(q, scale)
    if mask is not None:
        mask = mask.to(mask_dtype)[(None,) * (4 - mask.dim())]
    if prefers_sdpa and sdpa.is_enabled(call.autocast_dtype or q.dtype, mask):
        return sdpa.attention(q, k, v, scale, mask, dropout)
    seed = new_seed(q.device) if dropout else None
    return call.run(_attention, *call.autocast(q, k, v), key_lengths, scale, mask, seed, dropout)[0]


def _with_positive_scale(q: Tensor, scale: float) -> tuple[Tensor, float]:
    """Returns queries and a positive scale that give the same scores as a scale of at most 0."""
    if scale == 0:
        return q * 0, 1.0
    return -q, -scale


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
    mask: Tensor | None,
    dropout: float,
) -> tuple[float, float, torch.dtype | None, bool]:
    """Checks the arguments of `attention`.

    Returns the scale, the dropout, the dtype in which the kernels take the mask, and whether SDPA
    is the faster.
    """
    check.tensor("q", q, "B heads N d")
    check.tensor("k", k, "B heads M d")
    check.tensor("v", v, "B heads M d")
    width = _check_width(check, q, q.shape[3])
    if key_lengths is not None:
        check.tensor("key_lengths", key_lengths, "B", INTEGERS)
    scale = width**-0.5 if scale is None else scale
    check.number("scale", scale)
    check.number("dropout", dropout)
    if not 0 <= dropout <= 1:
        raise ValueError(f"attention: dropout must be in [0, 1], got {dropout}")
    check.one_dtype(q=q, k=k, v=v)
    dtype = check.autocast_dtype or q.dtype
    mask_dtype = None
    if mask is not None:
        _check_mask(check, mask, [*q.shape[:3], k.shape[2]])
        mask_dtype = mask.dtype if mask.dtype in (torch.bool, dtype) else widened(dtype)
    prefers_sdpa = key_lengths is None and sdpa.is_faster(q, k, v, dtype, mask, dropout)
    return float(scale), float(dropout), mask_dtype, prefers_sdpa


def _check_mask(check: Arguments, mask: Tensor, scores: list[int]) -> None:
    check.tensor("mask", mask, "...", (torch.bool, *FLOATS))
    pairs = zip(reversed(mask.shape), reversed(scores), strict=False)
    if mask.dim() > 4 or any(size != full and size != 1 for size, full in pairs):
        raise ValueError(
            f"attention: mask must have shape [B, heads, N, M] = {scores}, or one that broadcasts "
            f"to it, got {list(mask.shape)}"
        )


@checked
def _check_windows(check: Arguments, qkv: Tensor, heads: int, window: int) -> tuple[int, int]:
    """Checks the arguments of `window_attention`, and returns `heads` and `window` as ints."""
    check.tensor("qkv", qkv, "B 3·heads·d H W")
    heads = check.count("heads", heads, least=1)
    window = check.count("window", window, least=1)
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

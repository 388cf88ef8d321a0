"""Plans the launches of the Triton attention kernels.

Each public function takes the arguments of the kernel of the same name in `dp_kernels.attention`,
and returns a launcher for all arguments with the same shapes and strides.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from dp_kernels._core.layouts import TOKENS_FIRST, channels_last, dense_strides
from dp_kernels.dispatch import Launcher
from dp_kernels.triton.attention_options import dropout_preparer, mask_preparer
from dp_kernels.triton.attention_plan import Problem
from dp_kernels.triton.launch import allocator, densifier

CHANNELS_LAST = channels_last(4)

# The offset of an operand in its tensor, then its strides per sample, row, head and channel.
Addressing = tuple[int, int, int, int, int]


def _addressing(strides: Sequence[int]) -> Addressing:
    """Returns the addressing of a ``[B, heads, N, d]`` tensor with these strides."""
    return 0, strides[0], strides[2], strides[1], strides[3]


def _output_addressing(like: Tensor) -> Addressing:
    return _addressing(dense_strides(like.shape, TOKENS_FIRST))


def _sequence_inputs(*qkv: Tensor) -> Callable[..., tuple[Any, ...]]:
    """Returns a function that builds the kernels' `inputs` from q, k and v with these strides."""
    at_q, at_k, at_v = (_addressing(t.stride()) for t in qkv)

    def inputs(q: Tensor, k: Tensor, v: Tensor, key_lengths: Tensor | None) -> tuple[Any, ...]:
        lengths = None if key_lengths is None else key_lengths.contiguous()
        return (q, at_q), (k, at_k), (v, at_v), lengths

    return inputs


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_lengths: Tensor | None,
    _: float,
    mask: Tensor | None,
    seed: Tensor | None,
    dropout: float,
) -> Launcher:
    problem = Problem(q, q.shape, k.shape[2], key_lengths is not None, mask, seed is not None)
    forward = problem.forward()
    inputs = _sequence_inputs(q, k, v)
    prepare_mask = mask_preparer(mask, k.shape[2])
    prepare_dropout = dropout_preparer(q, k, seed, dropout)
    at_out = _output_addressing(q)
    new_out = allocator(q, q.shape, TOKENS_FIRST)
    new_lse = problem.new_lse

    def launch(*arguments: Any) -> tuple[Tensor, Tensor]:
        *given, scale, mask, seed, _ = arguments
        out = new_out()
        lse = new_lse()
        forward(
            (out, at_out), lse, inputs(*given), scale, prepare_mask(mask), prepare_dropout(seed)
        )
        return out, lse

    return launch


def attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_lengths: Tensor | None,
    out: Tensor,
    *rest: Any,
) -> Launcher:
    *_, mask, seed, dropout, mask_needs_grad = rest
    problem = Problem(q, q.shape, k.shape[2], key_lengths is not None, mask, seed is not None)
    backward = problem.backward(mask_needs_grad)
    inputs = _sequence_inputs(q, k, v)
    prepare_dropout = dropout_preparer(q, k, seed, dropout)
    at_grad = _addressing(grad.stride())
    at_out = _addressing(out.stride())
    new_q = allocator(q, q.shape, TOKENS_FIRST)
    new_k = allocator(k, k.shape, TOKENS_FIRST)
    at_q = _output_addressing(q)
    at_k = _output_addressing(k)

    def launch(grad: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        *given, out, lse, scale, mask, seed, _, _ = rest
        grad_q = new_q()
        grad_k = new_k()
        grad_v = new_k()
        grads = (grad_q, at_q), (grad_k, at_k), (grad_v, at_k)
        saved = (grad, at_grad), (out, at_out), lse.contiguous()
        grad_mask = backward(grads, saved, inputs(*given), scale, mask, prepare_dropout(seed))
        return grad_q, grad_k, grad_v, grad.new_empty(0) if grad_mask is None else grad_mask

    return launch


def _image_addressing(
    shape: Sequence[int], strides: Sequence[int], width: int, parts: int
) -> list[Addressing]:
    """Splits an image's channels into `parts` operands, and returns the addressing of each."""
    per_pixel = strides[3] if shape[3] > 1 else strides[2]
    per_part = shape[1] // parts * strides[1]
    return [
        (i * per_part, strides[0], per_pixel, width * strides[1], strides[1]) for i in range(parts)
    ]


def _dense_image_addressing(shape: Sequence[int], width: int, parts: int) -> list[Addressing]:
    return _image_addressing(shape, dense_strides(shape, CHANNELS_LAST), width, parts)


def _readable(
    image: Tensor, width: int, parts: int
) -> tuple[Callable[[Tensor], Tensor], list[Addressing]]:
    """Returns a function that makes an image readable by the kernels, and its addressing.

    The kernels use one stride for all pixels, so an image whose rows are spaced apart is copied.
    """
    shape = image.shape
    strides = image.stride()
    if 1 in shape[2:] or strides[2] == shape[3] * strides[3]:
        return lambda tensor: tensor, _image_addressing(shape, strides, width, parts)
    return densifier(image, CHANNELS_LAST), _dense_image_addressing(shape, width, parts)


def _windows(qkv: Tensor, heads: int, window: int) -> Problem:
    batch, channels, *image = qkv.shape
    pixels = image[0] * image[1]
    shape = batch, heads, pixels, channels // 3 // heads
    return Problem(qkv, shape, pixels, image=image, window=window)


def window_attention(qkv: Tensor, heads: int, window: int) -> Launcher:
    problem = _windows(qkv, heads, window)
    shape = (len(qkv), qkv.shape[1] // 3, *qkv.shape[2:])
    forward = problem.forward()
    scale = problem.width**-0.5
    readable, (at_q, at_k, at_v) = _readable(qkv, problem.width, 3)
    new_out = allocator(qkv, shape, CHANNELS_LAST)
    new_lse = problem.new_lse
    (at_out,) = _dense_image_addressing(shape, problem.width, 1)

    def launch(qkv: Tensor, *_: int) -> tuple[Tensor, Tensor]:
        qkv = readable(qkv)
        out = new_out()
        lse = new_lse()
        inputs = (qkv, at_q), (qkv, at_k), (qkv, at_v), None
        forward((out, at_out), lse, inputs, scale, None, None)
        return out, lse

    return launch


def window_attention_backward(
    grad: Tensor, qkv: Tensor, out: Tensor, _: Tensor, heads: int, window: int
) -> Launcher:
    problem = _windows(qkv, heads, window)
    backward = problem.backward()
    width = problem.width
    new_grad = allocator(qkv, qkv.shape, CHANNELS_LAST)
    readable_qkv, (at_q, at_k, at_v) = _readable(qkv, width, 3)
    readable_grad, (at_grad,) = _readable(grad, width, 1)
    readable_out, (at_out,) = _readable(out, width, 1)
    to_q, to_k, to_v = _dense_image_addressing(qkv.shape, width, 3)

    def launch(grad: Tensor, qkv: Tensor, out: Tensor, lse: Tensor, *_: int) -> Tensor:
        qkv = readable_qkv(qkv)
        result = new_grad()
        backward(
            ((result, to_q), (result, to_k), (result, to_v)),
            ((readable_grad(grad), at_grad), (readable_out(out), at_out), lse.contiguous()),
            ((qkv, at_q), (qkv, at_k), (qkv, at_v), None),
            width**-0.5,
            None,
            None,
        )
        return result

    return launch

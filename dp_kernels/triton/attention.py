"""Plans the launches of the Triton attention kernels.

Each public function takes the arguments of the kernel of the same name in `dp_kernels.attention`,
and returns a launcher for all arguments with the same shapes and strides.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from dp_kernels._core.layouts import TOKENS_FIRST, channels_last, dense_strides
from dp_kernels.dispatch import Launcher
from dp_kernels.triton import attention_kernels as kernels
from dp_kernels.triton.attention_indexing import Tiling
from dp_kernels.triton.launch import Launch, allocator, densifier
from dp_kernels.tuning.tables import tile_sizes

MIN_PROGRAMS = 256  # A launch with fewer programs uses blocks of 64 rows, to fill the GPU.
CHANNELS_LAST = channels_last(4)

# The offset of an operand in its tensor, then its strides per sample, row, head and channel.
Addressing = tuple[int, int, int, int, int]


class Config(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    stages: int
    three_tf32: int  # 1 if float32 products run on tensor cores


def _addressing(strides: Sequence[int]) -> Addressing:
    """Returns the addressing of a ``[B, heads, N, d]`` tensor with these strides."""
    return 0, strides[0], strides[2], strides[1], strides[3]


def _output_addressing(like: Tensor) -> Addressing:
    return _addressing(dense_strides(like.shape, TOKENS_FIRST))


class _Problem:
    """Chooses the launches for queries of `shape` ``[B, heads, N, d]``.

    With a `window`, the N rows are the pixels of a feature map whose height and width are `image`.
    """

    def __init__(
        self,
        like: Tensor,
        shape: Sequence[int],
        keys: int,
        is_ragged: bool = False,
        image: Sequence[int] = (),
        window: int = 0,
    ) -> None:
        batch, heads, rows, self.width = shape
        self.like = like
        self.padded = max(next_power_of_2(self.width), 16)
        self.new_statistics = allocator(like, (batch, heads, rows), dtype=torch.float32)
        # A window that covers the whole map is treated as a plain sequence.
        self.window = window if window < max(image, default=0) else 0
        if self.window:
            self.sizes = heads, window**2, window**2, *image
            self.sequences = batch * heads * cdiv(image[0], window) * cdiv(image[1], window)
            self.regular = image[0] % window == 0 and image[1] % window == 0
        else:
            self.sizes = heads, rows, keys, rows, 1
            self.sequences = batch * heads
            self.regular = not is_ragged

    def _config(self, entry: str) -> Config:
        return Config(*tile_sizes(entry, self.like, max(self.padded, 32)))

    def _launch(self, kernel: Any, config: Config, outer: int, inner: int) -> Launch:
        """Plans a launch in which a program takes a block of `outer` tokens, and all `inner`."""
        block_m, block_n, warps, stages, three_tf32 = config
        even = self.regular and outer > 0 and outer % block_m == 0 and inner % block_n == 0
        sizes = self.width, self.padded, self.window, block_m, block_n, even, three_tf32
        tiling = Tiling(*map(tl.constexpr, sizes))
        grid = (self.sequences * max(cdiv(outer, block_m), 1),)
        return Launch(
            kernel, grid, self.like, self.sizes, tiling, num_warps=warps, num_stages=stages
        )

    def _tuned_launch(self, kernel: Any, outer: int, inner: int) -> Launch:
        config = self._config(kernel.__name__)
        if config.block_m > 64 and (
            outer <= 64 or self.sequences * outer < MIN_PROGRAMS * config.block_m
        ):
            config = config._replace(block_m=64, warps=4)
        return self._launch(kernel, config, outer, inner)

    def forward(self) -> Launch:
        return self._tuned_launch(kernels.attention_fwd, *self.sizes[1:3])

    def backward(self) -> Callable[..., None]:
        """Returns a function that takes `grads`, `saved`, `inputs` and `scale` of the kernels."""
        queries, keys = self.sizes[1:3]
        config = self._config("attention_bwd_one_pass")
        if keys <= config.block_m:
            if keys <= 64 < config.block_m:
                config = config._replace(block_m=64, warps=4)
            one_pass = self._launch(kernels.attention_bwd_kv, config, keys, queries)
            return lambda grads, *rest: one_pass(grads, None, *rest)

        new_delta = self.new_statistics
        for_queries = self._tuned_launch(kernels.attention_bwd_q, queries, keys)
        for_keys = self._tuned_launch(kernels.attention_bwd_kv, keys, queries)

        def two_passes(grads: tuple[Any, ...], *rest: Any) -> None:
            delta = new_delta()
            for_queries(grads[0], delta, *rest)
            for_keys(grads, delta, *rest)

        return two_passes


def _sequence_inputs(*qkv: Tensor) -> Callable[..., tuple[Any, ...]]:
    """Returns a function that builds the kernels' `inputs` from q, k and v with these strides."""
    at_q, at_k, at_v = (_addressing(t.stride()) for t in qkv)

    def inputs(q: Tensor, k: Tensor, v: Tensor, key_lengths: Tensor | None) -> tuple[Any, ...]:
        lengths = None if key_lengths is None else key_lengths.contiguous()
        return (q, at_q), (k, at_k), (v, at_v), lengths

    return inputs


def attention(q: Tensor, k: Tensor, v: Tensor, key_lengths: Tensor | None, _: float) -> Launcher:
    problem = _Problem(q, q.shape, k.shape[2], key_lengths is not None)
    forward = problem.forward()
    inputs = _sequence_inputs(q, k, v)
    at_out = _output_addressing(q)
    new_out = allocator(q, q.shape, TOKENS_FIRST)
    new_lse = problem.new_statistics

    def launch(
        q: Tensor, k: Tensor, v: Tensor, key_lengths: Tensor | None, scale: float
    ) -> tuple[Tensor, Tensor]:
        out = new_out()
        lse = new_lse()
        forward((out, at_out), lse, inputs(q, k, v, key_lengths), scale)
        return out, lse

    return launch


def attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, key_lengths: Tensor | None, out: Tensor, *_: Any
) -> Launcher:
    backward = _Problem(q, q.shape, k.shape[2], key_lengths is not None).backward()
    inputs = _sequence_inputs(q, k, v)
    at_grad = _addressing(grad.stride())
    at_out = _addressing(out.stride())
    new_q = allocator(q, q.shape, TOKENS_FIRST)
    new_k = allocator(k, k.shape, TOKENS_FIRST)
    at_q = _output_addressing(q)
    at_k = _output_addressing(k)

    def launch(grad: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
        *given, out, lse, scale = rest
        grad_q = new_q()
        grad_k = new_k()
        grad_v = new_k()
        saved = (grad, at_grad), (out, at_out), lse.contiguous()
        backward(((grad_q, at_q), (grad_k, at_k), (grad_v, at_k)), saved, inputs(*given), scale)
        return grad_q, grad_k, grad_v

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


def _windows(qkv: Tensor, heads: int, window: int) -> _Problem:
    batch, channels, *image = qkv.shape
    pixels = image[0] * image[1]
    return _Problem(
        qkv, (batch, heads, pixels, channels // 3 // heads), pixels, False, image, window
    )


def window_attention(qkv: Tensor, heads: int, window: int) -> Launcher:
    problem = _windows(qkv, heads, window)
    shape = (len(qkv), qkv.shape[1] // 3, *qkv.shape[2:])
    forward = problem.forward()
    scale = problem.width**-0.5
    readable, (at_q, at_k, at_v) = _readable(qkv, problem.width, 3)
    new_out = allocator(qkv, shape, CHANNELS_LAST)
    new_lse = problem.new_statistics
    (at_out,) = _dense_image_addressing(shape, problem.width, 1)

    def launch(qkv: Tensor, *_: int) -> tuple[Tensor, Tensor]:
        qkv = readable(qkv)
        out = new_out()
        lse = new_lse()
        forward((out, at_out), lse, ((qkv, at_q), (qkv, at_k), (qkv, at_v), None), scale)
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
        )
        return result

    return launch

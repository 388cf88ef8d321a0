"""Plans the attention kernels' launches. Signatures are in `dp_kernels.attend`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from dp_kernels.dispatch import Launcher
from dp_kernels.layouts import TOKENS_FIRST, channels_last, dense_strides
from dp_kernels.triton import attend_kernels as kernels
from dp_kernels.triton.launch import Launch, allocator, densifier
from dp_kernels.triton.sequences import Tiling
from dp_kernels.triton.tile_tables import tile_sizes

BUSY = 256  # with fewer programs than this, the tiles shrink to 64 rows
IMAGE = channels_last(4)

# An operand's first value in its tensor, and its strides per sample, row, head and channel.
Place = tuple[int, int, int, int, int]


class Config(NamedTuple):
    rows: int
    step: int
    warps: int
    stages: int


def _place(strides: Sequence[int]) -> Place:
    """Of ``[B, heads, N, d]``."""
    return 0, strides[0], strides[2], strides[1], strides[3]


def _new_place(like: Tensor) -> Place:
    return _place(dense_strides(like.shape, TOKENS_FIRST))


class _Problem:
    """Attention of `shape` ``[B, heads, N, d]``. With a `window`, rows are the `image`'s pixels."""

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
        self.like, self.padded = like, max(next_power_of_2(self.width), 16)
        self.new_statistics = allocator(like, (batch, heads, rows), dtype=torch.float32)
        self.window = window if window < max(image, default=0) else 0  # one window is a sequence
        if self.window:
            self.sizes = heads, window**2, window**2, *image
            self.sequences = batch * heads * cdiv(image[0], window) * cdiv(image[1], window)
            self.regular = image[0] % window == image[1] % window == 0
        else:
            self.sizes = heads, rows, keys, rows, 1
            self.sequences, self.regular = batch * heads, not is_ragged

    def _config(self, entry: str) -> Config:
        return Config(*tile_sizes(entry, self.like, max(self.padded, 32)))

    def _launch(self, kernel: Any, config: Config, own: int, other: int) -> Launch:
        """A program has some of `own` tokens, and goes through all `other` ones."""
        rows, step, warps, stages = config
        whole = self.regular and own > 0 and own % rows == other % step == 0
        tiling = Tiling(
            *map(tl.constexpr, (self.width, self.padded, self.window, rows, step, whole))
        )
        grid = (self.sequences * max(cdiv(own, rows), 1),)
        return Launch(
            kernel, grid, self.like, self.sizes, tiling, num_warps=warps, num_stages=stages
        )

    def _spread(self, kernel: Any, own: int, other: int) -> Launch:
        config = self._config(kernel.__name__)
        if config.rows > 64 and (own <= 64 or self.sequences * own < BUSY * config.rows):
            config = config._replace(rows=64, warps=4)
        return self._launch(kernel, config, own, other)

    def forward(self) -> Launch:
        return self._spread(kernels.attention_fwd, *self.sizes[1:3])

    def backward(self) -> Callable[..., None]:
        """Takes the arguments of `attention_bwd_kv` that vary, but for `delta`."""
        (queries, keys), config = self.sizes[1:3], self._config("attention_bwd_one_pass")
        if keys <= config.rows:
            if keys <= 64 < config.rows:
                config = config._replace(rows=64, warps=4)
            one_pass = self._launch(kernels.attention_bwd_kv, config, keys, queries)
            return lambda grads, *rest: one_pass(grads, None, *rest)

        new_delta = self.new_statistics
        for_queries = self._spread(kernels.attention_bwd_q, queries, keys)
        for_keys = self._spread(kernels.attention_bwd_kv, keys, queries)

        def two_passes(grads: tuple[Any, ...], *rest: Any) -> None:
            delta = new_delta()
            for_queries(grads[0], delta, *rest)
            for_keys(grads, delta, *rest)

        return two_passes


def _sequence_inputs(*qkv: Tensor) -> Callable[..., tuple[Any, ...]]:
    """Gives the kernels' `inputs` for q, k and v in this layout."""
    at_q, at_k, at_v = (_place(t.stride()) for t in qkv)

    def inputs(q: Tensor, k: Tensor, v: Tensor, key_lengths: Tensor | None) -> tuple[Any, ...]:
        lengths = None if key_lengths is None else key_lengths.contiguous()
        return (q, at_q), (k, at_k), (v, at_v), lengths

    return inputs


def attention(q: Tensor, k: Tensor, v: Tensor, key_lengths: Tensor | None, _: float) -> Launcher:
    problem = _Problem(q, q.shape, k.shape[2], key_lengths is not None)
    forward, inputs, at_out = problem.forward(), _sequence_inputs(q, k, v), _new_place(q)
    new_out, new_log_sum = allocator(q, q.shape, TOKENS_FIRST), problem.new_statistics

    def launch(
        q: Tensor, k: Tensor, v: Tensor, key_lengths: Tensor | None, scale: float
    ) -> tuple[Tensor, Tensor]:
        out, log_sum = new_out(), new_log_sum()
        forward((out, at_out), log_sum, inputs(q, k, v, key_lengths), scale)
        return out, log_sum

    return launch


def attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, key_lengths: Tensor | None, out: Tensor, *_: Any
) -> Launcher:
    backward = _Problem(q, q.shape, k.shape[2], key_lengths is not None).backward()
    inputs, at_grad, at_out = _sequence_inputs(q, k, v), _place(grad.stride()), _place(out.stride())
    new_q, new_k = (allocator(t, t.shape, TOKENS_FIRST) for t in (q, k))
    at_q, at_k = _new_place(q), _new_place(k)

    def launch(grad: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
        *given, out, log_sum, scale = rest
        grad_q, grad_k, grad_v = new_q(), new_k(), new_k()
        saved = (grad, at_grad), (out, at_out), log_sum.contiguous()
        backward(((grad_q, at_q), (grad_k, at_k), (grad_v, at_k)), saved, inputs(*given), scale)
        return grad_q, grad_k, grad_v

    return launch


def _image_places(
    shape: Sequence[int], strides: Sequence[int], width: int, parts: int
) -> list[Place]:
    """Of each of the `parts` of an image's channels, whose heads are `width` wide."""
    per_pixel = strides[3] if shape[3] > 1 else strides[2]
    per_part = shape[1] // parts * strides[1]
    return [
        (i * per_part, strides[0], per_pixel, width * strides[1], strides[1]) for i in range(parts)
    ]


def _new_places(shape: Sequence[int], width: int, parts: int) -> list[Place]:
    return _image_places(shape, dense_strides(shape, IMAGE), width, parts)


def _readable(
    image: Tensor, width: int, parts: int
) -> tuple[Callable[[Tensor], Tensor], list[Place]]:
    """An image is read in place, unless its rows do not follow each other as its pixels do."""
    shape, strides = image.shape, image.stride()
    if 1 in shape[2:] or strides[2] == shape[3] * strides[3]:
        return lambda tensor: tensor, _image_places(shape, strides, width, parts)
    return densifier(image, IMAGE), _new_places(shape, width, parts)


def _windows(qkv: Tensor, heads: int, window: int) -> _Problem:
    batch, channels, *image = qkv.shape
    pixels = image[0] * image[1]
    return _Problem(
        qkv, (batch, heads, pixels, channels // 3 // heads), pixels, False, image, window
    )


def window_attention(qkv: Tensor, heads: int, window: int) -> Launcher:
    problem, shape = _windows(qkv, heads, window), (len(qkv), qkv.shape[1] // 3, *qkv.shape[2:])
    forward, scale = problem.forward(), problem.width**-0.5
    readable, (at_q, at_k, at_v) = _readable(qkv, problem.width, 3)
    new_out, new_log_sum = allocator(qkv, shape, IMAGE), problem.new_statistics
    (at_out,) = _new_places(shape, problem.width, 1)

    def launch(qkv: Tensor, *_: int) -> tuple[Tensor, Tensor]:
        qkv, out, log_sum = readable(qkv), new_out(), new_log_sum()
        forward((out, at_out), log_sum, ((qkv, at_q), (qkv, at_k), (qkv, at_v), None), scale)
        return out, log_sum

    return launch


def window_attention_backward(
    grad: Tensor, qkv: Tensor, out: Tensor, _: Tensor, heads: int, window: int
) -> Launcher:
    problem = _windows(qkv, heads, window)
    backward, width, new_grad = problem.backward(), problem.width, allocator(qkv, qkv.shape, IMAGE)
    readable_qkv, (at_q, at_k, at_v) = _readable(qkv, width, 3)
    readable_grad, (at_grad,) = _readable(grad, width, 1)
    readable_out, (at_out,) = _readable(out, width, 1)
    to_q, to_k, to_v = _new_places(qkv.shape, width, 3)

    def launch(grad: Tensor, qkv: Tensor, out: Tensor, log_sum: Tensor, *_: int) -> Tensor:
        qkv, result = readable_qkv(qkv), new_grad()
        backward(
            ((result, to_q), (result, to_k), (result, to_v)),
            ((readable_grad(grad), at_grad), (readable_out(out), at_out), log_sum.contiguous()),
            ((qkv, at_q), (qkv, at_k), (qkv, at_v), None),
            width**-0.5,
        )
        return result

    return launch

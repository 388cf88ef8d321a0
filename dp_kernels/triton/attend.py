"""Launches the attention kernels. Signatures are in `dp_kernels.attend`."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from dp_kernels.triton import attend_kernels as kernels
from dp_kernels.triton.sequences import Tiling


class Config(NamedTuple):
    rows: int
    step: int
    warps: int
    stages: int


# By kernel and padded head width. No GPU has timed these. They were chosen from the instruction and
# register counts for sm_90, and fit in 99 kB of shared memory. "one_pass" is `attention_bwd_kv` for
# sequences of at most `rows` keys.
HALF = {
    "attention_fwd": {
        32: Config(128, 64, 4, 3),
        64: Config(128, 64, 4, 3),
        128: Config(128, 64, 8, 2),
    },
    "attention_bwd_q": {
        32: Config(128, 64, 8, 3),
        64: Config(128, 64, 8, 3),
        128: Config(64, 32, 4, 3),
    },
    "attention_bwd_kv": {
        32: Config(64, 64, 4, 3),
        64: Config(64, 64, 4, 3),
        128: Config(64, 32, 4, 3),
    },
    "one_pass": {32: Config(256, 32, 8, 2), 64: Config(128, 64, 8, 2), 128: Config(64, 32, 4, 2)},
}
SINGLE = {32: Config(64, 32, 8, 2), 64: Config(32, 32, 8, 2), 128: Config(32, 16, 4, 2)}
BUSY = 256  # with fewer programs than this, the tiles shrink to 64 rows


@cache
def _tiling(*sizes: int) -> Tiling:
    return Tiling(*map(tl.constexpr, sizes))


def _operands(*tensors: Tensor) -> tuple[tuple[Any, ...], ...]:
    return tuple((t, *t.stride()) for t in tensors)


class _Problem:
    """q, k and v as ``[B, rows, heads, d]``. With a `window`, rows are the `image`'s pixels."""

    def __init__(
        self,
        qkv: Sequence[Tensor],
        key_lengths: Tensor | None,
        scale: float,
        image: Sequence[int] = (),
        window: int = 0,
    ) -> None:
        self.q, self.scale, self.inputs = qkv[0], scale, (*_operands(*qkv), key_lengths)
        batch, rows, heads, self.width = self.q.shape
        self.padded = max(next_power_of_2(self.width), 16)
        self.window = window if window < max(image, default=0) else 0  # one window is a sequence
        if self.window:
            self.sizes = heads, window**2, window**2, *image
            self.sequences = batch * heads * cdiv(image[0], window) * cdiv(image[1], window)
            self.regular = image[0] % window == image[1] % window == 0
        else:
            self.sizes = heads, rows, qkv[1].shape[1], rows, 1
            self.sequences, self.regular = batch * heads, key_lengths is None

    def config(self, name: str) -> Config:
        return (SINGLE if self.q.element_size() == 4 else HALF[name])[max(self.padded, 32)]

    def launch(self, kernel: Any, config: Config, own: int, other: int, *outputs: Any) -> None:
        rows, step, warps, stages = config
        whole = self.regular and own > 0 and own % rows == other % step == 0
        tiling = _tiling(self.width, self.padded, self.window, rows, step, whole)
        kernel[self.sequences * max(cdiv(own, rows), 1),](
            *outputs,
            self.inputs,
            self.sizes,
            self.scale,
            tiling,
            num_warps=warps,
            num_stages=stages,
        )

    def spread(self, kernel: Any, own: int, other: int, *outputs: Any) -> None:
        config = self.config(kernel.__name__)
        if config.rows > 64 and (own <= 64 or self.sequences * own < BUSY * config.rows):
            config = config._replace(rows=64, warps=4)
        self.launch(kernel, config, own, other, *outputs)

    def forward(self) -> tuple[Tensor, Tensor]:
        batch, rows, heads, _ = self.q.shape
        out = self.q.new_empty(self.q.shape)
        log_sum = self.q.new_empty(batch, heads, rows, dtype=torch.float32)
        self.spread(kernels.attention_fwd, *self.sizes[1:3], *_operands(out), log_sum)
        return out, log_sum

    def backward(self, grads: Sequence[Tensor], grad: Tensor, out: Tensor, log_sum: Tensor) -> None:
        saved, targets = (*_operands(grad, out), log_sum), _operands(*grads)
        (queries, keys), one_pass = self.sizes[1:3], self.config("one_pass")
        if keys <= one_pass.rows:
            if keys <= 64 < one_pass.rows:
                one_pass = one_pass._replace(rows=64, warps=4)
            self.launch(kernels.attention_bwd_kv, one_pass, keys, queries, targets, None, saved)
            return
        delta = torch.empty_like(log_sum)
        self.spread(kernels.attention_bwd_q, queries, keys, targets[0], delta, saved)
        self.spread(kernels.attention_bwd_kv, keys, queries, targets, delta, saved)


def attention(
    q: Tensor, k: Tensor, v: Tensor, key_lengths: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    return _Problem((q, k, v), key_lengths, scale).forward()


def attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_lengths: Tensor | None,
    out: Tensor,
    log_sum: Tensor,
    scale: float,
) -> tuple[Tensor, ...]:
    grads = tuple(t.new_empty(t.shape) for t in (q, k, v))
    _Problem((q, k, v), key_lengths, scale).backward(grads, grad, out, log_sum)
    return grads


def _windows(qkv: Tensor, window: int) -> _Problem:
    scale = qkv.shape[5] ** -0.5
    return _Problem(qkv.flatten(1, 2).unbind(2), None, scale, qkv.shape[1:3], window)


def window_attention(qkv: Tensor, window: int) -> tuple[Tensor, Tensor]:
    out, log_sum = _windows(qkv, window).forward()
    return out.unflatten(1, qkv.shape[1:3]), log_sum


def window_attention_backward(
    grad: Tensor, qkv: Tensor, out: Tensor, log_sum: Tensor, window: int
) -> Tensor:
    grad_qkv = qkv.new_empty(qkv.shape)
    rows = grad_qkv.flatten(1, 2).unbind(2), grad.flatten(1, 2), out.flatten(1, 2)
    _windows(qkv, window).backward(*rows, log_sum)
    return grad_qkv

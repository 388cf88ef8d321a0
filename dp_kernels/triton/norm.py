"""Launches the normalisation's GPU kernels. Signatures are in `dp_kernels.norm`."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from dp_kernels.triton import norm_kernels as kernels

# No GPU has timed these. A tile gives each of 256 threads two 16-byte loads of 2-byte values.
TILE, WARPS = 4096, 8
PROGRAMS, PARTS = 2048, 128  # about so many programs in all, and at most so many spans a sample


class _Plan(NamedTuple):
    programs: int
    sizes: tuple[int, int, int]
    tiling: kernels.Tiling  # for the passes over the tensor
    reducing: kernels.Tiling  # for those over the groups


@lru_cache(maxsize=1024)
def _plan(shape: torch.Size, groups: int, planar: bool, silu: bool) -> _Plan:
    batch, pixels, channels = (shape[0], shape[2], shape[1]) if planar else shape
    width = next_power_of_2(channels)
    rows = min(next_power_of_2(pixels), 512) if planar else TILE // min(width, 64)
    columns = min(TILE // rows, width)
    blocks = batch * cdiv(channels, columns)
    span = cdiv(pixels, rows * min(cdiv(PROGRAMS, blocks), PARTS)) * rows
    spans, shared = cdiv(pixels, span), (channels, channels // groups, planar, silu)
    tiling = kernels.Tiling(*map(tl.constexpr, (*shared, rows, columns)))
    reducing = kernels.Tiling(*map(tl.constexpr, (*shared, 1, 8)))
    return _Plan(blocks * spans, (pixels, span, spans), tiling, reducing)


def _given(*parameters: Tensor | None) -> tuple[tuple[Any, ...], ...]:
    return tuple((None, 0, 0) if t is None else (t, *(0, *t.stride())[-2:]) for t in parameters)


def group_norm(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *parameters, planar, silu, groups, eps = rest
    x, y = x.contiguous(), x.new_empty(x.shape)
    if not x.numel():
        return y, x.new_zeros(len(x), groups, 2, dtype=torch.float64)
    programs, sizes, tiling, reducing = _plan(x.shape, groups, planar, silu)
    stats = x.new_empty(len(x), groups, 2, dtype=torch.float64)
    partials = x.new_empty(len(x) * sizes[2], 3, tiling.C.value, dtype=torch.float32)
    kernels.norm_fwd_sums[programs,](partials, x, sizes, tiling, num_warps=WARPS)
    kernels.norm_fwd_reduce[len(x) * groups,](stats, partials, eps, sizes, reducing, PARTS)
    kernels.norm_fwd_write[programs,](
        y, x, stats, _given(*parameters), sizes, tiling, num_warps=WARPS
    )
    return y, stats


def group_norm_backward(grad: Tensor, stats: Tensor, x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *parameters, planar, silu = rest
    (batch, groups, _), channels = stats.shape, x.shape[1 if planar else 2]
    grad_x = x.new_empty(x.shape)
    if not x.numel():
        return grad_x, x.new_zeros(4, batch, channels, dtype=torch.float32)
    programs, sizes, tiling, reducing = _plan(x.shape, groups, planar, silu)
    shapes = (4, batch, channels), (batch, groups, 2), (batch * sizes[2], 3, channels)
    grads, lines, partials = (x.new_empty(shape, dtype=torch.float32) for shape in shapes)
    tensors, shared = (grad.contiguous(), x.contiguous()), (stats, _given(*parameters), sizes)
    kernels.norm_bwd_sums[programs,](partials, *tensors, *shared, tiling, num_warps=WARPS)
    kernels.norm_bwd_reduce[batch * groups,](grads, lines, partials, *shared, reducing, PARTS)
    kernels.norm_bwd_write[programs,](grad_x, lines, *tensors, *shared, tiling, num_warps=WARPS)
    return grad_x, grads

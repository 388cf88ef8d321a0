"""Plans the launches of the normalisation's GPU kernels. Signatures are in `dp_kernels.norm`."""

import math
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from dp_kernels.dispatch import Launcher
from dp_kernels.layouts import channels_last
from dp_kernels.triton import norm_kernels as kernels
from dp_kernels.triton.launch import Launch, allocator, densifier
from dp_kernels.triton.tile_tables import tile_sizes

PROGRAMS, PARTS = 2048, 128  # about so many programs in all, and at most so many spans a sample
VECTOR = 8  # values that one load takes, if rows have a multiple of this many


class Config(NamedTuple):
    values: int  # in a tile
    warps: int


class _Problem:
    """How the programs share the tensor `x`, which must not be empty."""

    def __init__(self, x: Tensor, groups: int, planar: bool, silu: bool) -> None:
        (batch, channels), pixels = x.shape[:2], math.prod(x.shape[2:])
        self.like, self.planar, self.silu = x, planar, silu
        values, self.warps = Config(*tile_sizes("norm", x))
        width = next_power_of_2(channels)
        self.rows = min(next_power_of_2(pixels), 512) if planar else values // min(width, 64)
        self.columns = min(values // self.rows, width)
        blocks = batch * cdiv(channels, self.columns)
        span = cdiv(pixels, self.rows * min(cdiv(PROGRAMS, blocks), PARTS)) * self.rows
        self.spans = cdiv(pixels, span)
        self.programs = blocks * self.spans
        self.sizes = batch, channels, groups, pixels, span, self.spans

    def over_tiles(self, kernel: Any, activates: bool = True) -> Launch:
        """A launch of one of the kernels that pass over the tensor."""
        row = self.sizes[3 if self.planar else 1]
        unit = VECTOR if row % VECTOR == 0 else 1
        constants = self.planar, self.silu and activates, self.rows, self.columns, unit
        tiling = kernels.Tiling(*map(tl.constexpr, constants))
        grid = (self.programs,)
        return Launch(kernel, grid, self.like, *self.sizes, tiling, num_warps=self.warps)

    def over_groups(self, kernel: Any) -> Launch:
        batch, _, groups, *_ = self.sizes
        return Launch(kernel, (batch * groups,), self.like, *self.sizes, PARTS)


def _strides(*parameters: Tensor | None) -> tuple[tuple[int, ...], ...]:
    """Per sample and per channel."""
    return tuple((0, 0) if t is None else (0, *t.stride())[-2:] for t in parameters)


def group_norm(x: Tensor, *rest: Any) -> Launcher:
    *parameters, planar, silu, groups, _ = rest
    order, strides = None if planar else channels_last(x.dim()), _strides(*parameters)
    dense, new_y = densifier(x, order), allocator(x, x.shape, order)
    new_stats = allocator(x, (len(x), groups, 2), dtype=torch.float64)
    if not x.numel():
        return lambda *_: (new_y(), new_stats().zero_())
    problem = _Problem(x, groups, planar, silu)
    new_partials = allocator(x, (len(x) * problem.spans * 3 * x.shape[1],), dtype=torch.float32)
    sums = problem.over_tiles(kernels.norm_fwd_sums, activates=False)
    reduce = problem.over_groups(kernels.norm_fwd_reduce)
    write = problem.over_tiles(kernels.norm_fwd_write)

    def launch(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        x, y, stats, partials = dense(x), new_y(), new_stats(), new_partials()
        sums(partials, x)
        reduce(stats, partials, rest[-1])
        write(y, x, stats, (rest[:4], strides))
        return y, stats

    return launch


def group_norm_backward(grad: Tensor, stats: Tensor, x: Tensor, *rest: Any) -> Launcher:
    *parameters, planar, silu = rest
    order, strides = None if planar else channels_last(x.dim()), _strides(*parameters)
    dense_grad, dense_x = densifier(grad, order), densifier(x, order)
    new_grad_x = allocator(x, x.shape, order)
    makers = [None if t is None else allocator(t, t.shape) for t in parameters]
    if not x.numel():
        return lambda *_: [new_grad_x(), *(make().zero_() for make in makers if make)]
    (batch, groups, _), channels = stats.shape, x.shape[1]
    problem = _Problem(x, groups, planar, silu)
    size = batch * (problem.spans * 3 * channels + 2 * groups + 2 * channels)
    new_scratch = allocator(x, (size,), dtype=torch.float32)
    sums = problem.over_tiles(kernels.norm_bwd_sums)
    reduce = problem.over_groups(kernels.norm_bwd_reduce)
    write = problem.over_tiles(kernels.norm_bwd_write)

    def launch(grad: Tensor, stats: Tensor, x: Tensor, *rest: Any) -> list[Tensor]:
        grad, x, stats, given = (
            dense_grad(grad),
            dense_x(x),
            stats.contiguous(),
            (rest[:4], strides),
        )
        grad_x, scratch, grads = new_grad_x(), new_scratch(), tuple([m and m() for m in makers])
        sums(scratch, grad, x, stats, given)
        reduce(grads[2:], scratch, stats, given)
        write(grad_x, grads[:2], scratch, grad, x, stats, given)
        return [grad_x, *[t for t in grads if t is not None]]

    return launch

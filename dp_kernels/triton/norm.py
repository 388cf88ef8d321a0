"""Plans the launches of the Triton group normalisation kernels.

Each public function takes the arguments of the kernel of the same name in `dp_kernels.norm`, and
returns a launcher for all arguments with the same shapes and strides.
"""

import math
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from dp_kernels._core.layouts import channels_last
from dp_kernels.dispatch import Launcher
from dp_kernels.norm import STATISTICS
from dp_kernels.triton import norm_kernels as kernels
from dp_kernels.triton import norm_reduce_kernels as reduce_kernels
from dp_kernels.triton.launch import Launch, allocator, densifier
from dp_kernels.triton.norm_indexing import PARTIALS, TERMS, Tiling
from dp_kernels.tuning.tables import tile_sizes

MAX_SPLITS = 128  # The pixels of one sample are split into at most this many ranges.
VECTOR = 8  # One load reads this many values, if it divides the size of the innermost axis.
# Given no limit, the assembler sets itself a lower one for sm_80, at which a reduction spills.
REDUCE_REGISTERS = 168


class Config(NamedTuple):
    values: int  # The number of values in a tile.
    warps: int
    stages: int  # A program loads this many tiles ahead, less one.
    programs: int  # Pixels are split among programs until there are about this many.


class _Problem:
    """Chooses how the programs divide the tensor `x`, which must not be empty."""

    def __init__(self, x: Tensor, groups: int, channels_first: bool, silu: bool) -> None:
        batch, channels = x.shape[:2]
        pixels = math.prod(x.shape[2:])
        self.like = x
        self.channels_first = channels_first
        self.silu = silu
        values, self.warps, self.stages, programs = Config(*tile_sizes("norm", x))
        width = next_power_of_2(channels)
        if channels_first:
            self.rows = min(next_power_of_2(pixels), 512)
        else:
            self.rows = values // min(width, 64)
        self.innermost = pixels if channels_first else channels  # the size of that axis
        self.columns = min(values // self.rows, width)
        blocks = batch * cdiv(channels, self.columns)
        split_size = cdiv(pixels, self.rows * min(cdiv(programs, blocks), MAX_SPLITS)) * self.rows
        self.splits = cdiv(pixels, split_size)
        self.programs = blocks * self.splits
        self.sizes = batch, channels, groups, pixels, split_size, self.splits

    def over_tiles(self, kernel: Any, activates: bool = True) -> Launch:
        """Returns the launch of a kernel that reads or writes the whole tensor."""
        unit = VECTOR if self.innermost % VECTOR == 0 else 1
        constants = self.channels_first, self.silu and activates, self.rows, self.columns, unit
        tiling = Tiling(*map(tl.constexpr, (*constants, self.stages)))
        grid = (self.programs,)
        return Launch(kernel, grid, self.like, *self.sizes, tiling, num_warps=self.warps)

    def over_groups(self, kernel: Any) -> Launch:
        batch, _, groups, *_ = self.sizes
        return Launch(kernel, (batch * groups,), self.like, *self.sizes, maxnreg=REDUCE_REGISTERS)


def _strides(*parameters: Tensor | None) -> tuple[tuple[int, ...], ...]:
    """Returns the strides of each parameter per sample and per channel."""
    strides: list[tuple[int, ...]] = []
    for parameter in parameters:
        if parameter is None:
            strides.append((0, 0))
        elif parameter.dim() == 1:
            strides.append((0, parameter.stride(0)))
        else:
            strides.append(parameter.stride())
    return tuple(strides)


def group_norm(x: Tensor, input_bias: Tensor | None, *rest: Any) -> Launcher:
    *affine, channels_first, silu, groups, _ = rest
    batch, channels = x.shape[:2]
    order = None if channels_first else channels_last(x.dim())
    strides = _strides(*affine)
    input_bias_strides = _strides(input_bias)
    dense = densifier(x, order)
    new_y = allocator(x, x.shape, order)
    new_stats = allocator(x, (STATISTICS, batch, channels), dtype=torch.float32)
    if not x.numel():
        return lambda *_: (new_y(), new_stats().zero_())
    problem = _Problem(x, groups, channels_first, silu)
    rows = problem.splits * PARTIALS.value
    new_partials = allocator(x, (rows * batch * channels,), dtype=torch.float32)
    sums = problem.over_tiles(kernels.norm_fwd_sums, activates=False)
    reduce = problem.over_groups(reduce_kernels.norm_fwd_reduce)
    write = problem.over_tiles(kernels.norm_fwd_write)

    def launch(x: Tensor, input_bias: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
        x = dense(x)
        y = new_y()
        stats = new_stats()
        partials = new_partials()
        sums(partials, x)
        affine = rest[:4]
        eps = rest[-1]
        reduce(stats, partials, ((input_bias,), input_bias_strides), (affine, strides), eps)
        write(y, x, stats)
        return y, stats

    return launch


def group_norm_backward(grad: Tensor, stats: Tensor, x: Tensor, *rest: Any) -> Launcher:
    *parameters, channels_first, silu, groups = rest
    batch, channels = x.shape[:2]
    order = None if channels_first else channels_last(x.dim())
    strides = _strides(*parameters[1:])
    dense_grad = densifier(grad, order)
    dense_x = densifier(x, order)
    new_grad_x = allocator(x, x.shape, order)
    allocators = [None if t is None else allocator(t, t.shape) for t in parameters]
    if not x.numel():
        return lambda *_: [new_grad_x(), *(make().zero_() for make in allocators if make)]
    problem = _Problem(x, groups, channels_first, silu)
    rows = problem.splits * PARTIALS.value + TERMS.value
    new_partials = allocator(x, (rows * batch * channels,), dtype=torch.float32)
    sums = problem.over_tiles(kernels.norm_bwd_sums)
    reduce = problem.over_groups(reduce_kernels.norm_bwd_reduce)
    write = problem.over_tiles(kernels.norm_bwd_write)

    def launch(grad: Tensor, stats: Tensor, x: Tensor, *rest: Any) -> list[Tensor]:
        grad = dense_grad(grad)
        x = dense_x(x)
        stats = stats.contiguous()
        grad_x = new_grad_x()
        partials = new_partials()
        # Those of input_bias, weight and bias, which are [C], and then of scale and shift.
        grads = tuple([None if make is None else make() for make in allocators])
        affine = rest[1:5]
        sums(partials, grad, x, stats)
        reduce(grads[3:], partials, stats, (affine, strides))
        write(grad_x, grads[:3], partials, grad, x, stats)
        return [grad_x, *[t for t in grads if t is not None]]

    return launch

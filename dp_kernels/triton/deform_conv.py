"""Plans the launches of deformable convolution's GPU kernels. See `dp_kernels.deform_conv`.

Each public function takes a kernel's arguments, and returns a function that launches it on any
arguments with the same layout.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv

from dp_kernels._core.layouts import channels_last, dense_strides
from dp_kernels.dispatch import Launcher
from dp_kernels.triton import deform_conv_kernels as kernels
from dp_kernels.triton.launch import Launch, allocator, block_size, densifier
from dp_kernels.tuning.tables import tile_sizes

IMAGE = channels_last(4)
BY_TAP = 2, 3, 0, 1  # the weight's memory order
WEIGHT_PROGRAMS = 512  # about this many programs each sum a part of the weight's gradient
VECTOR = 16  # bytes. Rows that are not multiples of this take far more registers


class Config(NamedTuple):
    pixels: int  # in one block
    channels: int  # the most input channels in one block
    outputs: int  # the most output channels in one block
    warps: int
    stages: int


class _Blocks:
    """How one kernel cuts a convolution's pixels, channels and outputs into blocks."""

    def __init__(
        self, kernel: Any, input: Tensor, offset: Tensor, weight: Tensor, window: Sequence[int]
    ) -> None:
        config = Config(*tile_sizes(kernel.__name__, input))
        batch, channels, height, width = input.shape
        outputs, group_channels, down, across = weight.shape
        self.taps = down * across
        self.groups = channels // group_channels
        self.offset_groups = offset.shape[1] // (2 * self.taps)
        offset_channels = channels // self.offset_groups
        group_outputs = outputs // self.groups
        run = math.gcd(group_channels, offset_channels)
        if run * input.itemsize % VECTOR:
            config = config._replace(channels=16, outputs=min(config.outputs, 64))
        block_channels = block_size(run, config.channels)
        block_outputs = block_size(group_outputs, config.outputs)
        layer = channels, group_channels, offset_channels, run, outputs, group_outputs
        blocks = config.pixels, block_channels, block_outputs
        self.layer = kernels.Layer(*map(tl.constexpr, (*layer, self.taps, across, *blocks)))
        pixels = offset.shape[2] * offset.shape[3]
        self.sizes = height, width, pixels, offset.shape[3], *window
        self.tiles = batch * cdiv(pixels, config.pixels)
        self.channel_blocks = channels // run * cdiv(run, block_channels)
        self.output_blocks = cdiv(group_outputs, block_outputs)  # of one group
        self.kernel = kernel
        self.like = input
        # Without `maxnreg`, the compiler may spill a few registers in order to fit more programs.
        self.options = {"num_warps": config.warps, "num_stages": config.stages, "maxnreg": 255}

    def launch(self, grid: Sequence[int], strides: Sequence[int], *after: Any) -> Launch:
        """Prepares a launch for a result, or its gradient, that is dense with these strides."""
        flat = strides[0], strides[1], strides[3]
        last = flat, self.sizes, self.layer, *after
        return Launch(self.kernel, grid, self.like, *last, **self.options)


def _source(input: Tensor) -> Callable[..., tuple[Any, ...]]:
    """Returns a function that lays out the three tensors from which the columns are sampled."""
    dense_input = densifier(input, IMAGE)
    return lambda input, offset, mask: (
        dense_input(input),
        offset.contiguous(),
        None if mask is None else mask.contiguous(),
    )


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    window: list[int],
    planar: bool,
) -> Launcher:
    shape = input.shape[0], weight.shape[0], *offset.shape[2:]
    order = None if planar else IMAGE
    blocks = _Blocks(kernels.conv_fwd, input, offset, weight, window)
    grid = blocks.tiles, blocks.groups * blocks.output_blocks
    convolve = blocks.launch(grid, dense_strides(shape, order))
    new_result = allocator(input, shape, order)
    source_of = _source(input)
    by_tap = densifier(weight, BY_TAP)

    def launch(
        input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, mask: Any, *_: Any
    ) -> Tensor:
        result = new_result()
        dense_bias = None if bias is None else bias.contiguous()
        convolve(result, source_of(input, offset, mask), by_tap(weight), dense_bias)
        return result

    return launch


def _input_gradients(
    strides: Sequence[int],
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    window: list[int],
    planar: bool,
) -> Callable[..., tuple[Tensor, Tensor, Tensor]]:
    """Returns a function from the result's gradient, the source and the weight to three others."""
    blocks = _Blocks(kernels.conv_bwd_inputs, input, offset, weight, window)
    grid = blocks.tiles * blocks.taps, blocks.offset_groups
    add_floats, find_largest, add_integers = (
        blocks.launch(grid, strides, way)
        for way in (kernels.FLOATS, kernels.LARGEST, kernels.INTEGERS)
    )
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    most_terms = blocks.taps * offset.shape[2] * offset.shape[3]
    unit = 2.0 ** (62 - most_terms.bit_length())  # what the largest term becomes
    new_floats = allocator(input, input.shape, IMAGE, torch.float32)
    new_integers = allocator(input, input.shape, IMAGE, torch.int64)
    new_grad_input = allocator(input, input.shape, None if planar else IMAGE)
    new_grad_offset = allocator(offset, offset.shape)
    new_grad_mask = allocator(offset, (len(offset), offset.shape[1] // 2, *offset.shape[2:]))
    by_tap = densifier(weight, BY_TAP)
    needs_copy = planar or input.dtype != torch.float32

    def launch(
        grad: Tensor, source: tuple[Any, ...], weight: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        grad_offset = new_grad_offset()
        grad_mask = new_grad_mask()
        rest = grad_offset, grad_mask, grad, source, by_tap(weight)
        floats = new_floats().zero_()
        if is_deterministic:
            integers = new_integers().zero_()
            find_largest((floats.view(torch.int32),), *rest)
            add_integers((floats.view(torch.int32), integers, unit), *rest)
            floats *= integers.float() / unit
        else:
            add_floats((floats,), *rest)
        return new_grad_input().copy_(floats) if needs_copy else floats, grad_offset, grad_mask

    return launch


def _weight_gradient(
    strides: Sequence[int], input: Tensor, offset: Tensor, weight: Tensor, window: list[int]
) -> Callable[..., Tensor]:
    """Returns a function from the result's gradient and the source to the weight's gradient."""
    blocks = _Blocks(kernels.conv_bwd_weight, input, offset, weight, window)
    grid = blocks.channel_blocks * blocks.taps, blocks.output_blocks
    tiles = blocks.tiles
    shares = min(tiles, max(WEIGHT_PROGRAMS // max(math.prod(grid), 1), 1))
    accumulate = blocks.launch((*grid, shares), strides)
    order = 0, *(axis + 1 for axis in BY_TAP)
    new_partials = allocator(weight, (shares, *weight.shape), order, torch.float32)
    new_grad_weight = allocator(weight, weight.shape)

    def launch(grad: Tensor, source: tuple[Any, ...]) -> Tensor:
        partials = new_partials()
        accumulate(partials, grad, source, tiles)
        return new_grad_weight().copy_(partials.sum(dim=0))

    return launch


def deform_conv2d_backward(
    grad: Tensor,
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    window: list[int],
    planar: bool,
    wants_inputs: bool,
    wants_weight: bool,
) -> Launcher:
    dense_grad = densifier(grad, IMAGE)
    strides = dense_strides(grad.shape, IMAGE)
    source_of = _source(input)
    input_gradients = _input_gradients(strides, input, offset, weight, window, planar)
    weight_gradient = _weight_gradient(strides, input, offset, weight, window)

    def launch(
        grad: Tensor, input: Tensor, offset: Tensor, weight: Tensor, mask: Any, *_: Any
    ) -> tuple[Tensor, ...]:
        grad = dense_grad(grad)
        source = source_of(input, offset, mask)
        grad_weight = weight_gradient(grad, source) if wants_weight else weight.new_empty(0)
        if wants_inputs:
            return *input_gradients(grad, source, weight), grad_weight
        return input.new_empty(0), offset.new_empty(0), offset.new_empty(0), grad_weight

    return launch

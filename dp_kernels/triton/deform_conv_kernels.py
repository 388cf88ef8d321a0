"""Deformable convolution as matrix products whose columns of samples never leave the chip.

Images have their channels last, and the weight is ``[K, O, C / groups]``. A row is one pixel of one
sample. The rules of sampling are those of csrc/deformable/sample.h.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

FAR = tl.constexpr(2.0**24)  # an offset that leaves every image

# How `conv_bwd_inputs` adds to the input's gradient. Atomic additions of floats depend on their
# order, and those of integers do not. So deterministic mode finds the largest term of each sum in
# one pass, and adds the terms as integers in a second, in a unit that suits that largest term.
FLOATS = tl.constexpr(0)
LARGEST = tl.constexpr(1)
INTEGERS = tl.constexpr(2)


class Layer(NamedTuple):
    """A kernel's compile-time sizes."""

    C: Any  # the number of input channels
    GROUP_CHANNELS: Any  # those in one group of weights
    OFFSET_CHANNELS: Any  # and in one group of offsets
    RUN: Any  # and in a run, which lies within one group of each kind
    OUTPUTS: Any  # the number of output channels
    GROUP_OUTPUTS: Any
    TAPS: Any
    TAPS_X: Any
    BLOCK_PIXELS: Any
    BLOCK_CHANNELS: Any  # a run has whole blocks of these, of which the last may be partly empty
    BLOCK_OUTPUTS: Any


@triton.jit
def _pixel_tile(tile: tl.tensor, sizes: tl.tuple, L: Layer) -> tl.tuple:
    """Returns a tile's sample as an int64, its output pixels, and which of those exist."""
    pixels = sizes[2]
    tiles = (pixels + L.BLOCK_PIXELS - 1) // L.BLOCK_PIXELS
    pixel = tile % tiles * L.BLOCK_PIXELS + tl.arange(0, L.BLOCK_PIXELS)
    return (tile // tiles).to(tl.int64), pixel, pixel < pixels


@triton.jit
def _channel_block(index: tl.tensor, L: Layer) -> tl.tuple:
    """Returns the first channel of a block's run, the block's channels, and which of them exist."""
    BLOCKS: tl.constexpr = (L.RUN + L.BLOCK_CHANNELS - 1) // L.BLOCK_CHANNELS
    start = index // BLOCKS * L.RUN
    in_run = index % BLOCKS * L.BLOCK_CHANNELS + tl.arange(0, L.BLOCK_CHANNELS)
    return start, start + in_run, in_run < L.RUN


@triton.jit
def _tap_of_block(step: tl.tensor, L: Layer) -> tl.tuple:
    """Returns a tap and a block. Taps come innermost, since they read nearly the same pixels."""
    return step % L.TAPS, _channel_block(step // L.TAPS, L)


@triton.jit
def _shifted(start: tl.tensor, offset: tl.tensor) -> tl.tuple:
    """Returns the pixel at or before `start` + `offset`, and the fraction beyond it."""
    near = tl.where(tl.abs(offset) < FAR, offset, FAR)
    whole = tl.floor(near)
    return start + whole.to(tl.int32), near - whole


@triton.jit
def _plane(b: tl.tensor, channel: tl.tensor, tap: tl.tensor, L: Layer) -> tl.tensor:
    """Returns the plane of the mask for a tap of a channel. The offset has two for each."""
    return (b * (L.C // L.OFFSET_CHANNELS) + channel // L.OFFSET_CHANNELS) * L.TAPS + tap


@triton.jit
def _locate(
    source: tl.tuple, sizes: tl.tuple, tile: tl.tuple, channel: tl.tensor, tap: tl.tensor, L: Layer
) -> tl.tuple:
    """Returns each sample's upper left pixel (y, x), its fractions beyond that, and its mask."""
    _, offset, mask = source
    _, _, pixels, across, stride_y, stride_x, padding_y, padding_x, dilation_y, dilation_x = sizes
    b, pixel, exists = tile
    plane = _plane(b, channel, tap, L)
    dy = tl.load(offset + 2 * plane * pixels + pixel, exists, FAR)
    dx = tl.load(offset + (2 * plane + 1) * pixels + pixel, exists, FAR)
    y, down = _shifted(pixel // across * stride_y - padding_y + tap // L.TAPS_X * dilation_y, dy)
    x, right = _shifted(pixel % across * stride_x - padding_x + tap % L.TAPS_X * dilation_x, dx)
    scale = tl.full(pixel.shape, 1.0, tl.float32)
    if mask is not None:
        scale = tl.load(mask + plane * pixels + pixel, exists, 0.0)
    return y, x, down, right, scale


@triton.jit
def _corner(
    sizes: tl.tuple, b: tl.tensor, sample: tl.tuple, block: tl.tuple, corner: tl.tensor, L: Layer
) -> tl.tuple:
    """Returns the offsets of a block at one corner pixel, which exist, and its two shares."""
    height = sizes[0]
    width = sizes[1]
    top, left, down, right, _ = sample
    _, channels, has_channel = block
    y = top + corner // 2
    x = left + corner % 2
    is_inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    row = b * height * width + (y * width + x)
    share_y = tl.where(corner // 2 == 1, down, 1 - down)
    share_x = tl.where(corner % 2 == 1, right, 1 - right)
    at = row[:, None] * L.C + channels[None, :]
    return at, is_inside[:, None] & has_channel[None, :], share_y, share_x


@triton.jit
def _columns(
    source: tl.tuple, sizes: tl.tuple, tile: tl.tuple, block: tl.tuple, tap: tl.tensor, L: Layer
) -> tl.tensor:
    """Returns one tap's samples ``[pixels, channels]``, in the dtype of the input."""
    image = source[0]
    sample = _locate(source, sizes, tile, block[0], tap, L)
    total = tl.zeros((L.BLOCK_PIXELS, L.BLOCK_CHANNELS), tl.float32)
    for corner in tl.static_range(4):
        at, exists, share_y, share_x = _corner(sizes, tile[0], sample, block, corner, L)
        values = tl.load(image + at, exists, 0.0).to(tl.float32)
        total += values * (share_y * share_x * sample[4])[:, None]
    return total.to(image.dtype.element_ty)


@triton.jit
def _output_block(group: tl.tensor, index: tl.tensor, L: Layer) -> tl.tuple:
    """Returns a block of a group's output channels, and which of them exist."""
    in_group = index * L.BLOCK_OUTPUTS + tl.arange(0, L.BLOCK_OUTPUTS)
    return group * L.GROUP_OUTPUTS + in_group, in_group < L.GROUP_OUTPUTS


@triton.jit
def _weight_block(tap: tl.tensor, outputs: tl.tuple, block: tl.tuple, L: Layer) -> tl.tuple:
    """Returns the offsets ``[outputs, channels]`` of a block of the weight, and which exist."""
    start, channels, has_channel = block
    in_group = channels - start // L.GROUP_CHANNELS * L.GROUP_CHANNELS
    rows = (tap * L.OUTPUTS + outputs[0]).to(tl.int64)
    at = rows[:, None] * L.GROUP_CHANNELS + in_group[None, :]
    return at, outputs[1][:, None] & has_channel[None, :]


@triton.jit
def _result_block(strides: tl.tuple, tile: tl.tuple, outputs: tl.tuple) -> tl.tuple:
    """Returns the offsets ``[pixels, outputs]`` of a block of the result, and which exist."""
    b, pixel, exists = tile
    rows = b * strides[0] + pixel.to(tl.int64) * strides[2]
    at = rows[:, None] + (outputs[0].to(tl.int64) * strides[1])[None, :]
    return at, exists[:, None] & outputs[1][None, :]


@triton.jit
def _add_product(total: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """A product of float32 is three TF32 products of high and low parts, on tensor cores too."""
    return tl.dot(a, b, total, input_precision="tf32x3")


@triton.jit
def conv_fwd(
    result: tl.tensor,
    source: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    strides: tl.tuple,
    sizes: tl.tuple,
    L: Layer,
) -> None:
    """A program computes a block of one group's outputs in a tile of pixels."""
    OUTPUT_BLOCKS: tl.constexpr = (L.GROUP_OUTPUTS + L.BLOCK_OUTPUTS - 1) // L.BLOCK_OUTPUTS
    PER_RUN: tl.constexpr = (L.RUN + L.BLOCK_CHANNELS - 1) // L.BLOCK_CHANNELS
    BLOCKS: tl.constexpr = L.GROUP_CHANNELS // L.RUN * PER_RUN
    tile = _pixel_tile(tl.program_id(0), sizes, L)
    group = tl.program_id(1) // OUTPUT_BLOCKS
    outputs = _output_block(group, tl.program_id(1) % OUTPUT_BLOCKS, L)
    total = tl.zeros((L.BLOCK_PIXELS, L.BLOCK_OUTPUTS), tl.float32)
    for step in range(BLOCKS * L.TAPS):
        tap, block = _tap_of_block(group * BLOCKS * L.TAPS + step, L)
        at, exists = _weight_block(tap, outputs, block, L)
        matrix = tl.trans(tl.load(weight + at, exists, 0.0))
        total = _add_product(total, _columns(source, sizes, tile, block, tap, L), matrix)
    if bias is not None:
        total += tl.load(bias + outputs[0], outputs[1], 0.0).to(tl.float32)[None, :]
    places, is_stored = _result_block(strides, tile, outputs)
    tl.store(result + places, total.to(result.dtype.element_ty), is_stored)


@triton.jit
def _add_terms(
    sums: tl.tuple, at: tl.tensor, exists: tl.tensor, terms: tl.tensor, PASS: tl.constexpr
) -> None:
    """`sums` has the floats, or the largest terms, the integers and what the largest becomes."""
    if PASS == FLOATS:
        tl.atomic_add(sums[0] + at, terms, exists, sem="relaxed")
    elif PASS == LARGEST:  # Magnitudes are in the order of their bits, and NaN is above them all.
        bits = terms.to(tl.int32, bitcast=True) & 0x7FFFFFFF
        tl.atomic_max(sums[0] + at, bits, exists, sem="relaxed")
    else:
        largest = tl.load(sums[0] + at, exists, 0).to(tl.float32, bitcast=True)
        is_counted = exists & (largest > 0) & (largest < float("inf"))
        share = tl.where(is_counted, terms, 0.0) / tl.where(is_counted, largest, 1.0)
        tl.atomic_add(sums[1] + at, (share * sums[2]).to(tl.int64), is_counted, sem="relaxed")


@triton.jit
def conv_bwd_inputs(
    sums: tl.tuple,
    grad_offset: tl.tensor,
    grad_mask: tl.tensor,
    grad: tl.tensor,
    source: tl.tuple,
    weight: tl.tensor,
    strides: tl.tuple,
    sizes: tl.tuple,
    L: Layer,
    PASS: tl.constexpr,
) -> None:
    """A program takes one tap of one group of offsets in a tile of pixels."""
    OUTPUT_BLOCKS: tl.constexpr = (L.GROUP_OUTPUTS + L.BLOCK_OUTPUTS - 1) // L.BLOCK_OUTPUTS
    PER_RUN: tl.constexpr = (L.RUN + L.BLOCK_CHANNELS - 1) // L.BLOCK_CHANNELS
    BLOCKS: tl.constexpr = L.OFFSET_CHANNELS // L.RUN * PER_RUN
    tap = tl.program_id(0) % L.TAPS
    tile = _pixel_tile(tl.program_id(0) // L.TAPS, sizes, L)
    b, pixel, has_pixel = tile
    first_channel = tl.program_id(1) * L.OFFSET_CHANNELS
    sample = _locate(source, sizes, tile, first_channel, tap, L)
    scale = sample[4]
    value = tl.zeros((L.BLOCK_PIXELS,), tl.float32)
    slope_y = tl.zeros((L.BLOCK_PIXELS,), tl.float32)
    slope_x = tl.zeros((L.BLOCK_PIXELS,), tl.float32)
    for index in range(BLOCKS):
        block = _channel_block(tl.program_id(1) * BLOCKS + index, L)
        columns = tl.zeros((L.BLOCK_PIXELS, L.BLOCK_CHANNELS), tl.float32)  # their gradient
        for part in range(OUTPUT_BLOCKS):
            outputs = _output_block(block[0] // L.GROUP_CHANNELS, part, L)
            places, has_result = _result_block(strides, tile, outputs)
            entries, has_entry = _weight_block(tap, outputs, block, L)
            upstream = tl.load(grad + places, has_result, 0.0)
            columns = _add_product(columns, upstream, tl.load(weight + entries, has_entry, 0.0))
        for corner in range(4):  # Unrolled, this would spill registers.
            at, exists, share_y, share_x = _corner(sizes, b, sample, block, corner, L)
            _add_terms(sums, at, exists, columns * (share_y * share_x * scale)[:, None], PASS)
            dots = tl.sum(columns * tl.load(source[0] + at, exists, 0.0).to(tl.float32), axis=1)
            value += dots * share_y * share_x
            slope_y += dots * share_x * (2 * (corner // 2) - 1)
            slope_x += dots * share_y * (2 * (corner % 2) - 1)
    if PASS != INTEGERS:
        pixels = sizes[2]
        plane = _plane(b, first_channel, tap, L)
        tl.store(grad_offset + 2 * plane * pixels + pixel, slope_y * scale, has_pixel)
        tl.store(grad_offset + (2 * plane + 1) * pixels + pixel, slope_x * scale, has_pixel)
        tl.store(grad_mask + plane * pixels + pixel, value, has_pixel)


@triton.jit
def conv_bwd_weight(
    partials: tl.tensor,
    grad: tl.tensor,
    source: tl.tuple,
    tiles: int,
    strides: tl.tuple,
    sizes: tl.tuple,
    L: Layer,
) -> None:
    """A program sums one block of one tap's weights over a share of the tiles."""
    tap, block = _tap_of_block(tl.program_id(0), L)
    outputs = _output_block(block[0] // L.GROUP_CHANNELS, tl.program_id(1), L)
    share = tl.program_id(2)
    total = tl.zeros((L.BLOCK_OUTPUTS, L.BLOCK_CHANNELS), tl.float32)
    for index in range(share, tiles, tl.num_programs(2)):
        tile = _pixel_tile(index, sizes, L)
        places, has_result = _result_block(strides, tile, outputs)
        upstream = tl.trans(tl.load(grad + places, has_result, 0.0))
        total = _add_product(total, upstream, _columns(source, sizes, tile, block, tap, L))
    at, exists = _weight_block(share * L.TAPS + tap, outputs, block, L)
    tl.store(partials + at, total, exists)

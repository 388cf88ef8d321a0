"""The Triton kernels of group normalisation that pass over the whole tensor.

The forward and the backward each take three kernels. The first reads the tensor and writes partial
sums for each channel, the second reduces those by group, and the third reads the tensor again to
write the result. The third runs in reverse order, so it starts with what the cache still holds.

The second kernels are in norm_reduce_kernels.py. They fold all the parameters into three
coefficients for each channel, so the kernels here read no parameter and have few variants.
csrc/norm/norm.h holds the same mathematics for the CPU.
"""

import triton
import triton.language as tl

from dp_kernels.triton.norm_indexing import (
    CENTER,
    GAIN,
    GRAD_BIAS,
    GRAD_INPUT_BIAS,
    GRAD_WEIGHT,
    INTERCEPT,
    OFFSET,
    PIVOTS,
    PRODUCTS,
    SLOPE,
    SUMS,
    Sizes,
    Tiling,
    aligned,
    load_row,
    locate_program,
    locate_tile,
    partials_row,
    store_if_given,
    table_row,
    terms_after,
)

_kernel = triton.jit(do_not_specialize=Sizes._fields)


@triton.jit
def _coefficients(stats: tl.tensor, b: tl.tensor, channels: tl.tensor, S: Sizes) -> tl.tuple:
    """Returns the terms of z = (x - center)·gain + offset, each of shape ``[1, CHANNELS]``."""
    center = load_row(stats, CENTER, b, channels, S)
    gain = load_row(stats, GAIN, b, channels, S)
    offset = load_row(stats, OFFSET, b, channels, S)
    return center[None, :], gain[None, :], offset[None, :]


@triton.jit
def _centered_and_grad(
    x: tl.tensor, grad_y: tl.tensor, tile: tl.tuple, coefficients: tl.tuple, T: Tiling
) -> tl.tuple:
    """Returns x - center and the gradient of z. Both are zero outside the tensor."""
    offsets, mask = tile
    center, gain, offset = coefficients
    centered = tl.where(mask, tl.load(x + offsets, mask, 0.0).to(tl.float32) - center, 0.0)
    grad = tl.load(grad_y + offsets, mask, 0.0).to(tl.float32)
    if T.SILU:
        z = centered * gain + offset
        s = tl.sigmoid(z)
        grad *= s * (1 + z * (1 - s))
    return centered, grad


@_kernel
def norm_fwd_sums(
    partials: tl.tensor,
    x: tl.tensor,
    B: int,
    C: int,
    groups: int,
    pixels: int,
    split_size: int,
    splits: int,
    T: Tiling,
) -> None:
    """Sums each channel about the mean of its first tile, so that a large mean does not cancel."""
    S = aligned(Sizes(B, C, groups, pixels, split_size, splits), T)
    b, part, first, last, channels = locate_program(tl.program_id(0), S, T)
    offsets, mask = locate_tile(b, first, channels, S, T)
    pivot = tl.sum(tl.load(x + offsets, mask, 0.0).to(tl.float32), axis=0)
    pivot /= tl.minimum(last - first, T.PIXELS)
    sums = tl.zeros(mask.shape, tl.float32)
    squares = tl.zeros(mask.shape, tl.float32)
    for step in tl.range(tl.cdiv(last - first, T.PIXELS), num_stages=T.STAGES):
        at, inside = locate_tile(b, first + step * T.PIXELS, channels, S, T)
        d = tl.where(inside, tl.load(x + at, inside, 0.0).to(tl.float32) - pivot[None, :], 0.0)
        sums += d
        squares += d * d
    exists = channels < S.C
    tl.store(partials_row(partials, SUMS, b, part, S) + channels, tl.sum(sums, 0), exists)
    tl.store(partials_row(partials, PRODUCTS, b, part, S) + channels, tl.sum(squares, 0), exists)
    tl.store(partials_row(partials, PIVOTS, b, part, S) + channels, pivot, exists)


@_kernel
def norm_fwd_write(
    y: tl.tensor,
    x: tl.tensor,
    stats: tl.tensor,
    B: int,
    C: int,
    groups: int,
    pixels: int,
    split_size: int,
    splits: int,
    T: Tiling,
) -> None:
    S = aligned(Sizes(B, C, groups, pixels, split_size, splits), T)
    b, _, first, last, channels = locate_program(tl.num_programs(0) - 1 - tl.program_id(0), S, T)
    center, gain, offset = _coefficients(stats, b, channels, S)
    for step in tl.range(tl.cdiv(last - first, T.PIXELS), num_stages=T.STAGES):
        offsets, mask = locate_tile(b, first + step * T.PIXELS, channels, S, T)
        z = (tl.load(x + offsets, mask, 0.0).to(tl.float32) - center) * gain + offset
        if T.SILU:
            z *= tl.sigmoid(z)
        tl.store(y + offsets, z.to(y.dtype.element_ty), mask)


@_kernel
def norm_bwd_sums(
    partials: tl.tensor,
    grad_y: tl.tensor,
    x: tl.tensor,
    stats: tl.tensor,
    B: int,
    C: int,
    groups: int,
    pixels: int,
    split_size: int,
    splits: int,
    T: Tiling,
) -> None:
    """Sums the gradient of z, and its product with x - center."""
    S = aligned(Sizes(B, C, groups, pixels, split_size, splits), T)
    b, part, first, last, channels = locate_program(tl.program_id(0), S, T)
    coefficients = _coefficients(stats, b, channels, S)
    sums = tl.zeros((T.PIXELS, T.CHANNELS), tl.float32)
    products = tl.zeros((T.PIXELS, T.CHANNELS), tl.float32)
    for step in tl.range(tl.cdiv(last - first, T.PIXELS), num_stages=T.STAGES):
        tile = locate_tile(b, first + step * T.PIXELS, channels, S, T)
        centered, grad = _centered_and_grad(x, grad_y, tile, coefficients, T)
        sums += grad
        products += grad * centered
    exists = channels < S.C
    tl.store(partials_row(partials, SUMS, b, part, S) + channels, tl.sum(sums, 0), exists)
    tl.store(partials_row(partials, PRODUCTS, b, part, S) + channels, tl.sum(products, 0), exists)


@triton.jit
def _sum_over_samples(
    target: tl.tensor, terms: tl.tensor, ROW: tl.constexpr, channels: tl.tensor, S: Sizes
) -> None:
    """Sums these channels of a row of `terms`, eight samples at a time."""
    if target is not None:
        total = tl.zeros((8, channels.shape[0]), tl.float32)
        for first in range(0, S.B, 8):
            samples = (first + tl.arange(0, 8))[:, None]
            mask = (samples < S.B) & (channels < S.C)[None, :]
            total += tl.load(table_row(terms, ROW, samples, S) + channels[None, :], mask, 0.0)
        store_if_given(target, channels, tl.sum(total, axis=0), channels < S.C)


@_kernel
def norm_bwd_write(
    grad_x: tl.tensor,
    grad_parameters: tl.tuple,
    partials: tl.tensor,
    grad_y: tl.tensor,
    x: tl.tensor,
    stats: tl.tensor,
    B: int,
    C: int,
    groups: int,
    pixels: int,
    split_size: int,
    splits: int,
    T: Tiling,
) -> None:
    """Writes the gradient of x. The first programs also sum those of the ``[C]`` parameters."""
    S = aligned(Sizes(B, C, groups, pixels, split_size, splits), T)
    b, part, first, last, channels = locate_program(tl.num_programs(0) - 1 - tl.program_id(0), S, T)
    terms = terms_after(partials, S)
    if (b == B - 1) & (part == splits - 1):
        _sum_over_samples(grad_parameters[0], terms, GRAD_INPUT_BIAS, channels, S)
        _sum_over_samples(grad_parameters[1], terms, GRAD_WEIGHT, channels, S)
        _sum_over_samples(grad_parameters[2], terms, GRAD_BIAS, channels, S)
    coefficients = _coefficients(stats, b, channels, S)
    slope = load_row(terms, SLOPE, b, channels, S)
    intercept = load_row(terms, INTERCEPT, b, channels, S)
    for step in tl.range(tl.cdiv(last - first, T.PIXELS), num_stages=T.STAGES):
        tile = locate_tile(b, first + step * T.PIXELS, channels, S, T)
        centered, grad = _centered_and_grad(x, grad_y, tile, coefficients, T)
        grad = grad * coefficients[1] + (centered * slope[None, :] + intercept[None, :])
        tl.store(grad_x + tile[0], grad.to(grad_x.dtype.element_ty), tile[1])

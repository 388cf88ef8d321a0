"""Triton kernels for group normalisation, fused with a scale, a shift and SiLU.

The forward and the backward each take three kernels. The first reads the tensor and writes partial
sums for each channel, the second reduces those by group, and the third reads the tensor again to
write the result. The third runs in reverse order, so it starts with what the cache still holds.

The pixels of a sample are divided into `splits` ranges of `split_size`, and a program handles one
range for one block of channels. No tensor size is a compile-time constant, so one variant of each
kernel serves all layers of a network. csrc/norm/norm.h holds the same mathematics for the CPU.

`affine` is a pair: the weight, bias, scale and shift, each of which may be None, and their strides.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

GROUP_CHANNELS = tl.constexpr(8)  # A group is reduced this many channels at a time.

_kernel = triton.jit(do_not_specialize=["B", "C", "groups", "pixels", "split_size", "splits"])


class Tiling(NamedTuple):
    """The options and the tile shape for which a kernel is compiled."""

    CHANNELS_FIRST: Any
    SILU: Any
    PIXELS: Any  # A tile has PIXELS x CHANNELS values.
    CHANNELS: Any
    ALIGNMENT: Any  # The size of the innermost axis is a multiple of this.
    STAGES: Any


class Sizes(NamedTuple):
    B: Any
    C: Any
    groups: Any
    pixels: Any
    split_size: Any
    splits: Any


@triton.jit
def _aligned(S: Sizes, T: Tiling) -> Sizes:
    """Returns the same sizes, in a form that shows the compiler where it can load vectors."""
    C, pixels = S.C, S.pixels
    if T.CHANNELS_FIRST:
        pixels = pixels // T.ALIGNMENT * T.ALIGNMENT
    else:
        C = C // T.ALIGNMENT * T.ALIGNMENT
    return Sizes(S.B, C, S.groups, pixels, S.split_size // T.PIXELS * T.PIXELS, S.splits)


@triton.jit
def _locate_program(program: tl.tensor, S: Sizes, T: Tiling) -> tl.tuple:
    """Returns a program's sample, its split, the start and end of its pixels, and its channels."""
    blocks = (S.C + T.CHANNELS - 1) // T.CHANNELS
    b, part = (program // blocks // S.splits).to(tl.int64), program // blocks % S.splits
    first, channels = part * S.split_size, program % blocks * T.CHANNELS + tl.arange(0, T.CHANNELS)
    return b, part, first, tl.minimum(first + S.split_size, S.pixels), channels


@triton.jit
def _tile(b: tl.tensor, first: tl.tensor, channels: tl.tensor, S: Sizes, T: Tiling) -> tl.tuple:
    """Returns the offsets and the mask of the ``[PIXELS, CHANNELS]`` tile at this pixel."""
    rows, columns = (first + tl.arange(0, T.PIXELS))[:, None], channels[None, :]
    if T.CHANNELS_FIRST:
        offsets = (b * S.C + columns) * S.pixels + rows
    else:
        offsets = (b * S.pixels + rows) * S.C + columns
    return offsets, (rows < S.pixels) & (columns < S.C)


@triton.jit
def _parameter(
    affine: tl.tuple, K: tl.constexpr, b: tl.tensor, channels: tl.tensor, S: Sizes
) -> tl.tensor:
    """Loads parameter K. A weight that is None counts as one, and any other as zero."""
    values = tl.full(channels.shape, 1 if K == 0 else 0, tl.float32)
    if affine[0][K] is not None:
        at = affine[0][K] + b * affine[1][K][0] + channels.to(tl.int64) * affine[1][K][1]
        values = tl.load(at, channels < S.C, 0.0).to(tl.float32)
    return values


@triton.jit
def _parameters(affine: tl.tuple, b: tl.tensor, channels: tl.tensor, S: Sizes) -> tl.tuple:
    """Returns the weight, the bias, 1 + scale and the shift for these channels."""
    weight, bias = _parameter(affine, 0, b, channels, S), _parameter(affine, 1, b, channels, S)
    scale_plus_one = 1 + _parameter(affine, 2, b, channels, S)
    return weight, bias, scale_plus_one, _parameter(affine, 3, b, channels, S)


@triton.jit
def _pair_of(pairs: tl.tensor, b: tl.tensor, channels: tl.tensor, S: Sizes) -> tl.tuple:
    """Loads the two values that `pairs` ``[B, groups, 2]`` has for each channel's group."""
    at = pairs + (b * S.groups + channels // (S.C // S.groups)) * 2
    return tl.load(at, channels < S.C, 0.0), tl.load(at + 1, channels < S.C, 0.0)


@triton.jit
def _statistics(stats: tl.tensor, b: tl.tensor, channels: tl.tensor, S: Sizes) -> tl.tuple:
    """Returns the mean as a float32, its rounding error, and 1 / the standard deviation."""
    mean, rstd = _pair_of(stats, b, channels, S)
    center = mean.to(tl.float32)
    return center, (mean - center.to(tl.float64)).to(tl.float32), rstd.to(tl.float32)


@triton.jit
def _coefficients(
    stats: tl.tensor, affine: tl.tuple, b: tl.tensor, channels: tl.tensor, S: Sizes
) -> tl.tuple:
    """Returns the terms of z = (x - center)·gain + offset, each of shape ``[1, CHANNELS]``."""
    center, mean_error, rstd = _statistics(stats, b, channels, S)
    weight, bias, scale_plus_one, shift = _parameters(affine, b, channels, S)
    gain = rstd * weight * scale_plus_one
    return (
        center[None, :],
        gain[None, :],
        (bias * scale_plus_one + shift - mean_error * gain)[None, :],
    )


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


@triton.jit
def _store_partials(
    partials: tl.tensor, row: tl.tensor, channels: tl.tensor, values: tl.tuple, S: Sizes
) -> None:
    """Stores up to three values for each channel in `partials`, which is ``[B·splits, 3, C]``."""
    for k in tl.static_range(len(values)):
        tl.store(partials + (row * 3 + k) * S.C + channels, values[k], channels < S.C)


@triton.jit
def _load_partials(
    partials: tl.tensor,
    k: int,
    b: tl.tensor,
    parts: tl.tensor,
    channels: tl.tensor,
    end: tl.tensor,
    S: Sizes,
) -> tl.tensor:
    """Loads partial sum k as a float64 ``[parts, channels]``, with zeros from channel `end` on."""
    at = partials + ((b * S.splits + parts[:, None]) * 3 + k) * S.C + channels[None, :]
    return tl.load(at, (parts < S.splits)[:, None] & (channels < end)[None, :], 0.0).to(tl.float64)


@triton.jit
def _locate_group(S: Sizes) -> tl.tuple:
    """Returns this program's index in ``[B·groups]``, its sample and its range of channels."""
    group, width = tl.program_id(0).to(tl.int64), S.C // S.groups
    start = tl.program_id(0) % S.groups * width
    return group, group // S.groups, start, start + width


@triton.jit
def _after_partials(scratch: tl.tensor, S: Sizes) -> tl.tuple:
    """Returns the two arrays that follow the partial sums in the backward's `scratch`.

    The first, ``[B, groups, 2]``, is the slope and intercept that a group's sums add to the
    gradient of x. The second, ``[B, 2, C]``, is each sample's gradient of the weight and the bias.
    """
    group_terms = scratch + S.B.to(tl.int64) * S.splits * 3 * S.C
    return group_terms, group_terms + S.B.to(tl.int64) * S.groups * 2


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
    S = _aligned(Sizes(B, C, groups, pixels, split_size, splits), T)
    b, part, first, last, channels = _locate_program(tl.program_id(0), S, T)
    offsets, mask = _tile(b, first, channels, S, T)
    pivot = tl.sum(tl.load(x + offsets, mask, 0.0).to(tl.float32), axis=0)
    pivot /= tl.minimum(last - first, T.PIXELS)
    sums, squares = tl.zeros(mask.shape, tl.float32), tl.zeros(mask.shape, tl.float32)
    for step in tl.range(tl.cdiv(last - first, T.PIXELS), num_stages=T.STAGES):
        at, inside = _tile(b, first + step * T.PIXELS, channels, S, T)
        d = tl.where(inside, tl.load(x + at, inside, 0.0).to(tl.float32) - pivot[None, :], 0.0)
        sums += d
        squares += d * d
    values = tl.sum(sums, axis=0), tl.sum(squares, axis=0), pivot
    _store_partials(partials, b * splits + part, channels, values, S)


@_kernel
def norm_fwd_reduce(
    stats: tl.tensor,
    partials: tl.tensor,
    eps: float,
    B: int,
    C: int,
    groups: int,
    pixels: int,
    split_size: int,
    splits: int,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """Merges the partial sums of one group in float64, after shifting them to a common pivot."""
    S, parts = Sizes(B, C, groups, pixels, split_size, splits), tl.arange(0, MAX_SPLITS)
    group, b, start, end = _locate_group(S)
    origin = tl.load(partials + (b * splits * 3 + 2) * C + start).to(tl.float64)
    counts = tl.minimum(tl.maximum(pixels - parts.to(tl.int64) * split_size, 0), split_size).to(
        tl.float64
    )
    sums = tl.zeros((MAX_SPLITS, GROUP_CHANNELS), tl.float64)
    squares = tl.zeros((MAX_SPLITS, GROUP_CHANNELS), tl.float64)
    for first in range(start, end, GROUP_CHANNELS):
        channels = first + tl.arange(0, GROUP_CHANNELS)
        n = tl.where((channels < end)[None, :], counts[:, None], 0.0)
        partial = _load_partials(partials, 0, b, parts, channels, end, S)
        d = _load_partials(partials, 2, b, parts, channels, end, S) - origin
        sums += partial + n * d
        squares += _load_partials(partials, 1, b, parts, channels, end, S) + d * (
            2 * partial + n * d
        )
    count = tl.sum(counts) * (end - start)
    mean = tl.sum(sums) / count
    variance = tl.sum(squares) / count - mean * mean
    tl.store(stats + 2 * group, origin + mean)
    tl.store(stats + 2 * group + 1, 1 / tl.sqrt(tl.where(variance < 0, 0.0, variance) + eps))


@_kernel
def norm_fwd_write(
    y: tl.tensor,
    x: tl.tensor,
    stats: tl.tensor,
    affine: tl.tuple,
    B: int,
    C: int,
    groups: int,
    pixels: int,
    split_size: int,
    splits: int,
    T: Tiling,
) -> None:
    S = _aligned(Sizes(B, C, groups, pixels, split_size, splits), T)
    b, _, first, last, channels = _locate_program(tl.num_programs(0) - 1 - tl.program_id(0), S, T)
    center, gain, offset = _coefficients(stats, affine, b, channels, S)
    for step in tl.range(tl.cdiv(last - first, T.PIXELS), num_stages=T.STAGES):
        offsets, mask = _tile(b, first + step * T.PIXELS, channels, S, T)
        z = (tl.load(x + offsets, mask, 0.0).to(tl.float32) - center) * gain + offset
        if T.SILU:
            z *= tl.sigmoid(z)
        tl.store(y + offsets, z.to(y.dtype.element_ty), mask)


@_kernel
def norm_bwd_sums(
    scratch: tl.tensor,
    grad_y: tl.tensor,
    x: tl.tensor,
    stats: tl.tensor,
    affine: tl.tuple,
    B: int,
    C: int,
    groups: int,
    pixels: int,
    split_size: int,
    splits: int,
    T: Tiling,
) -> None:
    S = _aligned(Sizes(B, C, groups, pixels, split_size, splits), T)
    b, part, first, last, channels = _locate_program(tl.program_id(0), S, T)
    coefficients = _coefficients(stats, affine, b, channels, S)
    sums = tl.zeros((T.PIXELS, T.CHANNELS), tl.float32)
    products = tl.zeros((T.PIXELS, T.CHANNELS), tl.float32)
    for step in tl.range(tl.cdiv(last - first, T.PIXELS), num_stages=T.STAGES):
        tile = _tile(b, first + step * T.PIXELS, channels, S, T)
        centered, grad = _centered_and_grad(x, grad_y, tile, coefficients, T)
        sums += grad
        products += grad * centered
    values = tl.sum(sums, axis=0), tl.sum(products, axis=0)
    _store_partials(scratch, b * splits + part, channels, values, S)


@triton.jit
def _store_if_given(
    target: tl.tensor, offsets: tl.tensor, values: tl.tensor, mask: tl.tensor
) -> None:
    if target is not None:
        tl.store(target + offsets, values.to(target.dtype.element_ty), mask)


@_kernel
def norm_bwd_reduce(
    grad_modulation: tl.tuple,
    scratch: tl.tensor,
    stats: tl.tensor,
    affine: tl.tuple,
    B: int,
    C: int,
    groups: int,
    pixels: int,
    split_size: int,
    splits: int,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """Reduces one group. It writes the gradients of scale and shift, and fills `scratch`."""
    S, parts = Sizes(B, C, groups, pixels, split_size, splits), tl.arange(0, MAX_SPLITS)
    group, b, start, end = _locate_group(S)
    group_terms, per_sample = _after_partials(scratch, S)
    _center, mean_error, rstd = _statistics(stats, b, start, S)
    sums = tl.zeros((GROUP_CHANNELS,), tl.float32)
    products = tl.zeros((GROUP_CHANNELS,), tl.float32)
    for first in range(start, end, GROUP_CHANNELS):
        channels = first + tl.arange(0, GROUP_CHANNELS)
        partial = tl.sum(_load_partials(scratch, 0, b, parts, channels, end, S), axis=0).to(
            tl.float32
        )
        product = tl.sum(_load_partials(scratch, 1, b, parts, channels, end, S), axis=0)
        product = (
            product.to(tl.float32) - mean_error * partial
        ) * rstd  # This is the sum of grad · normalised x.
        weight, bias, scale_plus_one, _shift = _parameters(affine, b, channels, S)
        at, in_group = b * C + channels, channels < end
        tl.store(per_sample + b * C + at, scale_plus_one * product, in_group)
        tl.store(per_sample + (b + 1) * C + at, scale_plus_one * partial, in_group)
        _store_if_given(grad_modulation[0], at, weight * product + bias * partial, in_group)
        _store_if_given(grad_modulation[1], at, partial, in_group)
        sums += tl.where(in_group, weight * scale_plus_one * partial, 0.0)
        products += tl.where(in_group, weight * scale_plus_one * product, 0.0)
    factor = rstd / pixels / (end - start)
    slope = -factor * rstd * tl.sum(products)
    tl.store(group_terms + 2 * group, slope)
    tl.store(group_terms + 2 * group + 1, -factor * tl.sum(sums) - slope * mean_error)


@triton.jit
def _sum_over_samples(
    target: tl.tensor, per_sample: tl.tensor, channels: tl.tensor, S: Sizes
) -> None:
    """Sums these channels of every other row of `per_sample`, eight samples at a time."""
    if target is not None:
        total = tl.zeros((8, channels.shape[0]), tl.float32)
        for first in range(0, S.B, 8):
            samples = (first + tl.arange(0, 8)).to(tl.int64)[:, None]
            mask = (samples < S.B) & (channels < S.C)[None, :]
            total += tl.load(per_sample + samples * 2 * S.C + channels[None, :], mask, 0.0)
        _store_if_given(target, channels, tl.sum(total, axis=0), channels < S.C)


@_kernel
def norm_bwd_write(
    grad_x: tl.tensor,
    grad_affine: tl.tuple,
    scratch: tl.tensor,
    grad_y: tl.tensor,
    x: tl.tensor,
    stats: tl.tensor,
    affine: tl.tuple,
    B: int,
    C: int,
    groups: int,
    pixels: int,
    split_size: int,
    splits: int,
    T: Tiling,
) -> None:
    """Writes the gradient of x. The first programs also sum the gradients of weight and bias."""
    S = _aligned(Sizes(B, C, groups, pixels, split_size, splits), T)
    b, part, first, last, channels = _locate_program(
        tl.num_programs(0) - 1 - tl.program_id(0), S, T
    )
    group_terms, per_sample = _after_partials(scratch, S)
    if (b == B - 1) & (part == splits - 1):
        _sum_over_samples(grad_affine[0], per_sample, channels, S)
        _sum_over_samples(grad_affine[1], per_sample + S.C, channels, S)
    coefficients = _coefficients(stats, affine, b, channels, S)
    slope, intercept = _pair_of(group_terms, b, channels, S)
    for step in tl.range(tl.cdiv(last - first, T.PIXELS), num_stages=T.STAGES):
        tile = _tile(b, first + step * T.PIXELS, channels, S, T)
        centered, grad = _centered_and_grad(x, grad_y, tile, coefficients, T)
        grad = grad * coefficients[1] + (centered * slope[None, :] + intercept[None, :])
        tl.store(grad_x + tile[0], grad.to(grad_x.dtype.element_ty), tile[1])

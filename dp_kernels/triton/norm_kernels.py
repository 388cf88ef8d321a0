"""Group normalisation, its modulation and SiLU. csrc/norm/norm.h is their CPU twin.

Each direction reads the tensor once for sums by channel, reduces those by group, and reads it again
to write. The writing pass runs backwards, so it starts with what the cache still holds.

A program owns a block of channels and a `span` of pixels. No size is a compile-time constant, so
one variant of each kernel serves all of a network's layers.

`given` holds the weight, bias, scale and shift, each of which may be None, and then their strides.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

GROUP_CHANNELS = tl.constexpr(8)  # that a program which reduces a group takes at a time

_kernel = triton.jit(do_not_specialize=["B", "C", "groups", "pixels", "span", "spans"])


class Tiling(NamedTuple):
    """A kernel's compile-time sizes."""

    PLANAR: Any
    SILU: Any
    PIXELS: Any  # in a tile
    CHANNELS: Any
    UNIT: Any  # divides the size of the innermost axis


class Sizes(NamedTuple):
    B: Any
    C: Any
    groups: Any
    pixels: Any
    span: Any
    spans: Any


@triton.jit
def _aligned(S: Sizes, T: Tiling) -> Sizes:
    """The same sizes, in a form that shows the compiler where it can load vectors."""
    C, pixels = S.C, S.pixels
    if T.PLANAR:
        pixels = pixels // T.UNIT * T.UNIT
    else:
        C = C // T.UNIT * T.UNIT
    return Sizes(S.B, C, S.groups, pixels, S.span // T.PIXELS * T.PIXELS, S.spans)


@triton.jit
def _place(program: tl.tensor, S: Sizes, T: Tiling) -> tl.tuple:
    """A program's sample as an int64, its span's number, its first and last pixel and channels."""
    blocks = (S.C + T.CHANNELS - 1) // T.CHANNELS
    b, part = (program // blocks // S.spans).to(tl.int64), program // blocks % S.spans
    first, channels = part * S.span, program % blocks * T.CHANNELS + tl.arange(0, T.CHANNELS)
    return b, part, first, tl.minimum(first + S.span, S.pixels), channels


@triton.jit
def _tile(b: tl.tensor, first: tl.tensor, channels: tl.tensor, S: Sizes, T: Tiling) -> tl.tuple:
    """The offsets and mask of the ``[PIXELS, CHANNELS]`` tile at this pixel."""
    rows, columns = (first + tl.arange(0, T.PIXELS))[:, None], channels[None, :]
    if T.PLANAR:
        offsets = (b * S.C + columns) * S.pixels + rows
    else:
        offsets = (b * S.pixels + rows) * S.C + columns
    return offsets, (rows < S.pixels) & (columns < S.C)


@triton.jit
def _parameter(
    given: tl.tuple, K: tl.constexpr, b: tl.tensor, channels: tl.tensor, S: Sizes
) -> tl.tensor:
    """Parameter K. An absent weight is one, and the others are zero."""
    values = tl.full(channels.shape, 1 if K == 0 else 0, tl.float32)
    if given[0][K] is not None:
        at = given[0][K] + b * given[1][K][0] + channels.to(tl.int64) * given[1][K][1]
        values = tl.load(at, channels < S.C, 0.0).to(tl.float32)
    return values


@triton.jit
def _parameters(given: tl.tuple, b: tl.tensor, channels: tl.tensor, S: Sizes) -> tl.tuple:
    """Weight, bias, 1 + scale and shift."""
    weight, bias = _parameter(given, 0, b, channels, S), _parameter(given, 1, b, channels, S)
    stretch = 1 + _parameter(given, 2, b, channels, S)
    return weight, bias, stretch, _parameter(given, 3, b, channels, S)


@triton.jit
def _pair_of(pairs: tl.tensor, b: tl.tensor, channels: tl.tensor, S: Sizes) -> tl.tuple:
    """The two values that `pairs` ``[B, groups, 2]`` has for each channel's group."""
    at = pairs + (b * S.groups + channels // (S.C // S.groups)) * 2
    return tl.load(at, channels < S.C, 0.0), tl.load(at + 1, channels < S.C, 0.0)


@triton.jit
def _statistics(stats: tl.tensor, b: tl.tensor, channels: tl.tensor, S: Sizes) -> tl.tuple:
    """The mean as a float32, what that rounds off, and the reciprocal standard deviation."""
    mean, inverse = _pair_of(stats, b, channels, S)
    center = mean.to(tl.float32)
    return center, (mean - center.to(tl.float64)).to(tl.float32), inverse.to(tl.float32)


@triton.jit
def _coefficients(
    stats: tl.tensor, given: tl.tuple, b: tl.tensor, channels: tl.tensor, S: Sizes
) -> tl.tuple:
    """``[1, CHANNELS]`` each, for z = (x - center)·gain + offset."""
    center, rest, inverse = _statistics(stats, b, channels, S)
    weight, bias, stretch, shift = _parameters(given, b, channels, S)
    gain = inverse * weight * stretch
    return center[None, :], gain[None, :], (bias * stretch + shift - rest * gain)[None, :]


@triton.jit
def _slope(
    x: tl.tensor, grad_y: tl.tensor, tile: tl.tuple, coefficients: tl.tuple, T: Tiling
) -> tl.tuple:
    """x - center, and the gradient of z. Both are zero outside the tensor."""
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
    """`partials` is ``[B·spans, 3, C]``."""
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
    """``[parts, channels]`` in float64, and zero from channel `end` on."""
    at = partials + ((b * S.spans + parts[:, None]) * 3 + k) * S.C + channels[None, :]
    return tl.load(at, (parts < S.spans)[:, None] & (channels < end)[None, :], 0.0).to(tl.float64)


@triton.jit
def _own_group(S: Sizes) -> tl.tuple:
    """A reducing program's group among all samples', its sample, and its range of channels."""
    group, width = tl.program_id(0).to(tl.int64), S.C // S.groups
    leader = tl.program_id(0) % S.groups * width
    return group, group // S.groups, leader, leader + width


@triton.jit
def _after_partials(scratch: tl.tensor, S: Sizes) -> tl.tuple:
    """The backward's `scratch` holds the partial sums, and then the two arrays that this returns.

    The first, ``[B, groups, 2]``, is the slope and intercept that a group's sums add to the
    gradient of x. The second, ``[B, 2, C]``, is each sample's gradient of the weight and the bias.
    """
    lines = scratch + S.B.to(tl.int64) * S.spans * 3 * S.C
    return lines, lines + S.B.to(tl.int64) * S.groups * 2


@_kernel
def norm_fwd_sums(
    partials: tl.tensor,
    x: tl.tensor,
    B: int,
    C: int,
    groups: int,
    pixels: int,
    span: int,
    spans: int,
    T: Tiling,
) -> None:
    """Sums each channel about the mean of its first tile, so that a large mean does not cancel."""
    S = _aligned(Sizes(B, C, groups, pixels, span, spans), T)
    b, part, first, last, channels = _place(tl.program_id(0), S, T)
    offsets, mask = _tile(b, first, channels, S, T)
    pivot = tl.sum(tl.load(x + offsets, mask, 0.0).to(tl.float32), axis=0)
    pivot /= tl.minimum(last - first, T.PIXELS)
    sums, squares = tl.zeros(mask.shape, tl.float32), tl.zeros(mask.shape, tl.float32)
    for step in range(tl.cdiv(last - first, T.PIXELS)):
        at, inside = _tile(b, first + step * T.PIXELS, channels, S, T)
        d = tl.where(inside, tl.load(x + at, inside, 0.0).to(tl.float32) - pivot[None, :], 0.0)
        sums += d
        squares += d * d
    values = tl.sum(sums, axis=0), tl.sum(squares, axis=0), pivot
    _store_partials(partials, b * spans + part, channels, values, S)


@_kernel
def norm_fwd_reduce(
    stats: tl.tensor,
    partials: tl.tensor,
    eps: float,
    B: int,
    C: int,
    groups: int,
    pixels: int,
    span: int,
    spans: int,
    PARTS: tl.constexpr,
) -> None:
    """A program per group. It moves the spans' sums, in float64, to its first pivot."""
    S, parts = Sizes(B, C, groups, pixels, span, spans), tl.arange(0, PARTS)
    group, b, leader, end = _own_group(S)
    origin = tl.load(partials + (b * spans * 3 + 2) * C + leader).to(tl.float64)
    counts = tl.minimum(tl.maximum(pixels - parts.to(tl.int64) * span, 0), span).to(tl.float64)
    sums = tl.zeros((PARTS, GROUP_CHANNELS), tl.float64)
    squares = tl.zeros((PARTS, GROUP_CHANNELS), tl.float64)
    for first in range(leader, end, GROUP_CHANNELS):
        channels = first + tl.arange(0, GROUP_CHANNELS)
        n = tl.where((channels < end)[None, :], counts[:, None], 0.0)
        own = _load_partials(partials, 0, b, parts, channels, end, S)
        d = _load_partials(partials, 2, b, parts, channels, end, S) - origin
        sums += own + n * d
        squares += _load_partials(partials, 1, b, parts, channels, end, S) + d * (2 * own + n * d)
    count = tl.sum(counts) * (end - leader)
    mean = tl.sum(sums) / count
    variance = tl.sum(squares) / count - mean * mean
    tl.store(stats + 2 * group, origin + mean)
    tl.store(stats + 2 * group + 1, 1 / tl.sqrt(tl.where(variance < 0, 0.0, variance) + eps))


@_kernel
def norm_fwd_write(
    y: tl.tensor,
    x: tl.tensor,
    stats: tl.tensor,
    given: tl.tuple,
    B: int,
    C: int,
    groups: int,
    pixels: int,
    span: int,
    spans: int,
    T: Tiling,
) -> None:
    S = _aligned(Sizes(B, C, groups, pixels, span, spans), T)
    b, _, first, last, channels = _place(tl.num_programs(0) - 1 - tl.program_id(0), S, T)
    center, gain, offset = _coefficients(stats, given, b, channels, S)
    for step in range(tl.cdiv(last - first, T.PIXELS)):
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
    given: tl.tuple,
    B: int,
    C: int,
    groups: int,
    pixels: int,
    span: int,
    spans: int,
    T: Tiling,
) -> None:
    S = _aligned(Sizes(B, C, groups, pixels, span, spans), T)
    b, part, first, last, channels = _place(tl.program_id(0), S, T)
    coefficients = _coefficients(stats, given, b, channels, S)
    sums = tl.zeros((T.PIXELS, T.CHANNELS), tl.float32)
    products = tl.zeros((T.PIXELS, T.CHANNELS), tl.float32)
    for step in range(tl.cdiv(last - first, T.PIXELS)):
        tile = _tile(b, first + step * T.PIXELS, channels, S, T)
        centered, grad = _slope(x, grad_y, tile, coefficients, T)
        sums += grad
        products += grad * centered
    values = tl.sum(sums, axis=0), tl.sum(products, axis=0)
    _store_partials(scratch, b * spans + part, channels, values, S)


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
    given: tl.tuple,
    B: int,
    C: int,
    groups: int,
    pixels: int,
    span: int,
    spans: int,
    PARTS: tl.constexpr,
) -> None:
    """A program per group. It writes the scale's and the shift's gradients, and fills `scratch`."""
    S, parts = Sizes(B, C, groups, pixels, span, spans), tl.arange(0, PARTS)
    group, b, leader, end = _own_group(S)
    lines, per_sample = _after_partials(scratch, S)
    _center, rest, inverse = _statistics(stats, b, leader, S)
    sums = tl.zeros((GROUP_CHANNELS,), tl.float32)
    products = tl.zeros((GROUP_CHANNELS,), tl.float32)
    for first in range(leader, end, GROUP_CHANNELS):
        channels = first + tl.arange(0, GROUP_CHANNELS)
        own = tl.sum(_load_partials(scratch, 0, b, parts, channels, end, S), axis=0).to(tl.float32)
        product = tl.sum(_load_partials(scratch, 1, b, parts, channels, end, S), axis=0)
        product = (product.to(tl.float32) - rest * own) * inverse  # against the normalised x
        weight, bias, stretch, _shift = _parameters(given, b, channels, S)
        at, is_own = b * C + channels, channels < end
        tl.store(per_sample + b * C + at, stretch * product, is_own)
        tl.store(per_sample + (b + 1) * C + at, stretch * own, is_own)
        _store_if_given(grad_modulation[0], at, weight * product + bias * own, is_own)
        _store_if_given(grad_modulation[1], at, own, is_own)
        sums += tl.where(is_own, weight * stretch * own, 0.0)
        products += tl.where(is_own, weight * stretch * product, 0.0)
    share = inverse / pixels / (end - leader)
    slope = -share * inverse * tl.sum(products)
    tl.store(lines + 2 * group, slope)
    tl.store(lines + 2 * group + 1, -share * tl.sum(sums) - slope * rest)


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
    given: tl.tuple,
    B: int,
    C: int,
    groups: int,
    pixels: int,
    span: int,
    spans: int,
    T: Tiling,
) -> None:
    """The first programs to start also sum the weight's and the bias's gradients."""
    S = _aligned(Sizes(B, C, groups, pixels, span, spans), T)
    b, part, first, last, channels = _place(tl.num_programs(0) - 1 - tl.program_id(0), S, T)
    lines, per_sample = _after_partials(scratch, S)
    if (b == B - 1) & (part == spans - 1):
        _sum_over_samples(grad_affine[0], per_sample, channels, S)
        _sum_over_samples(grad_affine[1], per_sample + S.C, channels, S)
    coefficients = _coefficients(stats, given, b, channels, S)
    slope, intercept = _pair_of(lines, b, channels, S)
    for step in range(tl.cdiv(last - first, T.PIXELS)):
        tile = _tile(b, first + step * T.PIXELS, channels, S, T)
        centered, grad = _slope(x, grad_y, tile, coefficients, T)
        grad = grad * coefficients[1] + (centered * slope[None, :] + intercept[None, :])
        tl.store(grad_x + tile[0], grad.to(grad_x.dtype.element_ty), tile[1])

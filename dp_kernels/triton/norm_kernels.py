"""Group normalisation, its modulation and SiLU. csrc/norm/norm.h is their CPU twin.

Each direction reads the tensor once for sums by channel, reduces those by group, and reads it again
to write. The writing pass runs backwards, so it starts with what the cache still holds.

A program owns a block of channels and a `span` of pixels. `sizes` is (pixels, span, spans).
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Tiling(NamedTuple):
    """A kernel's compile-time sizes."""

    C: Any
    GROUP: Any  # channels in a group
    PLANAR: Any
    SILU: Any
    PIXELS: Any  # in a tile
    CHANNELS: Any


@triton.jit
def _place(program: tl.tensor, sizes: tl.tuple, T: Tiling) -> tl.tuple:
    """A program's sample as an int64, its span's number, its first and last pixel and channels."""
    pixels, span, spans = sizes
    blocks = (T.C + T.CHANNELS - 1) // T.CHANNELS
    part, channels = (
        program // blocks % spans,
        program % blocks * T.CHANNELS + tl.arange(0, T.CHANNELS),
    )
    first = part * span
    return (
        (program // blocks // spans).to(tl.int64),
        part,
        first,
        tl.minimum(first + span, pixels),
        channels,
    )


@triton.jit
def _tile(b: tl.tensor, first: tl.tensor, channels: tl.tensor, pixels: int, T: Tiling) -> tl.tuple:
    """The offsets and mask of the ``[PIXELS, CHANNELS]`` tile at this pixel."""
    rows, columns = (first + tl.arange(0, T.PIXELS))[:, None], channels[None, :]
    if T.PLANAR:
        offsets = (b * T.C + columns) * pixels + rows
    else:
        offsets = (b * pixels + rows) * T.C + columns
    return offsets, (rows < pixels) & (columns < T.C)


@triton.jit
def _parameter(
    given: tl.tuple, b: tl.tensor, channels: tl.tensor, T: Tiling, OTHER: tl.constexpr
) -> tl.tensor:
    """`given` is a tensor or None, and its strides per sample and per channel."""
    values = tl.full(channels.shape, OTHER, tl.float32)
    if given[0] is not None:
        at = given[0] + b * given[1] + channels.to(tl.int64) * given[2]
        values = tl.load(at, channels < T.C, OTHER).to(tl.float32)
    return values


@triton.jit
def _parameters(given: tl.tuple, b: tl.tensor, channels: tl.tensor, T: Tiling) -> tl.tuple:
    """Weight, bias, 1 + scale and shift."""
    weight, bias = _parameter(given[0], b, channels, T, 1), _parameter(given[1], b, channels, T, 0)
    stretch = 1 + _parameter(given[2], b, channels, T, 0)
    return weight, bias, stretch, _parameter(given[3], b, channels, T, 0)


@triton.jit
def _statistics(stats: tl.tensor, b: tl.tensor, channels: tl.tensor, T: Tiling) -> tl.tuple:
    """The mean as a float32, what that rounds off, and the reciprocal standard deviation."""
    at = stats + (b * (T.C // T.GROUP) + channels // T.GROUP) * 2
    mean, inverse = tl.load(at, channels < T.C, 0.0), tl.load(at + 1, channels < T.C, 0.0)
    center = mean.to(tl.float32)
    return center, (mean - center.to(tl.float64)).to(tl.float32), inverse.to(tl.float32)


@triton.jit
def _coefficients(
    stats: tl.tensor, given: tl.tuple, b: tl.tensor, channels: tl.tensor, T: Tiling
) -> tl.tuple:
    """``[1, CHANNELS]`` each, for z = (x - center)·gain + offset."""
    center, rest, inverse = _statistics(stats, b, channels, T)
    weight, bias, stretch, shift = _parameters(given, b, channels, T)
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
    partials: tl.tensor, row: tl.tensor, channels: tl.tensor, values: tl.tuple, T: Tiling
) -> None:
    """`partials` is ``[B·spans, 3, C]``."""
    for k in tl.static_range(len(values)):
        tl.store(partials + (row * 3 + k) * T.C + channels, values[k], channels < T.C)


@triton.jit
def _load_partials(
    partials: tl.tensor,
    k: int,
    b: tl.tensor,
    parts: tl.tensor,
    channels: tl.tensor,
    end: tl.tensor,
    spans: int,
    T: Tiling,
) -> tl.tensor:
    """``[parts, channels]`` in float64, and zero from channel `end` on."""
    at = partials + ((b * spans + parts[:, None]) * 3 + k) * T.C + channels[None, :]
    return tl.load(at, (parts < spans)[:, None] & (channels < end)[None, :], 0.0).to(tl.float64)


@triton.jit
def norm_fwd_sums(partials: tl.tensor, x: tl.tensor, sizes: tl.tuple, T: Tiling) -> None:
    """Sums each channel about the mean of its first tile, so that a large mean does not cancel."""
    pixels, _, spans = sizes
    b, part, first, last, channels = _place(tl.program_id(0), sizes, T)
    offsets, mask = _tile(b, first, channels, pixels, T)
    pivot = tl.sum(tl.load(x + offsets, mask, 0.0).to(tl.float32), axis=0)
    pivot /= tl.minimum(last - first, T.PIXELS)
    sums, squares = tl.zeros(mask.shape, tl.float32), tl.zeros(mask.shape, tl.float32)
    for step in range(tl.cdiv(last - first, T.PIXELS)):
        at, inside = _tile(b, first + step * T.PIXELS, channels, pixels, T)
        d = tl.where(inside, tl.load(x + at, inside, 0.0).to(tl.float32) - pivot[None, :], 0.0)
        sums += d
        squares += d * d
    values = tl.sum(sums, axis=0), tl.sum(squares, axis=0), pivot
    _store_partials(partials, b * spans + part, channels, values, T)


@triton.jit
def norm_fwd_reduce(
    stats: tl.tensor,
    partials: tl.tensor,
    eps: float,
    sizes: tl.tuple,
    T: Tiling,
    PARTS: tl.constexpr,
) -> None:
    """A program per group. It moves the spans' sums, in float64, to its first pivot."""
    pixels, span, spans = sizes
    group, parts = tl.program_id(0).to(tl.int64), tl.arange(0, PARTS)
    b, leader = group // (T.C // T.GROUP), group % (T.C // T.GROUP) * T.GROUP
    origin = tl.load(partials + (b * spans * 3 + 2) * T.C + leader).to(tl.float64)
    counts = tl.minimum(tl.maximum(pixels - parts.to(tl.int64) * span, 0), span).to(tl.float64)
    sums, squares = (
        tl.zeros((PARTS, T.CHANNELS), tl.float64),
        tl.zeros((PARTS, T.CHANNELS), tl.float64),
    )
    for first in range(0, T.GROUP, T.CHANNELS):
        channels, end = leader + first + tl.arange(0, T.CHANNELS), leader + T.GROUP
        n = tl.where((channels < end)[None, :], counts[:, None], 0.0)
        own = _load_partials(partials, 0, b, parts, channels, end, spans, T)
        d = _load_partials(partials, 2, b, parts, channels, end, spans, T) - origin
        sums += own + n * d
        squares += _load_partials(partials, 1, b, parts, channels, end, spans, T) + d * (
            2 * own + n * d
        )
    count = tl.sum(counts) * T.GROUP
    mean = tl.sum(sums) / count
    variance = tl.sum(squares) / count - mean * mean
    tl.store(stats + 2 * group, origin + mean)
    tl.store(stats + 2 * group + 1, 1 / tl.sqrt(tl.where(variance < 0, 0.0, variance) + eps))


@triton.jit
def norm_fwd_write(
    y: tl.tensor, x: tl.tensor, stats: tl.tensor, given: tl.tuple, sizes: tl.tuple, T: Tiling
) -> None:
    b, _, first, last, channels = _place(tl.num_programs(0) - 1 - tl.program_id(0), sizes, T)
    center, gain, offset = _coefficients(stats, given, b, channels, T)
    for step in range(tl.cdiv(last - first, T.PIXELS)):
        offsets, mask = _tile(b, first + step * T.PIXELS, channels, sizes[0], T)
        z = (tl.load(x + offsets, mask, 0.0).to(tl.float32) - center) * gain + offset
        if T.SILU:
            z *= tl.sigmoid(z)
        tl.store(y + offsets, z.to(y.dtype.element_ty), mask)


@triton.jit
def norm_bwd_sums(
    partials: tl.tensor,
    grad_y: tl.tensor,
    x: tl.tensor,
    stats: tl.tensor,
    given: tl.tuple,
    sizes: tl.tuple,
    T: Tiling,
) -> None:
    b, part, first, last, channels = _place(tl.program_id(0), sizes, T)
    coefficients = _coefficients(stats, given, b, channels, T)
    sums = tl.zeros((T.PIXELS, T.CHANNELS), tl.float32)
    products = tl.zeros((T.PIXELS, T.CHANNELS), tl.float32)
    for step in range(tl.cdiv(last - first, T.PIXELS)):
        tile = _tile(b, first + step * T.PIXELS, channels, sizes[0], T)
        centered, grad = _slope(x, grad_y, tile, coefficients, T)
        sums += grad
        products += grad * centered
    values = tl.sum(sums, axis=0), tl.sum(products, axis=0)
    _store_partials(partials, b * sizes[2] + part, channels, values, T)


@triton.jit
def norm_bwd_reduce(
    grads: tl.tensor,
    lines: tl.tensor,
    partials: tl.tensor,
    stats: tl.tensor,
    given: tl.tuple,
    sizes: tl.tuple,
    T: Tiling,
    PARTS: tl.constexpr,
) -> None:
    """A program per group. `lines` gets the slope and intercept that its sums add to grad_x."""
    pixels, _, spans = sizes
    group, parts = tl.program_id(0).to(tl.int64), tl.arange(0, PARTS)
    b, leader = group // (T.C // T.GROUP), group % (T.C // T.GROUP) * T.GROUP
    _center, rest, inverse = _statistics(stats, b, leader, T)
    per_kind = tl.num_programs(0).to(tl.int64) * T.GROUP
    sums, products = tl.zeros((T.CHANNELS,), tl.float32), tl.zeros((T.CHANNELS,), tl.float32)
    for first in range(0, T.GROUP, T.CHANNELS):
        channels, end = leader + first + tl.arange(0, T.CHANNELS), leader + T.GROUP
        own = tl.sum(_load_partials(partials, 0, b, parts, channels, end, spans, T), axis=0)
        product = tl.sum(_load_partials(partials, 1, b, parts, channels, end, spans, T), axis=0)
        own = own.to(tl.float32)
        product = (product.to(tl.float32) - rest * own) * inverse  # against the normalised x
        weight, bias, stretch, _shift = _parameters(given, b, channels, T)
        values = stretch * product, stretch * own, weight * product + bias * own, own
        for k in tl.static_range(4):
            tl.store(grads + k * per_kind + b * T.C + channels, values[k], channels < end)
        sums += tl.where(channels < end, weight * stretch * own, 0.0)
        products += tl.where(channels < end, weight * stretch * product, 0.0)
    share = inverse / pixels / T.GROUP
    slope = -share * inverse * tl.sum(products)
    tl.store(lines + 2 * group, slope)
    tl.store(lines + 2 * group + 1, -share * tl.sum(sums) - slope * rest)


@triton.jit
def norm_bwd_write(
    grad_x: tl.tensor,
    lines: tl.tensor,
    grad_y: tl.tensor,
    x: tl.tensor,
    stats: tl.tensor,
    given: tl.tuple,
    sizes: tl.tuple,
    T: Tiling,
) -> None:
    b, _, first, last, channels = _place(tl.num_programs(0) - 1 - tl.program_id(0), sizes, T)
    coefficients = _coefficients(stats, given, b, channels, T)
    line = lines + (b * (T.C // T.GROUP) + channels // T.GROUP) * 2
    slope, intercept = tl.load(line, channels < T.C, 0.0), tl.load(line + 1, channels < T.C, 0.0)
    for step in range(tl.cdiv(last - first, T.PIXELS)):
        tile = _tile(b, first + step * T.PIXELS, channels, sizes[0], T)
        centered, grad = _slope(x, grad_y, tile, coefficients, T)
        grad = grad * coefficients[1] + (centered * slope[None, :] + intercept[None, :])
        tl.store(grad_x + tile[0], grad.to(grad_x.dtype.element_ty), tile[1])

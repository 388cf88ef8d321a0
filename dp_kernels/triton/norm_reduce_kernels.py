"""The Triton kernels of group normalisation that reduce the partial sums, a group to a program.

They use no float64, which a GeForce card runs at 1/64 of float32's rate. A mean that is far larger
than the standard deviation is instead carried as two float32 numbers.

Parameters come as a pair: their tensors, each of which may be None, and the strides of each per
sample and per channel. `affine` is that of the weight, the bias, the scale and the shift.
"""

import triton
import triton.language as tl

from dp_kernels.triton.norm_indexing import (
    CENTER,
    CENTERED_SUM,
    GAIN,
    GRAD_BIAS,
    GRAD_INPUT_BIAS,
    GRAD_WEIGHT,
    INTERCEPT,
    MEAN_ERROR,
    OFFSET,
    PIVOTS,
    PRODUCTS,
    RSTD,
    SLOPE,
    SUMS,
    Sizes,
    load_row,
    partials_row,
    store_if_given,
    table_row,
    terms_after,
)

# A group's partial sums are read in tiles of this many splits and channels.
SPLITS = tl.constexpr(32)
CHANNELS = tl.constexpr(32)

_kernel = triton.jit(do_not_specialize=Sizes._fields)


@triton.jit
def _locate_group(S: Sizes) -> tl.tuple:
    """Returns this program's sample, and the start and end of its channels."""
    width = S.C // S.groups
    start = tl.program_id(0) % S.groups * width
    return (tl.program_id(0) // S.groups).to(tl.int64), start, start + width


@triton.jit
def _load_parameter(
    parameters: tl.tuple,
    K: tl.constexpr,
    ABSENT: tl.constexpr,
    b: tl.tensor,
    channels: tl.tensor,
    S: Sizes,
) -> tl.tensor:
    """Loads parameter K as float32. One that is None has the value ABSENT."""
    values = tl.full(channels.shape, ABSENT, tl.float32)
    if parameters[0][K] is not None:
        at = parameters[0][K] + b * parameters[1][K][0]
        at += channels.to(tl.int64) * parameters[1][K][1]
        values = tl.load(at, channels < S.C, 0.0).to(tl.float32)
    return values


@triton.jit
def _load_affine(affine: tl.tuple, b: tl.tensor, channels: tl.tensor, S: Sizes) -> tl.tuple:
    """Returns the weight, the bias, 1 + scale and the shift for these channels."""
    weight = _load_parameter(affine, 0, 1, b, channels, S)
    bias = _load_parameter(affine, 1, 0, b, channels, S)
    scale = _load_parameter(affine, 2, 0, b, channels, S)
    shift = _load_parameter(affine, 3, 0, b, channels, S)
    return weight, bias, 1 + scale, shift


@triton.jit
def _load_partials(
    partials: tl.tensor,
    ROW: tl.constexpr,
    b: tl.tensor,
    parts: tl.tensor,
    channels: tl.tensor,
    end: tl.tensor,
    S: Sizes,
) -> tl.tensor:
    """Loads ``[parts, channels]``, with zeros after the last split and from channel `end` on."""
    at = partials_row(partials, ROW, b, parts[:, None], S) + channels[None, :]
    return tl.load(at, (parts < S.splits)[:, None] & (channels < end)[None, :], 0.0)


@triton.jit
def _center(
    origin: tl.tensor, input_bias: tl.tuple, b: tl.tensor, channels: tl.tensor, S: Sizes
) -> tl.tuple:
    """Returns origin - input_bias and its exact rounding error, by Knuth's two-sum."""
    bias = _load_parameter(input_bias, 0, 0, b, channels, S)
    center = origin - bias
    taken = origin - center
    return center, (origin - (center + taken)) + (taken - bias)


@triton.jit
def _moments(
    partials: tl.tensor,
    center: tl.tensor,
    error: tl.tensor,
    b: tl.tensor,
    channels: tl.tensor,
    end: tl.tensor,
    S: Sizes,
) -> tl.tuple:
    """Returns each channel's sums of x - center - error and of its square, or 0 from `end` on."""
    sums = tl.zeros((SPLITS, CHANNELS), tl.float32)
    squares = tl.zeros((SPLITS, CHANNELS), tl.float32)
    for first in range(0, S.splits, SPLITS):
        parts = first + tl.arange(0, SPLITS)
        remaining = tl.maximum(S.pixels - parts.to(tl.int64) * S.split_size, 0)
        counts = tl.minimum(remaining, S.split_size).to(tl.float32)
        own = _load_partials(partials, SUMS, b, parts, channels, end, S)
        own_squares = _load_partials(partials, PRODUCTS, b, parts, channels, end, S)
        pivots = _load_partials(partials, PIVOTS, b, parts, channels, end, S)
        shifts = (pivots - center[None, :]) - error[None, :]
        moved = own + counts[:, None] * shifts
        sums += moved
        squares += own_squares + shifts * (own + moved)
    in_group = channels < end
    return tl.where(in_group, tl.sum(sums, 0), 0.0), tl.where(in_group, tl.sum(squares, 0), 0.0)


@_kernel
def norm_fwd_reduce(
    stats: tl.tensor,
    partials: tl.tensor,
    input_bias: tl.tuple,
    affine: tl.tuple,
    eps: float,
    B: int,
    C: int,
    groups: int,
    pixels: int,
    split_size: int,
    splits: int,
) -> None:
    """Writes the `stats` of one group of x + input_bias.

    The first loop finds its mean, as nearly as one float32 can hold it. The second sums about
    that origin, so nothing cancels in the variance, and finds what the origin lacks of the mean.
    """
    S = Sizes(B, C, groups, pixels, split_size, splits)
    b, start, end = _locate_group(S)
    count = S.pixels.to(tl.float32) * (end - start)
    origin = tl.load(partials_row(partials, PIVOTS, b, 0, S) + start)
    origin += _load_parameter(input_bias, 0, 0, b, start, S)

    total = tl.zeros((CHANNELS,), tl.float32)
    for first in range(start, end, CHANNELS):
        channels = first + tl.arange(0, CHANNELS)
        center, error = _center(origin, input_bias, b, channels, S)
        total += _moments(partials, center, error, b, channels, end, S)[0]
    origin += tl.div_rn(tl.sum(total), count)

    total = tl.zeros((CHANNELS,), tl.float32)
    total_squares = tl.zeros((CHANNELS,), tl.float32)
    for first in range(start, end, CHANNELS):
        channels = first + tl.arange(0, CHANNELS)
        center, error = _center(origin, input_bias, b, channels, S)
        sums, squares = _moments(partials, center, error, b, channels, end, S)
        total += sums
        total_squares += squares
        centered_sum = sums + pixels * error
        tl.store(table_row(stats, CENTERED_SUM, b, S) + channels, centered_sum, channels < end)
    rest = tl.div_rn(tl.sum(total), count)
    variance = tl.div_rn(tl.sum(total_squares), count) - rest * rest
    rstd = tl.div_rn(1.0, tl.sqrt_rn(tl.where(variance < 0, 0.0, variance) + eps))

    for first in range(start, end, CHANNELS):
        channels = first + tl.arange(0, CHANNELS)
        center, error = _center(origin, input_bias, b, channels, S)
        weight, bias, scale_plus_one, shift = _load_affine(affine, b, channels, S)
        mean_error = error + rest
        gain = rstd * weight * scale_plus_one
        offset = bias * scale_plus_one + shift - mean_error * gain
        in_group = channels < end
        tl.store(table_row(stats, CENTER, b, S) + channels, center, in_group)
        tl.store(table_row(stats, GAIN, b, S) + channels, gain, in_group)
        tl.store(table_row(stats, OFFSET, b, S) + channels, offset, in_group)
        tl.store(table_row(stats, MEAN_ERROR, b, S) + channels, mean_error, in_group)
        tl.store(table_row(stats, RSTD, b, S) + channels, rstd, in_group)


@triton.jit
def _sum_over_splits(
    partials: tl.tensor, b: tl.tensor, channels: tl.tensor, end: tl.tensor, S: Sizes
) -> tl.tuple:
    """Returns each channel's sums of the gradient of z, and of its product with x - center."""
    sums = tl.zeros((SPLITS, CHANNELS), tl.float32)
    products = tl.zeros((SPLITS, CHANNELS), tl.float32)
    for first in range(0, S.splits, SPLITS):
        parts = first + tl.arange(0, SPLITS)
        sums += _load_partials(partials, SUMS, b, parts, channels, end, S)
        products += _load_partials(partials, PRODUCTS, b, parts, channels, end, S)
    return tl.sum(sums, 0), tl.sum(products, 0)


@_kernel
def norm_bwd_reduce(
    grad_modulation: tl.tuple,
    partials: tl.tensor,
    stats: tl.tensor,
    affine: tl.tuple,
    B: int,
    C: int,
    groups: int,
    pixels: int,
    split_size: int,
    splits: int,
) -> None:
    """Writes one group's `terms`, and its gradients of the scale and the shift."""
    S = Sizes(B, C, groups, pixels, split_size, splits)
    b, start, end = _locate_group(S)
    terms = terms_after(partials, S)
    rstd = load_row(stats, RSTD, b, start, S)

    sums = tl.zeros((CHANNELS,), tl.float32)
    products = tl.zeros((CHANNELS,), tl.float32)
    for first in range(start, end, CHANNELS):
        channels = first + tl.arange(0, CHANNELS)
        in_group = channels < end
        mean_error = load_row(stats, MEAN_ERROR, b, channels, S)
        weight, bias, scale_plus_one, _shift = _load_affine(affine, b, channels, S)
        total, product = _sum_over_splits(partials, b, channels, end, S)
        product = (product - mean_error * total) * rstd  # This is now with the normalised x.
        tl.store(table_row(terms, GRAD_WEIGHT, b, S) + channels, scale_plus_one * product, in_group)
        tl.store(table_row(terms, GRAD_BIAS, b, S) + channels, scale_plus_one * total, in_group)
        at = b * C + channels
        store_if_given(grad_modulation[0], at, weight * product + bias * total, in_group)
        store_if_given(grad_modulation[1], at, total, in_group)
        sums += tl.where(in_group, weight * scale_plus_one * total, 0.0)
        products += tl.where(in_group, weight * scale_plus_one * product, 0.0)
    factor = rstd / pixels / (end - start)
    slope = -factor * rstd * tl.sum(products)
    at_mean = -factor * tl.sum(sums)

    tl.debug_barrier()  # The next loop reads what other threads have stored.
    for first in range(start, end, CHANNELS):
        channels = first + tl.arange(0, CHANNELS)
        in_group = channels < end
        intercept = at_mean - slope * load_row(stats, MEAN_ERROR, b, channels, S)
        # The gradient of the input's bias is that of x, summed over the pixels term by term.
        grad_bias = tl.load(table_row(terms, GRAD_BIAS, b, S) + channels, in_group, 0.0)
        direct = rstd * _load_parameter(affine, 0, 1, b, channels, S) * grad_bias
        indirect = slope * load_row(stats, CENTERED_SUM, b, channels, S) + pixels * intercept
        tl.store(table_row(terms, GRAD_INPUT_BIAS, b, S) + channels, direct + indirect, in_group)
        tl.store(table_row(terms, SLOPE, b, S) + channels, slope, in_group)
        tl.store(table_row(terms, INTERCEPT, b, S) + channels, intercept, in_group)

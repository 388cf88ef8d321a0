"""Where the normalisation kernels find their tiles and each other's results.

The pixels of a sample are divided into `splits` ranges of `split_size`, and a program handles one
range for one block of channels. No tensor size is a compile-time constant, so one variant of each
kernel serves all layers of a network.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

# The rows of `partials`, ``[B·splits, PARTIALS, C]``. Only the forward has pivots.
SUMS = tl.constexpr(0)
PRODUCTS = tl.constexpr(1)
PIVOTS = tl.constexpr(2)
PARTIALS = tl.constexpr(3)

# The rows of `stats`, ``[6, B, C]``, which `dp_kernels.norm` describes.
CENTER = tl.constexpr(0)
GAIN = tl.constexpr(1)
OFFSET = tl.constexpr(2)
MEAN_ERROR = tl.constexpr(3)
RSTD = tl.constexpr(4)
CENTERED_SUM = tl.constexpr(5)

# The rows of the backward's `terms`, ``[TERMS, B, C]``. The first three are each sample's gradient
# of a parameter. A group's sums add (x - center)·slope + intercept to the gradient of x.
GRAD_WEIGHT = tl.constexpr(0)
GRAD_BIAS = tl.constexpr(1)
GRAD_INPUT_BIAS = tl.constexpr(2)
SLOPE = tl.constexpr(3)
INTERCEPT = tl.constexpr(4)
TERMS = tl.constexpr(5)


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
def aligned(S: Sizes, T: Tiling) -> Sizes:
    """Returns the same sizes, in a form that shows the compiler where it can load vectors."""
    C = S.C
    pixels = S.pixels
    if T.CHANNELS_FIRST:
        pixels = pixels // T.ALIGNMENT * T.ALIGNMENT
    else:
        C = C // T.ALIGNMENT * T.ALIGNMENT
    return Sizes(S.B, C, S.groups, pixels, S.split_size // T.PIXELS * T.PIXELS, S.splits)


@triton.jit
def locate_program(program: tl.tensor, S: Sizes, T: Tiling) -> tl.tuple:
    """Returns a program's sample, its split, the start and end of its pixels, and its channels."""
    blocks = (S.C + T.CHANNELS - 1) // T.CHANNELS
    b = (program // blocks // S.splits).to(tl.int64)
    part = program // blocks % S.splits
    first = part * S.split_size
    channels = program % blocks * T.CHANNELS + tl.arange(0, T.CHANNELS)
    return b, part, first, tl.minimum(first + S.split_size, S.pixels), channels


@triton.jit
def locate_tile(
    b: tl.tensor, first: tl.tensor, channels: tl.tensor, S: Sizes, T: Tiling
) -> tl.tuple:
    """Returns the offsets and the mask of the ``[PIXELS, CHANNELS]`` tile at this pixel."""
    rows = (first + tl.arange(0, T.PIXELS))[:, None]
    columns = channels[None, :]
    if T.CHANNELS_FIRST:
        offsets = (b * S.C + columns) * S.pixels + rows
    else:
        offsets = (b * S.pixels + rows) * S.C + columns
    return offsets, (rows < S.pixels) & (columns < S.C)


@triton.jit
def partials_row(
    partials: tl.tensor, ROW: tl.constexpr, b: tl.tensor, part: tl.tensor, S: Sizes
) -> tl.tensor:
    """Returns the address of channel 0 in a row of one split's partial sums."""
    return partials + ((b * S.splits + part) * PARTIALS + ROW) * S.C


@triton.jit
def terms_after(partials: tl.tensor, S: Sizes) -> tl.tensor:
    """Returns the backward's `terms`, which follow its partial sums in one allocation."""
    return partials + S.B.to(tl.int64) * S.splits * PARTIALS * S.C


@triton.jit
def table_row(table: tl.tensor, ROW: tl.constexpr, b: tl.tensor, S: Sizes) -> tl.tensor:
    """Returns the address of sample b's channel 0 in a row of `stats` or `terms`."""
    return table + (S.B.to(tl.int64) * ROW + b) * S.C


@triton.jit
def load_row(
    table: tl.tensor, ROW: tl.constexpr, b: tl.tensor, channels: tl.tensor, S: Sizes
) -> tl.tensor:
    return tl.load(table_row(table, ROW, b, S) + channels, channels < S.C, 0.0)


@triton.jit
def store_if_given(
    target: tl.tensor, offsets: tl.tensor, values: tl.tensor, mask: tl.tensor
) -> None:
    if target is not None:
        tl.store(target + offsets, values.to(target.dtype.element_ty), mask)

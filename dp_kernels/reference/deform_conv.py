"""Deformable convolution as four gathers, which make its columns, and a matrix product."""

from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional as F

from dp_kernels._core.windows import pair, tap_pixels
from dp_kernels.checks import widened

FAR = 2.0**24  # an offset that leaves every image


def split_offsets(offset: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    """Returns dy and dx, each ``[B, G, K, Ho, Wo]``. One that is not finite becomes `FAR`."""
    taps = weight.shape[2] * weight.shape[3]
    near = torch.where(offset.abs() < FAR, offset, FAR)
    return near.unflatten(1, (offset.shape[1] // (2 * taps), taps, 2)).unbind(3)


def multiply_columns(columns: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Returns the convolution's result, given its samples as ``[B, C, K, Ho, Wo]``."""
    groups = columns.shape[1] // weight.shape[1]
    filters = weight.flatten(1)[:, :, None, None]
    return F.conv2d(columns.flatten(1, 2).to(weight.dtype), filters, bias, groups=groups)


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    mask: Tensor | None = None,
) -> Tensor:
    exact = widened(input.dtype)
    _, channels, height, width = input.shape
    dy, dx = split_offsets(offset.to(exact), weight)
    window = [*pair(stride), *pair(padding), *pair(dilation)]
    rows, columns = tap_pixels(offset.shape, weight.shape, window, offset.device)
    top = dy.detach().floor()
    left = dx.detach().floor()
    shares_y = 1 - (dy - top), dy - top
    shares_x = 1 - (dx - left), dx - left

    # A last pixel of zeros stands for all that lies outside the image.
    groups = dy.shape[1]
    maps = F.pad(input.to(exact).flatten(2), (0, 1)).unflatten(1, (groups, channels // groups))
    terms = []
    for i, j in product((0, 1), repeat=2):
        v = rows + top.long() + i
        u = columns + left.long() + j
        exists = (v >= 0) & (v < height) & (u >= 0) & (u < width)
        pixels = torch.where(exists, v * width + u, height * width).flatten(2)[:, :, None]
        values = maps.gather(3, pixels.expand(-1, -1, channels // groups, -1))
        terms.append(values.unflatten(3, dy.shape[2:]) * (shares_y[i] * shares_x[j])[:, :, None])
    samples = terms[0] + terms[1] + terms[2] + terms[3]
    if mask is not None:
        samples = samples * mask.reshape(dy.shape)[:, :, None]
    return multiply_columns(samples.flatten(1, 2), weight, bias)

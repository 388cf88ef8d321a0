"""StyleGAN2's layers with an equalised learning rate, and its residual discriminator."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diffpillars.images import Size
from diffpillars.runtime.constants import constant

GROUP = 4  # the minibatch deviation is taken over this many images


def halved(size: Size, times: int) -> Size:
    """The size of a map after so many halvings."""
    return Size(size.height // 2**times, size.width // 2**times)


def unit_rms(x: Tensor, dim: int = -1) -> Tensor:
    """Scales `x` to a root mean square of 1 along `dim`, which is StyleGAN's pixel norm."""
    return x * (x.square().mean(dim=dim, keepdim=True) + 1e-8).rsqrt()


def scaled_leaky_relu(x: Tensor) -> Tensor:
    return F.leaky_relu(x, 0.2) * math.sqrt(2)


def blur(x: Tensor, padding: int, upsample: bool = False) -> Tensor:
    """Filters by [1, 3, 3, 1] / 8 in both directions, after doubling the size if asked to."""
    taps = constant((0.125, 0.375, 0.375, 0.125), x.device, x.dtype)
    channels = x.shape[1]
    kernel = taps.outer(taps).repeat(channels, 1, 1, 1)
    if upsample:
        return F.conv_transpose2d(x, 4 * kernel, stride=2, padding=padding, groups=channels)
    return F.conv2d(x, kernel, padding=padding, groups=channels)


class EqualizedLinear(nn.Module):
    """A linear layer whose weights are scaled as they are used. `rate` scales its learning rate."""

    def __init__(self, inputs: int, outputs: int, rate: float = 1.0, bias: float = 0.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs) / rate)
        self.bias = nn.Parameter(torch.full((outputs,), bias / rate))
        self.rate = rate
        self.gain = rate / math.sqrt(inputs)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight * self.gain, self.bias * self.rate)


class EqualizedConv(nn.Module):
    """A convolution that keeps the size, or blurs and `halves` it. A `linear` one has no bias."""

    def __init__(
        self, inputs: int, outputs: int, size: int, halves: bool = False, linear: bool = False
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, size, size))
        self.bias = None if linear else nn.Parameter(torch.zeros(outputs))
        self.size = size
        self.halves = halves
        self.gain = 1 / math.sqrt(inputs * size**2)

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight * self.gain
        if self.halves:
            x = F.conv2d(blur(x, self.size // 2 + 1), weight, self.bias, stride=2)
        else:
            x = F.conv2d(x, weight, self.bias, padding=self.size // 2)
        return x if self.bias is None else scaled_leaky_relu(x)


class _ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first = EqualizedConv(inputs, inputs, 3)
        self.second = EqualizedConv(inputs, outputs, 3, halves=True)
        self.skip = EqualizedConv(inputs, outputs, 1, halves=True, linear=True)

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x)) + self.skip(x)) / math.sqrt(2)


def minibatch_deviation(x: Tensor) -> Tensor:
    """A channel ``[B, 1, H, W]`` that holds the features' mean deviation within each group."""
    group = math.gcd(len(x), GROUP)
    variance = x.float().unflatten(0, (group, -1)).var(dim=0, correction=0)
    deviation = (variance + 1e-8).sqrt().mean(dim=(1, 2, 3), keepdim=True)
    return deviation.repeat(group, 1, *x.shape[2:]).to(x.dtype)


class ResidualDiscriminator(nn.Module):
    """StyleGAN2's discriminator, from images to ``[B, outputs]``.

    Each of the `widths` after the first halves the size. With `deviation`, the last convolution
    also reads the `minibatch_deviation`.
    """

    def __init__(self, widths: tuple[int, ...], size: Size, outputs: int, deviation: bool) -> None:
        super().__init__()
        self.deviation = deviation
        last = widths[-1]
        blocks = (_ResidualBlock(*pair) for pair in pairwise(widths))
        self.blocks = nn.Sequential(EqualizedConv(3, widths[0], 1), *blocks)
        self.last = EqualizedConv(last + 1 if deviation else last, last, 3)
        cells = math.prod(halved(size, len(widths) - 1))
        hidden = max(last, min(outputs, 512))
        self.hidden = EqualizedLinear(last * cells, hidden)
        self.head = EqualizedLinear(hidden, outputs)

    def forward(self, images: Tensor) -> Tensor:
        x = self.blocks(images.contiguous(memory_format=torch.channels_last))
        if self.deviation:
            x = torch.cat([x, minibatch_deviation(x)], dim=1)
        return self.head(scaled_leaky_relu(self.hidden(self.last(x).flatten(1))))

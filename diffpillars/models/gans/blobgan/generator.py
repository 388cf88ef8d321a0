"""BlobGAN's layout network, and its StyleGAN2 generator with a style for each pixel."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diffpillars.images import Size
from diffpillars.models.gans.blobgan.blobs import (
    GEOMETRY,
    composite,
    coordinates,
    opacities,
    raw_width,
    splat,
)
from diffpillars.models.gans.blobgan.config import BlobGanConfig
from diffpillars.nn.layers import cat_channels
from diffpillars.nn.stylegan import EqualizedLinear, blur, halved, scaled_leaky_relu, unit_rms
from diffpillars.structures.latents import Latents

INPUT_SIZE = 3, 4  # of the learned map, which would paint objects of its own if it were finer
FLAT_TAPS = (0.25, 0.25, 0.25), (0.25, 2.0, 0.25), (0.25, 0.25, 0.25)  # factors on a new filter


class LayoutNetwork(nn.Module):
    """An MLP from noise to the raw values that `blobs.decode` turns into blobs."""

    def __init__(self, config: BlobGanConfig) -> None:
        super().__init__()
        hidden = [config.layout_width] * (config.layout_layers - 1)
        self.layers = nn.ModuleList(
            EqualizedLinear(inputs, outputs, config.layout_rate)
            for inputs, outputs in pairwise([config.noise, *hidden, raw_width(config)])
        )

    def forward(self, noise: Tensor) -> Tensor:
        x = unit_rms(noise)
        *hidden, last = self.layers
        for layer in hidden:
            x = scaled_leaky_relu(layer(x))
        return last(x)


class StyledConv(nn.Module):
    """A modulated 3 × 3 layer whose output has this `size`. Out of training, its noise is fixed."""

    noise: Tensor

    def __init__(
        self, inputs: int, outputs: int, style: int, size: Size, doubles: bool = False
    ) -> None:
        super().__init__()
        self.doubles = doubles
        self.style = EqualizedLinear(style, inputs, bias=1.0)
        self.weight = nn.Parameter(torch.randn(outputs, inputs, 3, 3))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.noise_gain = nn.Parameter(torch.zeros(1))
        self.register_buffer("noise", torch.randn(size))

    def forward(self, x: Tensor, styles: Tensor, weights: Tensor) -> Tensor:
        x = x * unit_rms(splat(self.style(styles), weights), dim=1)
        filters = F.normalize(self.weight, dim=(1, 2, 3))  # type: ignore[arg-type]
        if self.doubles:
            x = blur(F.conv_transpose2d(x, 4 * filters.transpose(0, 1), stride=2), padding=1)
        else:
            x = F.conv2d(x, filters, padding=1)
        noise = torch.randn_like(x[:, :1]) if self.training else self.noise
        return scaled_leaky_relu(x + self.noise_gain * noise + self.bias[:, None, None])


class ToRgb(nn.Module):
    """A modulated 1 × 1 layer that gives RGB."""

    def __init__(self, inputs: int, style: int) -> None:
        super().__init__()
        self.style = EqualizedLinear(style, inputs, bias=1.0)
        self.weight = nn.Parameter(torch.randn(3, inputs, 1, 1))
        self.bias = nn.Parameter(torch.zeros(3))

    def forward(self, x: Tensor, styles: Tensor, weights: Tensor) -> Tensor:
        x = x * splat(self.style(styles), weights)
        return F.conv2d(x, self.weight / math.sqrt(x.shape[1]), self.bias)


class SubpixelRgb(nn.Module):
    """A 3 × 3 layer that gives the RGB of 2 × 2 pixels for each of its own. It starts at 0."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(3 * 4, inputs, 3, 3))

    def forward(self, x: Tensor) -> Tensor:
        return F.pixel_shuffle(F.conv2d(x, self.weight / math.sqrt(9 * x.shape[1]), padding=1), 2)


class Generator(nn.Module):
    """The network that draws blobs. It also holds the layout network, which is trained with it."""

    def __init__(self, config: BlobGanConfig) -> None:
        super().__init__()
        self.config = config
        widths = config.widths
        style = config.style
        self.styled_size = halved(config.size, 1) if config.subpixel else config.size
        sizes = [halved(self.styled_size, i) for i in reversed(range(len(widths)))]
        self.layout = LayoutNetwork(config)
        blank = torch.zeros(1, config.structure, *INPUT_SIZE)
        self.input = nn.Parameter(blank) if config.learned_input else None
        self.doubling = nn.ModuleList(
            StyledConv(*pair, style, size, doubles=True)
            for pair, size in zip(pairwise(widths), sizes[1:], strict=True)
        )
        first = config.structure + 2 if config.blob_coordinates else config.structure
        self.plain = nn.ModuleList(
            StyledConv(inputs, outputs, style, size)
            for inputs, outputs, size in zip((first, *widths[1:]), widths, sizes, strict=True)
        )
        self.to_rgb = nn.ModuleList(ToRgb(width, style) for width in widths)
        self.subpixel = SubpixelRgb(widths[-1]) if config.subpixel else None
        if config.flat_start:
            for layer in (*self.doubling, *self.plain):
                layer.get_parameter("weight").detach().mul_(torch.tensor(FLAT_TAPS))

    def forward(self, blobs: Latents) -> Tensor:
        config = self.config
        pyramid = [composite(opacities(blobs, config.variance, self.styled_size))]
        for _ in self.doubling:
            pyramid.insert(0, F.avg_pool2d(pyramid[0], 2))  # which is bilinear halving
        vectors = torch.cat([blobs.background[:, None], blobs.objects[..., GEOMETRY:]], dim=1)
        structure, styles = vectors.split([config.structure, config.style], dim=-1)

        x = splat(structure, pyramid[0])
        if self.input is not None:
            smooth = F.interpolate(self.input, x.shape[2:], mode="bilinear", align_corners=True)
            x = x + smooth * pyramid[0][:, :1]
        if config.blob_coordinates:
            x = cat_channels([x, coordinates(blobs, config.variance, pyramid[0][:, 1:])])
        x = self.plain[0](x, styles, pyramid[0])
        rgb = self.to_rgb[0](x, styles, pyramid[0])
        for i, (coarse, fine) in enumerate(pairwise(pyramid), 1):
            x = self.plain[i](self.doubling[i - 1](x, styles, coarse), styles, fine)
            rgb = blur(rgb, padding=1, upsample=True) + self.to_rgb[i](x, styles, fine)
        if self.subpixel is not None:
            rgb = F.interpolate(rgb.contiguous(), scale_factor=2.0, mode="bilinear")
            rgb = rgb + self.subpixel(x)
        return (config.output_gain * rgb + 1) / 2

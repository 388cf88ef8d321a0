"""GIRAFFE's feature field and its neural renderer."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diffpillars.models.gans.giraffe.config import FieldConfig
from diffpillars.runtime.constants import constant


def positional_encoding(x: Tensor, octaves: int) -> Tensor:
    """The sines and cosines of 2ⁱπx, ``[..., 6 × octaves]``."""
    rates = constant(tuple(2**i * math.pi for i in range(octaves)), x.device)
    angles = (x[..., None] * rates).flatten(-2)
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


class FeatureField(nn.Module):
    """An MLP from a point, a direction and two codes to a raw density and features."""

    def __init__(self, config: FieldConfig, features: int) -> None:
        super().__init__()
        self.config = config
        width = config.width
        entries = range(2 if config.skip else 1)
        self.points = nn.ModuleList(nn.Linear(6 * config.octaves, width) for _ in entries)
        self.shapes = nn.ModuleList(nn.Linear(config.code, width) for _ in entries)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(config.layers - 1))
        self.density = nn.Linear(width, 1)
        self.hidden = nn.Linear(width, width)
        self.appearance = nn.Linear(config.code, width)
        self.direction = nn.Linear(6 * config.direction_octaves, width)
        self.features = nn.Linear(width, features)

    def forward(self, points: Tensor, directions: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
        """The raw density and the features at each point.

        The inputs broadcast. `codes` is the shape code, and then the appearance code.
        """
        config = self.config
        shape, appearance = codes.chunk(2, dim=-1)
        encoded = positional_encoding(points / config.extent, config.octaves)
        x = F.relu(self.points[0](encoded) + self.shapes[0](shape))
        for depth, layer in enumerate(self.layers, 2):
            x = F.relu(layer(x))
            if depth == config.skip:
                x = x + self.points[1](encoded) + self.shapes[1](shape)
        view = positional_encoding(F.normalize(directions, dim=-1) / 2, config.direction_octaves)
        hidden = self.hidden(x) + (self.appearance(appearance) + self.direction(view))
        return self.density(x)[..., 0].float(), self.features(F.relu(hidden)).float()


class NeuralRenderer(nn.Module):
    """Doubles a map of features several times, and adds to the RGB at each size."""

    def __init__(self, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv2d(*pair, 3, padding=1) for pair in pairwise(widths))
        self.to_rgb = nn.ModuleList(nn.Conv2d(width, 3, 3, padding=1) for width in widths)

    def forward(self, x: Tensor) -> Tensor:
        taps = constant((0.25, 0.5, 0.25), x.device)
        blur = taps.outer(taps).expand(3, 1, 3, 3)
        rgb = self.to_rgb[0](x)
        for layer, to_rgb in zip(self.layers, [*self.to_rgb][1:], strict=True):
            x = F.leaky_relu(layer(F.interpolate(x, scale_factor=2.0)), 0.2)
            rgb = F.interpolate(rgb, scale_factor=2.0, mode="bilinear")
            rgb = F.conv2d(F.pad(rgb, (1, 1, 1, 1), "reflect"), blur, groups=3) + to_rgb(x)
        return rgb.sigmoid()

"""EfficientDet's bidirectional feature pyramid (Tan et al., 2020)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def _downsample(x: Tensor) -> Tensor:
    return F.max_pool2d(x, 3, 2, 1)


class _Fusion(nn.Module):
    """A learned convex mix of maps, then a separable convolution."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.fusion_weights = nn.Parameter(torch.ones(inputs))
        self.conv = nn.Sequential(
            nn.SiLU(),
            nn.Conv2d(width, width, 3, padding=1, groups=width, bias=False),
            nn.Conv2d(width, width, 1, bias=False),
            nn.BatchNorm2d(width),
        )

    def forward(self, *maps: Tensor) -> Tensor:
        shares = self.fusion_weights.relu()
        shares = shares / (shares.sum() + 1e-4)
        return self.conv(sum(share * x for share, x in zip(shares, maps, strict=True)))


class _Layer(nn.Module):
    def __init__(self, levels: int, width: int) -> None:
        super().__init__()
        self.down = nn.ModuleList(_Fusion(2, width) for _ in range(levels - 1))
        # On the way up, every level but the coarsest also has a shortcut from the layer's input.
        self.up = nn.ModuleList(_Fusion(3, width) for _ in range(levels - 2))
        self.up.append(_Fusion(2, width))

    def forward(self, given: list[Tensor]) -> list[Tensor]:
        maps = list(given)
        for i in reversed(range(len(maps) - 1)):
            maps[i] = self.down[i](maps[i], F.interpolate(maps[i + 1], maps[i].shape[2:]))
        for i, fuse in enumerate(self.up, start=1):
            shortcut = [given[i]] if i < len(maps) - 1 else []
            maps[i] = fuse(maps[i], _downsample(maps[i - 1]), *shortcut)
        return maps


class BiFPN(nn.Module):
    """A pyramid of `levels` maps of `width`, from maps of these `widths`, finest first."""

    def __init__(self, widths: Sequence[int], width: int, levels: int, layers: int) -> None:
        super().__init__()
        self.levels = levels
        self.project = nn.ModuleList(
            nn.Sequential(nn.Conv2d(inputs, width, 1, bias=False), nn.BatchNorm2d(width))
            for inputs in widths
        )
        self.layers = nn.Sequential(*(_Layer(levels, width) for _ in range(layers)))

    def forward(self, given: Sequence[Tensor]) -> list[Tensor]:
        maps = [project(x) for project, x in zip(self.project, given, strict=True)]
        while len(maps) < self.levels:
            maps.append(_downsample(maps[-1]))
        return self.layers(maps)

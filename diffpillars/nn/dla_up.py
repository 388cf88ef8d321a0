"""The neck of Deep Layer Aggregation (Yu et al., 2018), which merges maps up to the finest."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from diffpillars.nn.layers import cat_channels, conv_bn_relu


class _Merge(nn.Module):
    def __init__(self, deeper: int, width: int) -> None:
        super().__init__()
        self.project = conv_bn_relu(nn.Conv2d(deeper, width, 3, padding=1, bias=False))
        self.upsample = nn.ConvTranspose2d(width, width, 4, 2, 1, groups=width, bias=False)
        self.fuse = conv_bn_relu(nn.Conv2d(2 * width, width, 3, padding=1, bias=False))
        bilinear = torch.tensor([0.25, 0.75, 0.75, 0.25])
        with torch.no_grad():
            self.upsample.weight.copy_(bilinear.outer(bilinear))

    def forward(self, finer: Tensor, deeper: Tensor) -> Tensor:
        return self.fuse(cat_channels([finer, self.upsample(self.project(deeper))]))


class DLAUp(nn.Module):
    """Merges maps of these `widths`, each half the size of the last, into one like the first."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.passes = nn.ModuleList(
            nn.ModuleList(_Merge(widths[level + 1], widths[level]) for _ in widths[level + 1 :])
            for level in reversed(range(len(widths) - 1))
        )

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        maps = list(maps)
        for count, merges in enumerate(self.passes, start=1):
            for i, merge in enumerate(merges.children(), start=len(maps) - count):
                maps[i] = merge(maps[i - 1], maps[i])
        return maps[-1]

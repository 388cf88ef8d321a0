"""The neck of Deep Layer Aggregation (Yu et al., 2018), which merges maps up to the finest."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from diffpillars.nn.layers import cat_channels, conv_bn_relu


class _Merge(nn.Module):
    def __init__(self, deeper: int, width: int, adds: bool, factor: int = 2) -> None:
        super().__init__()
        self.adds = adds
        joined = width if adds else 2 * width
        self.project = conv_bn_relu(nn.Conv2d(deeper, width, 3, padding=1, bias=False))
        self.upsample = nn.ConvTranspose2d(
            width, width, 2 * factor, factor, factor // 2, groups=width, bias=False
        )
        self.fuse = conv_bn_relu(nn.Conv2d(joined, width, 3, padding=1, bias=False))
        bilinear = torch.tensor([1 - abs((i + 0.5) / factor - 1) for i in range(2 * factor)])
        with torch.no_grad():
            self.upsample.weight.copy_(bilinear.outer(bilinear))

    def forward(self, finer: Tensor, deeper: Tensor) -> Tensor:
        upsampled = self.upsample(self.project(deeper))
        return self.fuse(finer + upsampled if self.adds else cat_channels([finer, upsampled]))


class DLAUp(nn.Module):
    """Merges maps of these `widths`, each half the size of the last, into one like the first.

    The `additive` form is CenterNet's. Its merges add where the others concatenate, and a last
    pass merges the results of the coarser passes into that of the finest.
    """

    def __init__(self, widths: Sequence[int], additive: bool = False) -> None:
        super().__init__()
        self.passes = nn.ModuleList(
            nn.ModuleList(
                _Merge(widths[level + 1], widths[level], additive) for _ in widths[level + 1 :]
            )
            for level in reversed(range(len(widths) - 1))
        )
        self.last_pass = nn.ModuleList()
        if additive:
            for level in range(1, len(widths) - 1):
                self.last_pass.append(_Merge(widths[level], widths[0], adds=True, factor=2**level))

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        maps = list(maps)
        results = []
        for count, merges in enumerate(self.passes, start=1):
            for i, merge in enumerate(merges.children(), start=len(maps) - count):
                maps[i] = merge(maps[i - 1], maps[i])
            results.append(maps[-1])
        merged = results.pop()
        for merge in self.last_pass:
            merged = merge(merged, results.pop())
        return merged

"""An encoder that finds each blob as the peak of a heatmap, and reads the rest of it there.

The release's encoder gives each slot outputs of its own. That suits rooms, where a slot always
draws the same kind of thing. On CLEVR a slot's object may lie anywhere among others like it, so an
image hardly says which slot holds what, and the safest guess for each slot is the mean place.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diffpillars.models.gans.base import CONTRAST, cell_places
from diffpillars.models.gans.blobgan import blobs
from diffpillars.models.gans.blobgan.config import BlobGanConfig
from diffpillars.nn.gather import gather_rows
from diffpillars.nn.heatmaps import gaussians, heatmap_loss, top_peaks
from diffpillars.nn.layers import cat_channels, he_sequential, valid_mask
from diffpillars.nn.losses import masked_mean
from diffpillars.runtime.constants import constant
from diffpillars.structures.latents import Latents

PEAK_BIAS = -3.0  # the heatmap's first logit, since few cells hold a blob


class Maps(NamedTuple):
    """What the encoder says of each cell of 4 × 4 pixels, and of the background."""

    heat: Tensor  # [B, H, W, 1]: the logit that a blob's centre lies in the cell
    rank: Tensor  # [B, H, W, 1]: the higher of two blobs lies in front
    offset: Tensor  # [B, H, W, 2]: from the cell's middle to that centre, in cells
    rows: Tensor  # [B, H, W, D]: the raw geometry and vectors of that blob
    background: Tensor  # [B, E]: its raw vectors


class PeakEncoder(nn.Module):
    """Convolutions of the config's `encoder_widths`, of which the first two halve the size."""

    def __init__(self, config: BlobGanConfig) -> None:
        super().__init__()
        self.config = config
        widths = config.encoder_widths
        vectors = config.structure + config.style
        layers = [
            nn.Conv2d(*pair, 4, 2, 1) if depth < 2 else nn.Conv2d(*pair, 3, 1, 1)
            for depth, pair in enumerate(pairwise((3 + 2, *widths)))
        ]
        self.trunk = he_sequential(layers, nn.GELU).append(nn.GELU())
        self.splits = [1, 1, 2, blobs.GEOMETRY + vectors]
        self.head = nn.Linear(widths[-1], sum(self.splits))
        self.background = nn.Linear(widths[-1], vectors)

    def forward(self, images: Tensor) -> Maps:
        """The maps of images whose pixels are from -1 to 1."""
        places = cell_places(images).permute(2, 0, 1).expand(len(images), -1, -1, -1)
        x = self.trunk(cat_channels([CONTRAST * images, places])).movedim(1, -1)
        heat, rank, offset, rows = self.head(x).float().split(self.splits, dim=-1)
        background = self.background(x.mean(dim=(1, 2))).float()
        return Maps(heat + PEAK_BIAS, rank, offset, rows, background)

    def find(self, maps: Maps, counts: Tensor) -> Latents:
        """The blobs at each image's `counts` highest peaks, from the back to the front."""
        slots, _ = top_peaks(maps.heat.detach(), self.config.slots, min_score=0)
        present = valid_mask(counts, slots.cells.shape[1])
        ranks = _at(maps.rank, slots.cells)[..., 0].masked_fill(~present, torch.inf)
        return self._read(maps, gather_rows(slots.cells, ranks.argsort(dim=1)), present)

    def follow(self, maps: Maps, truth: Latents) -> tuple[Latents, dict[str, Tensor]]:
        """The blobs that are read at the true centres, and the losses of the heatmap and the order.

        Each blob then has its true one's slot, so the two can be compared.
        """
        grid = _grid(maps)
        cells = (truth.positions * grid).minimum(grid - 1).long()
        labels = torch.zeros_like(cells[..., 0])
        heat = gaussians(cells, labels, torch.ones_like(cells), truth.present, maps.heat.shape)

        opacity = blobs.opacities(truth, self.config.variance, self.config.size).flatten(2)
        overlaps = (opacity @ opacity.mT).triu(diagonal=1) > 1  # only these show their order
        ranks = _at(maps.rank, cells)
        order = masked_mean(F.softplus(ranks - ranks.mT), overlaps)
        losses = {"heatmap": heatmap_loss(maps.heat, heat), "order": order}
        return self._read(maps, cells, truth.present), losses

    def _read(self, maps: Maps, cells: Tensor, present: Tensor) -> Latents:
        positions = (cells + 0.5 + _at(maps.offset, cells)) / _grid(maps)
        rows = _at(maps.rows, cells)
        return blobs.assemble(positions, rows, present, maps.background, self.config)


def _grid(maps: Maps) -> Tensor:
    """The numbers of cells across and down."""
    _, height, width, _ = maps.heat.shape
    return constant((float(width), float(height)), maps.heat.device)


def _at(values: Tensor, cells: Tensor) -> Tensor:
    """The rows of a map ``[B, H, W, C]`` at cells ``[B, N, 2]``, each a column and a row."""
    return gather_rows(values.flatten(1, 2), cells[..., 1] * values.shape[2] + cells[..., 0])

"""CenterNet's heatmaps (Zhou et al., 2019): their targets, their loss and their peaks."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from diffpillars.nn.layers import valid_mask

PEAK_OVERLAP = 0.7


class Slots(NamedTuple):
    """The heatmap cells at which the heads read objects. Image b has ``counts[b]`` of N slots."""

    cells: Tensor  # [B, N, 2]: the column and row that hold the projected 3D centre
    labels: Tensor  # [B, N]
    counts: Tensor  # [B]

    def first(self, count: int) -> "Slots":
        return Slots(self.cells[:, :count], self.labels[:, :count], self.counts)

    @property
    def exists(self) -> Tensor:
        return valid_mask(self.counts, self.labels.shape[1])


def gaussian_radius(size_2d: Tensor) -> Tensor:
    """CenterNet's radius ``[..., 1]``, in whole cells, for 2D boxes of this width and height."""
    span = size_2d.sum(dim=-1)
    area = size_2d.prod(dim=-1)
    overlap = PEAK_OVERLAP
    discriminant = (overlap * span) ** 2 + 4 * overlap * (1 - overlap) * area
    return (discriminant.sqrt() - overlap * span).floor()[..., None]


def gaussians(
    cells: Tensor, labels: Tensor, radii: Tensor, exists: Tensor, shape: Sequence[int]
) -> Tensor:
    """A heatmap of `shape` ``[B, H, W, classes]``: the objects' Gaussians, merged by their maximum.

    `cells` and `radii` are ``[B, N, 2]``, as (across, down). `labels` and `exists` are ``[B, N]``.
    """
    _, height, width, classes = shape

    def along(axis: int, count: int) -> Tensor:
        radius = radii[..., axis, None]
        offsets = torch.arange(count, device=radii.device) - cells[..., axis, None]
        bell = (-0.5 * (offsets * 6 / (2 * radius + 1)) ** 2).exp()
        return bell * (offsets.abs() <= radius) * exists[..., None]

    peaks = along(1, height)[..., None] * along(0, width)[..., None, :]
    merged = peaks.new_zeros(len(peaks), classes, height, width)
    merged.scatter_reduce_(1, labels[..., None, None].expand_as(peaks), peaks, "amax")
    return merged.movedim(1, -1)


def heatmap_loss(logits: Tensor, true: Tensor) -> Tensor:
    """CornerNet's focal loss, per peak. Logarithms of sigmoids need no clamp."""
    p = logits.sigmoid()
    is_peak = true == 1
    positive = (1 - p) ** 2 * F.logsigmoid(logits)
    negative = p**2 * F.logsigmoid(-logits)
    total = torch.where(is_peak, positive, (1 - true) ** 4 * negative).sum()
    return -total / is_peak.sum().clamp(min=1)


def top_peaks(logits: Tensor, count: int, min_score: float) -> tuple[Slots, Tensor]:
    """The best local maxima of ``[B, H, W, classes]``, and their scores. Weak ones are padding."""
    _, _, width, classes = logits.shape
    highest = F.max_pool2d(logits.movedim(-1, 1), 3, 1, 1).movedim(1, -1)
    peaks = logits.where(logits == highest, -math.inf).flatten(1)
    best, index = peaks.topk(min(count, peaks.shape[1]))
    scores = best.sigmoid()
    cell = index // classes
    cells = torch.stack([cell % width, cell // width], dim=-1)
    return Slots(cells, index % classes, (scores > min_score).sum(dim=1)), scores

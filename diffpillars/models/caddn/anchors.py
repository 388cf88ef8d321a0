"""SECOND's anchors: boxes into residuals of the anchors that they overlap, and back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from diffpillars.geometry import SceneObject
from diffpillars.geometry.scene import spelling
from diffpillars.models.caddn.config import CaDDNConfig

TURNS = 2  # each class has an anchor at 0° and one at 90°, in every second cell
DIRECTION_OFFSET = math.pi / 4  # where the two directions meet, since few cars head that way


class Targets(NamedTuple):
    """For each of A anchors."""

    is_positive: Tensor  # [B, A]
    is_counted: Tensor  # [B, A]: positive, or surely background
    residuals: Tensor  # [B, A, 7], and zero unless positive
    direction: Tensor  # [B, A]: 0 or 1


def _extents(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """The centre and size of each footprint, turned to the nearest axis."""
    is_across = boxes[..., 6:].sin().abs() > math.sqrt(0.5)
    return boxes[..., :2], boxes[..., 3:5].flip(-1).where(is_across, boxes[..., 3:5])


def _axis_iou(boxes: Tensor, anchors: Tensor) -> Tensor:
    """``[B, N, A]``. Working from the centres keeps equal overlaps exactly equal."""
    (center, size), (other, its_size) = _extents(boxes[:, :, None]), _extents(anchors)
    sides = ((size + its_size) / 2 - (center - other).abs()).minimum(size.minimum(its_size))
    shared = sides.clamp(min=0).prod(dim=-1)
    return shared / (size.prod(dim=-1) + its_size.prod(dim=-1) - shared)


def check_anchor_spacing(
    images: Sequence[Sequence[SceneObject]], config: CaDDNConfig
) -> str | None:
    """A warning if boxes are so small that they may lie between the anchors, touching none."""
    spacing = 2 * max(config.encoder.grid.cell_size[:2])
    sides = {name: min(size[:2]) for name, size in zip(config.classes, config.sizes, strict=True)}
    reaches = [
        min(item.box[3:5]) + sides[spelling(item.label, config.classes)]
        for objects in images
        for item in objects
    ]
    if not (small := sum(reach <= spacing for reach in reaches)):
        return None
    return (
        f"{small} of {len(reaches)} boxes are small enough to lie between the anchors, which are "
        f"{spacing:.2g} apart, and are not learned where they do: see --model.encoder.grid.shape"
    )


@dataclass(frozen=True)
class Anchors:
    """In the order (y, x, class, turn)."""

    config: CaDDNConfig
    boxes: Tensor  # [A, 7]
    labels: Tensor  # [A]

    @classmethod
    def of(cls, config: CaDDNConfig, device: torch.device) -> "Anchors":
        grid = config.encoder.grid
        grid = replace(grid, shape=(grid.shape[0] // 2, grid.shape[1] // 2, 1))
        places = grid.centers(device=device)[..., :2].reshape(-1, 1, 2)
        kinds = torch.arange(TURNS * len(config.classes), device=device)
        labels, yaws = kinds // TURNS, kinds % TURNS * (math.pi / TURNS)
        sizes = config.of_class("sizes", labels)
        heights = config.of_class("bottoms", labels) + sizes[:, 2] / 2
        rest = torch.cat([heights[:, None], sizes, yaws[:, None]], dim=1)
        boxes = F.pad(places, (0, 5)) + F.pad(rest, (2, 0))
        return cls(config, boxes.flatten(0, 1), labels.repeat(len(places)))

    @property
    def symmetry(self) -> Tensor:
        return self.config.of_class("symmetry", self.labels)

    def encode(self, boxes: Tensor, labels: Tensor) -> Targets:
        """An anchor goes to the box of its class that it overlaps most. Each box gets its best."""
        boxes, labels = F.pad(boxes, (0, 0, 0, 1)), F.pad(labels, (0, 1), value=-1)
        is_round = self.config.of_class("symmetry", labels) == 0
        boxes = torch.cat([boxes[..., :6], boxes[..., 6:].masked_fill(is_round[..., None], 0)], -1)
        overlaps = _axis_iou(boxes, self.boxes).where(labels[..., None] == self.labels, 0)
        is_best = (overlaps > 0) & (overlaps == overlaps.amax(dim=2, keepdim=True))
        overlap, owner = (overlaps + is_best).max(dim=1)
        low, high = self.config.of_class("matches", self.labels).unbind(-1)
        is_positive, boxes = overlap >= high, boxes.take_along_dim(owner[..., None], 1)

        parts = (
            (boxes[..., :3] - self.boxes[:, :3]) / self._units(),
            (boxes[..., 3:6] / self.boxes[:, 3:6]).log(),
            boxes[..., 6:] - self.boxes[:, 6:],
        )
        residuals = torch.cat(parts, dim=-1).where(is_positive[..., None], 0)
        direction = (boxes[..., 6] - DIRECTION_OFFSET).remainder(math.tau) >= math.pi
        return Targets(is_positive, is_positive | (overlap < low), residuals, direction.long())

    def decode(self, residuals: Tensor, direction: Tensor) -> Tensor:
        """``[B, A, 7]``. The yaw's residual counts up to a half turn, which `direction` settles."""
        centers = self.boxes[:, :3] + residuals[..., :3] * self._units()
        sizes = self.boxes[:, 3:6] * residuals[..., 3:6].clamp(-5, 5).exp()
        yaw, symmetry = self.boxes[:, 6] + residuals[..., 6], self.symmetry
        settled = (
            (yaw - DIRECTION_OFFSET).remainder(math.pi) + DIRECTION_OFFSET + math.pi * direction
        )
        yaw = (settled.where(symmetry == 1, yaw) + math.pi).remainder(math.tau) - math.pi
        return torch.cat([centers, sizes, yaw.where(symmetry > 0, 0)[..., None]], dim=-1)

    def _units(self) -> Tensor:
        diagonal = self.boxes[:, 3:5].norm(dim=1)
        return torch.stack([diagonal, diagonal, self.boxes[:, 5]], dim=1)

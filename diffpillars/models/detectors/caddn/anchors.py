"""SECOND's anchors, and the coding of boxes as residuals from the anchors that they overlap."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from diffpillars.models.detectors.caddn.config import CaDDNConfig
from diffpillars.nn.gather import gather_rows
from diffpillars.structures import Instances
from diffpillars.structures.geometry import wrapped

ROTATIONS = 2  # each class has an anchor at 0° and one at 90°, in every second cell
PUBLISHED_TURN = 1.57  # the release's 90°
DIRECTION_OFFSET = math.pi / 4  # where the two directions meet, since few cars head that way


class Targets(NamedTuple):
    """The training targets of A anchors."""

    is_positive: Tensor  # [B, A]
    is_counted: Tensor  # [B, A]: positive, or surely background
    residuals: Tensor  # [B, A, 7], and zero unless positive
    direction: Tensor  # [B, A]: 0 or 1


def _extents(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """The centre and size of each footprint, turned to the nearest axis."""
    is_across = boxes[..., 6:].sin().abs() > math.sqrt(0.5)
    return boxes[..., :2], boxes[..., 3:5].flip(-1).where(is_across, boxes[..., 3:5])


def _axis_iou(boxes: Tensor, anchors: Tensor) -> Tensor:
    """The IoUs ``[B, N, A]`` of the boxes' and the anchors' footprints, turned to the axes.

    Working from the centres keeps equal overlaps exactly equal.
    """
    center, size = _extents(boxes[:, :, None])
    anchor_center, anchor_size = _extents(anchors)
    sides = (size + anchor_size) / 2 - (center - anchor_center).abs()
    sides = sides.minimum(size.minimum(anchor_size))
    intersection = sides.clamp(min=0).prod(dim=-1)
    return intersection / (size.prod(dim=-1) + anchor_size.prod(dim=-1) - intersection)


def check_anchor_spacing(objects: Instances, config: CaDDNConfig) -> Iterator[str]:
    """Yields a warning if boxes are so small that they may lie between the anchors."""
    spacing = 2 * max(config.encoder.grid.cell_size[:2])
    anchors = config.per_class("sizes", objects.labels)
    reaches = objects.boxes[:, 3:5].amin(dim=1) + anchors[:, :2].amin(dim=1)
    if small := int((reaches <= spacing).sum()):
        yield (
            f"{small} of {objects.count} boxes are small enough to lie between the anchors, which "
            f"are {spacing:.2g} apart, and are not learned where they do: see "
            "--model.encoder.grid.shape"
        )


@dataclass(frozen=True)
class Anchors:
    """Every anchor, in the order (y, x, class, rotation)."""

    config: CaDDNConfig
    boxes: Tensor  # [A, 7]
    labels: Tensor  # [A]

    @classmethod
    def of(cls, config: CaDDNConfig, device: torch.device) -> "Anchors":
        grid = config.encoder.grid
        grid = replace(grid, shape=(grid.shape[0] // 2, grid.shape[1] // 2, 1))
        if config.edge_anchors:  # the outermost anchors stand on the grid's edges
            x = torch.linspace(grid.lower[0], grid.upper[0], grid.shape[0], device=device)
            y = torch.linspace(grid.lower[1], grid.upper[1], grid.shape[1], device=device)
            centers_xy = torch.stack(torch.broadcast_tensors(x, y[:, None]), dim=-1).reshape(
                -1, 1, 2
            )
        else:
            centers_xy = grid.centers(device=device)[..., :2].reshape(-1, 1, 2)
        kinds = torch.arange(ROTATIONS * len(config.classes), device=device)
        turn = PUBLISHED_TURN if config.edge_anchors else math.pi / ROTATIONS
        labels = kinds // ROTATIONS
        yaws = kinds % ROTATIONS * turn
        sizes = config.per_class("sizes", labels)
        heights = config.per_class("bottoms", labels) + sizes[:, 2] / 2
        rest = torch.cat([heights[:, None], sizes, yaws[:, None]], dim=1)
        boxes = F.pad(centers_xy, (0, 5)) + F.pad(rest, (2, 0))
        return cls(config, boxes.flatten(0, 1), labels.repeat(len(centers_xy)))

    @property
    def symmetry(self) -> Tensor:
        return self.config.per_class("symmetry", self.labels)

    def encode(self, boxes: Tensor, labels: Tensor) -> Targets:
        """Matches each anchor to the best box of its class, and each box to its best anchor."""
        boxes = F.pad(boxes, (0, 0, 0, 1))
        labels = F.pad(labels, (0, 1), value=-1)
        is_round = self.config.per_class("symmetry", labels) == 0
        boxes = torch.cat([boxes[..., :6], boxes[..., 6:].masked_fill(is_round[..., None], 0)], -1)
        overlaps = _axis_iou(boxes, self.boxes).where(labels[..., None] == self.labels, 0)
        is_best = (overlaps > 0) & (overlaps == overlaps.amax(dim=2, keepdim=True))
        # A box's best anchors get a bonus of 1, which passes any threshold.
        overlap, matched_idxs = torch.where(is_best, overlaps + 1, overlaps).max(dim=1)
        low, high = self.config.per_class("matches", self.labels).unbind(-1)
        is_positive = overlap >= high
        boxes = gather_rows(boxes, matched_idxs)

        parts = (
            (boxes[..., :3] - self.boxes[:, :3]) / self._units(),
            (boxes[..., 3:6] / self.boxes[:, 3:6]).log(),
            boxes[..., 6:] - self.boxes[:, 6:],
        )
        residuals = torch.cat(parts, dim=-1).where(is_positive[..., None], 0)
        direction = (boxes[..., 6] - DIRECTION_OFFSET).remainder(math.tau) >= math.pi
        return Targets(is_positive, is_positive | (overlap < low), residuals, direction.long())

    def decode(self, residuals: Tensor, direction: Tensor) -> Tensor:
        """The boxes ``[B, A, 7]``. A residual gives the yaw modulo π, and `direction` the half."""
        centers = self.boxes[:, :3] + residuals[..., :3] * self._units()
        sizes = self.boxes[:, 3:6] * residuals[..., 3:6].clamp(-5, 5).exp()
        yaw = self.boxes[:, 6] + residuals[..., 6]
        symmetry = self.symmetry
        settled = (
            (yaw - DIRECTION_OFFSET).remainder(math.pi) + DIRECTION_OFFSET + math.pi * direction
        )
        yaw = wrapped(settled.where(symmetry == 1, yaw))
        return torch.cat([centers, sizes, yaw.where(symmetry > 0, 0)[..., None]], dim=-1)

    def _units(self) -> Tensor:
        """The lengths ``[A, 3]`` in which the residuals of x, y and z are measured."""
        diagonal = self.boxes[:, 3:5].norm(dim=1)
        return torch.stack([diagonal, diagonal, self.boxes[:, 5]], dim=1)

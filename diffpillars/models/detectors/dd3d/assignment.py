"""FCOS's assignment of objects to the pyramid's locations, with centre sampling."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from diffpillars.models.detectors.dd3d.config import DD3DConfig
from diffpillars.models.detectors.dense import locations, whole_window
from diffpillars.nn.gather import gather_rows
from diffpillars.structures import Batch, boxes_2d, geometry

RADIUS = 1.5  # strides from a 2D box's middle, within which a location may be positive
MAX_POSITIVES = 9  # of one object on one level, which follows from the radius


class Positives(NamedTuple):
    """P slots for each image, which hold all of its positive locations."""

    indices: Tensor  # [B, P]: of the locations
    matched_idxs: Tensor  # [B, P]: of their objects
    points: Tensor  # [B, P, 2]: the pixels at which they stand
    sides: Tensor  # [B, P, 4]: pixels to the true 2D box's sides
    exists: Tensor  # [B, P]

    @property
    def centerness(self) -> Tensor:
        """FCOS's centerness ``[B, P]``, which is 0 for an empty slot."""
        first, last = self.sides.chunk(2, dim=-1)
        across, down = (first.minimum(last) / first.maximum(last)).unbind(-1)
        return (across * down).sqrt() * self.exists


def pyramid_locations(images: Tensor, config: DD3DConfig) -> list[Tensor]:
    """For each level, the pixels ``[H·W, 2]`` at which its cells stand."""
    return [locations(images[..., ::stride, ::stride], stride) for stride in config.strides]


def assign(batch: Batch, config: DD3DConfig) -> Positives:
    """Assigns the batch's objects to the locations of the pyramid.

    Where several objects claim a location, the one with the smallest 2D box gets it.
    """
    true = batch.instances
    levels = pyramid_locations(batch.images, config)
    boxes = boxes_2d.clipped(true.boxes_2d, whole_window(batch.images)[:, None])
    centers, sizes = boxes_2d.center_and_size(boxes)
    depth = geometry.project_points(true.boxes[..., :3], batch.projections)[..., 2]
    areas = sizes.prod(dim=-1).where((true.labels >= 0) & (depth > geometry.NEAR), math.inf)

    cuts = (0, *config.level_cuts, math.inf)
    costs = []
    for i, (points, stride) in enumerate(zip(levels, config.strides, strict=True)):
        nearest, farthest = boxes_2d.to_sides(boxes[:, None], points[:, None]).aminmax(dim=-1)
        is_central = (points[:, None] - centers[:, None]).abs().amax(dim=-1) < RADIUS * stride
        fits = is_central & (nearest > 0) & (farthest >= cuts[i]) & (farthest <= cuts[i + 1])
        costs.append(areas[:, None].where(fits, math.inf))
    smallest, matched_idxs = torch.cat(costs, dim=1).min(dim=-1)

    slots = min(MAX_POSITIVES * len(levels) * true.count, smallest.shape[1])
    smallest, indices = smallest.topk(slots, largest=False)
    matched_idxs = matched_idxs.gather(1, indices)
    exists = smallest.isfinite()
    points = torch.cat(levels)[indices]
    sides = boxes_2d.to_sides(gather_rows(boxes, matched_idxs), points).where(exists[..., None], 1)
    return Positives(indices, matched_idxs, points, sides, exists)


def is_assigned(positives: Positives, count: int) -> Tensor:
    """A mask ``[B, count]`` of the objects that have a positive location."""
    return (F.one_hot(positives.matched_idxs, count).bool() & positives.exists[..., None]).any(1)

"""Encodes boxes as the heads' targets, and decodes them. 2D lengths are in stride-4 cells.

Nothing here assumes a level camera. For KITTI's, the heading is −alpha − 90°.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from diffpillars.models.detectors.roi.config import RoiConfig
from diffpillars.nn.backbones import STRIDE
from diffpillars.nn.gather import gather_rows, unsqueezed_like
from diffpillars.nn.heatmaps import Slots, gaussian_radius, gaussians
from diffpillars.runtime.constants import constant
from diffpillars.structures import Batch, geometry

HEADING_BINS = 12
BIN_WIDTH = math.tau / HEADING_BINS
MIN_SIDE = 0.01  # metres


class BoxCode(NamedTuple):
    """What the heads predict of each object, as tensors ``[B, N, ...]``."""

    offset_2d: Tensor  # from the cell to the 2D box's centre
    size_2d: Tensor
    offset_3d: Tensor  # from the cell to the projected 3D centre
    size_3d: Tensor  # metres beyond the class's usual size
    bin: Tensor  # of the heading, from the ray through the 2D centre, times the class's symmetry
    residual: Tensor  # radians from that bin's middle
    depth: Tensor


def decode_2d(slots: Slots, offset: Tensor, size: Tensor) -> Tensor:
    """The 2D boxes ``[B, N, 4]`` in cells: left, top, right and bottom."""
    center = slots.cells + offset
    return torch.cat([center - size / 2, center + size / 2], dim=-1)


def _azimuth(cells: Tensor, projections: Tensor) -> Tensor:
    _, rays = geometry.rays_through(cells * STRIDE, projections)
    return torch.atan2(rays[..., 1], rays[..., 0])


def encode(batch: Batch, config: RoiConfig) -> tuple[Slots, BoxCode]:
    """The targets. They omit objects centred off the map, and by default those marked `ignore`."""
    boxes = F.pad(batch.instances.boxes, (0, 0, 0, 1))
    labels = F.pad(batch.instances.labels, (0, 1), value=-1)
    seen = geometry.project_points(boxes[..., :3], batch.projections)
    depth = seen[..., 2].clamp(min=geometry.NEAR)
    center = seen[..., :2] / depth[..., None] / STRIDE
    height, width = batch.images.shape[2:]
    limits = constant((width // STRIDE, height // STRIDE), boxes.device)
    cells = center.floor()
    is_used = (labels >= 0) & (depth > geometry.NEAR)
    if not config.all_objects:
        is_used &= ~F.pad(batch.instances.ignore, (0, 1))
    is_used &= ((cells >= 0) & (cells < limits)).all(dim=-1)

    first, last = (F.pad(batch.instances.boxes_2d, (0, 0, 0, 1)) / STRIDE).chunk(2, dim=-1)
    middle = (first + last) / 2
    angle = boxes[..., 6] - _azimuth(middle, batch.projections)
    angle = angle * config.per_class("symmetry", labels)
    nearest = (angle / BIN_WIDTH).round()
    code = BoxCode(
        middle - cells,
        last - first,
        center - cells,
        boxes[..., 3:6] - config.per_class("sizes", labels),
        nearest.long().remainder(HEADING_BINS),
        angle - nearest * BIN_WIDTH,
        depth,
    )

    count = max(batch.instances.labels.shape[1], 1)
    order = is_used.byte().argsort(dim=1, descending=True, stable=True)[:, :count]
    is_used = gather_rows(is_used, order)

    def packed(field: Tensor) -> Tensor:
        """The field with the used objects first, and zeros after them."""
        return gather_rows(field, order).where(unsqueezed_like(is_used, field), 0)

    slots = Slots(packed(cells).long(), packed(labels), is_used.sum(dim=1))
    return slots, BoxCode(*map(packed, code))


def decode(slots: Slots, code: BoxCode, projections: Tensor, config: RoiConfig) -> Tensor:
    """The boxes ``[B, N, 7]`` that a code stands for. A round object's yaw is 0."""
    eye, rays = geometry.rays_through((slots.cells + code.offset_3d) * STRIDE, projections)
    sizes = (config.per_class("sizes", slots.labels) + code.size_3d).clamp(min=MIN_SIDE)
    symmetry = config.per_class("symmetry", slots.labels)
    yaw = (code.bin * BIN_WIDTH + code.residual) / symmetry.clamp(min=1)
    yaw = yaw + _azimuth(slots.cells + code.offset_2d, projections)
    yaw = geometry.wrapped(yaw).where(symmetry > 0, 0)
    return torch.cat([eye + rays * code.depth[..., None], sizes, yaw[..., None]], dim=-1)


def heatmap(slots: Slots, size_2d: Tensor, shape: torch.Size) -> Tensor:
    """The true heatmap ``[B, H, W, classes]``: CenterNet's Gaussians, merged by their maximum."""
    radii = gaussian_radius(size_2d).expand_as(size_2d)
    return gaussians(slots.cells, slots.labels, radii, slots.exists, shape)

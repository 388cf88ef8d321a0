"""Encodes boxes as the heads' targets, and decodes them. 2D lengths are in stride-4 cells.

Nothing here assumes a level camera. For KITTI's, the heading is −alpha − 90°.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from diffpillars.devices import constant
from diffpillars.models.roi.config import RoiConfig
from diffpillars.nn.backbones import STRIDE
from diffpillars.nn.layers import valid_mask
from diffpillars.structures import Batch, geometry

HEADING_BINS = 12
BIN_WIDTH = math.tau / HEADING_BINS
MIN_SIDE = 0.01  # metres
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
    """``[B, N, 4]``: left, top, right and bottom."""
    center = slots.cells + offset
    return torch.cat([center - size / 2, center + size / 2], dim=-1)


def _azimuth(cells: Tensor, projections: Tensor) -> Tensor:
    _, rays = geometry.rays_through(cells * STRIDE, projections)
    return torch.atan2(rays[..., 1], rays[..., 0])


def encode(batch: Batch, config: RoiConfig) -> tuple[Slots, BoxCode]:
    """The targets. They omit objects centred off the map, and by default those marked `ignore`."""
    boxes, labels = (
        F.pad(batch.instances.boxes, (0, 0, 0, 1)),
        F.pad(batch.instances.labels, (0, 1), value=-1),
    )
    seen = geometry.project_points(boxes[..., :3], batch.projections)
    depth = seen[..., 2].clamp(min=geometry.NEAR)
    center = seen[..., :2] / depth[..., None] / STRIDE
    limits = constant(tuple(side // STRIDE for side in batch.images.shape[:1:-1]), boxes.device)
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
    rows = torch.arange(len(order), device=order.device)[:, None]
    is_used = is_used[rows, order]

    def packed(field: Tensor) -> Tensor:
        return field[rows, order].where(is_used if field.dim() == 2 else is_used[..., None], 0)

    slots = Slots(packed(cells).long(), packed(labels), is_used.sum(dim=1))
    return slots, BoxCode(*map(packed, code))


def decode(slots: Slots, code: BoxCode, projections: Tensor, config: RoiConfig) -> Tensor:
    """``[B, N, 7]``. A round object's yaw is 0."""
    eye, rays = geometry.rays_through((slots.cells + code.offset_3d) * STRIDE, projections)
    sizes = (config.per_class("sizes", slots.labels) + code.size_3d).clamp(min=MIN_SIDE)
    symmetry = config.per_class("symmetry", slots.labels)
    yaw = (code.bin * BIN_WIDTH + code.residual) / symmetry.clamp(min=1)
    yaw = yaw + _azimuth(slots.cells + code.offset_2d, projections)
    yaw = geometry.wrapped(yaw).where(symmetry > 0, 0)
    return torch.cat([eye + rays * code.depth[..., None], sizes, yaw[..., None]], dim=-1)


def heatmap(slots: Slots, size_2d: Tensor, shape: torch.Size) -> Tensor:
    """``[B, H, W, classes]``: CenterNet's Gaussians, merged by their maximum."""
    _, height, width, classes = shape
    span, area, o = size_2d.sum(dim=-1), size_2d.prod(dim=-1), PEAK_OVERLAP
    radius = (((o * span) ** 2 + 4 * o * (1 - o) * area).sqrt() - o * span).floor()[..., None]

    def along(axis: int, count: int) -> Tensor:
        offsets = torch.arange(count, device=radius.device) - slots.cells[..., axis, None]
        bell = (-0.5 * (offsets * 6 / (2 * radius + 1)) ** 2).exp()
        return bell * (offsets.abs() <= radius) * slots.exists[..., None]

    peaks = along(1, height)[..., None] * along(0, width)[..., None, :]
    merged = peaks.new_zeros(len(peaks), classes, height, width)
    merged.scatter_reduce_(1, slots.labels[..., None, None].expand_as(peaks), peaks, "amax")
    return merged.movedim(1, -1)


def top_peaks(logits: Tensor, count: int, min_score: float) -> tuple[Slots, Tensor]:
    """The best local maxima of ``[B, H, W, classes]``, and their scores. Weak ones are padding."""
    _, _, width, classes = logits.shape
    highest = F.max_pool2d(logits.movedim(-1, 1), 3, 1, 1).movedim(1, -1)
    peaks = logits.where(logits == highest, -math.inf).flatten(1)
    best, index = peaks.topk(min(count, peaks.shape[1]))
    scores, cell = best.sigmoid(), index // classes
    cells = torch.stack([cell % width, cell // width], dim=-1)
    return Slots(cells, index % classes, (scores > min_score).sum(dim=1)), scores

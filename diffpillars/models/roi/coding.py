"""Boxes as the heads' targets, and back. Lengths in the image are in cells of the stride-4 map.

Nothing here assumes a level camera. For KITTI's, the heading is −alpha − 90°.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from diffpillars.data.samples import Views
from diffpillars.devices import constant
from diffpillars.geometry import frames
from diffpillars.models.roi.config import RoiConfig
from diffpillars.nn.backbones import STRIDE
from diffpillars.nn.layers import occupied

HEADING_BINS = 12
BIN_WIDTH = math.tau / HEADING_BINS
MIN_SIDE = 0.01  # metres
PEAK_OVERLAP = 0.7


class Slots(NamedTuple):
    """Where each object is read. Image b has the first ``counts[b]`` of N."""

    cells: Tensor  # [B, N, 2]: the column and row that hold the projected 3D centre
    labels: Tensor  # [B, N]
    counts: Tensor  # [B]

    def first(self, count: int) -> "Slots":
        return Slots(self.cells[:, :count], self.labels[:, :count], self.counts)

    @property
    def exists(self) -> Tensor:
        return occupied(self.counts, self.labels.shape[1])


class Code(NamedTuple):
    """``[B, N, ...]``."""

    offset_2d: Tensor  # from the cell to the 2D box's centre
    size_2d: Tensor
    offset_3d: Tensor  # from the cell to the projected 3D centre
    size_3d: Tensor  # metres beyond the class's usual size
    bin: Tensor  # of the heading, from the ray through the 2D centre, times the class's symmetry
    residual: Tensor  # radians from that bin's middle
    depth: Tensor


def outlines(slots: Slots, offset: Tensor, size: Tensor) -> Tensor:
    """``[B, N, 4]``: left, top, right and bottom."""
    center = slots.cells + offset
    return torch.cat([center - size / 2, center + size / 2], dim=-1)


def _azimuth(cells: Tensor, projections: Tensor) -> Tensor:
    _, rays = frames.rays_through(cells * STRIDE, projections)
    return torch.atan2(rays[..., 1], rays[..., 0])


def encode(views: Views, config: RoiConfig) -> tuple[Slots, Code]:
    """Leaves out the objects centred off the map, and unless `all_objects`, the obscure ones."""
    boxes, labels = F.pad(views.boxes, (0, 0, 0, 1)), F.pad(views.labels, (0, 1), value=-1)
    seen = frames.projected(boxes[..., :3], views.projections)
    depth = seen[..., 2].clamp(min=frames.NEAR)
    center = seen[..., :2] / depth[..., None] / STRIDE
    limits = constant(tuple(side // STRIDE for side in views.images.shape[:1:-1]), boxes.device)
    cells = center.floor()
    is_used = (labels >= 0) & (depth > frames.NEAR)
    if not config.all_objects:
        is_used &= ~F.pad(views.obscure, (0, 1))
    is_used &= ((cells >= 0) & (cells < limits)).all(dim=-1)

    first, last = (F.pad(views.outlines, (0, 0, 0, 1)) / STRIDE).chunk(2, dim=-1)
    middle = (first + last) / 2
    angle = boxes[..., 6] - _azimuth(middle, views.projections)
    angle = angle * config.of_class("symmetry", labels)
    nearest = (angle / BIN_WIDTH).round()
    code = Code(
        middle - cells,
        last - first,
        center - cells,
        boxes[..., 3:6] - config.of_class("sizes", labels),
        nearest.long().remainder(HEADING_BINS),
        angle - nearest * BIN_WIDTH,
        depth,
    )

    count = max(views.labels.shape[1], 1)
    order = is_used.byte().argsort(dim=1, descending=True, stable=True)[:, :count]
    rows = torch.arange(len(order), device=order.device)[:, None]
    is_used = is_used[rows, order]

    def packed(field: Tensor) -> Tensor:
        return field[rows, order].where(is_used if field.dim() == 2 else is_used[..., None], 0)

    slots = Slots(packed(cells).long(), packed(labels), is_used.sum(dim=1))
    return slots, Code(*map(packed, code))


def decode(slots: Slots, code: Code, projections: Tensor, config: RoiConfig) -> Tensor:
    """``[B, N, 7]``. A round object's yaw is 0."""
    eye, rays = frames.rays_through((slots.cells + code.offset_3d) * STRIDE, projections)
    sizes = (config.of_class("sizes", slots.labels) + code.size_3d).clamp(min=MIN_SIDE)
    symmetry = config.of_class("symmetry", slots.labels)
    yaw = (code.bin * BIN_WIDTH + code.residual) / symmetry.clamp(min=1)
    yaw = yaw + _azimuth(slots.cells + code.offset_2d, projections)
    yaw = ((yaw + math.pi).remainder(math.tau) - math.pi).where(symmetry > 0, 0)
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


def strongest(logits: Tensor, count: int, min_score: float) -> tuple[Slots, Tensor]:
    """The best local maxima of ``[B, H, W, classes]``, and their scores. The weak do not count."""
    _, _, width, classes = logits.shape
    highest = F.max_pool2d(logits.movedim(-1, 1), 3, 1, 1).movedim(1, -1)
    peaks = logits.where(logits == highest, -math.inf).flatten(1)
    best, index = peaks.topk(min(count, peaks.shape[1]))
    scores, cell = best.sigmoid(), index // classes
    cells = torch.stack([cell % width, cell // width], dim=-1)
    return Slots(cells, index % classes, (scores > min_score).sum(dim=1)), scores

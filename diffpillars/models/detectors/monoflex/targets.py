"""Encodes true boxes as MonoFlex's targets. 2D lengths are in stride-4 cells."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from diffpillars.models.detectors.dense import corner_offsets, whole_window
from diffpillars.models.detectors.monoflex import border, coding
from diffpillars.models.detectors.monoflex.config import MonoFlexConfig
from diffpillars.nn.backbones import STRIDE
from diffpillars.nn.heatmaps import gaussian_radius, gaussians
from diffpillars.structures import Batch, boxes_2d, geometry
from diffpillars.transforms import Framed

# An object is dropped if this share of it is cut off and a side has this many of KITTI's pixels.
MAX_TRUNCATION = 0.9
MIN_TRUNCATED_SIDE = 20


class Targets(NamedTuple):
    """MonoFlex's targets, as tensors ``[B, N, ...]`` in the order of the batch's objects."""

    exists: Tensor  # whether the object is learned
    is_outside: Tensor  # whether its projected centre is outside the image
    labels: Tensor
    cells: Tensor  # the column and row of its peak
    radii: Tensor  # of its Gaussian, across and down
    sides: Tensor  # from the cell to the 2D box's left, top, right and bottom
    offset: Tensor  # from the cell to the projected 3D centre
    depth: Tensor

    def heatmap(self, shape: Sequence[int]) -> Tensor:
        return gaussians(self.cells, self.labels, self.radii, self.exists, shape)


def windows_of(batch: Batch | Framed) -> Tensor:
    """The 2D box ``[B, 4]`` that each image fills in its input, which may be padded."""
    return batch.extras["windows"] if "windows" in batch.extras else whole_window(batch.images)


def keypoints_3d(boxes: Tensor) -> Tensor:
    """The keypoints ``[B, N, 10, 3]``: the eight corners, the bottom's centre and the top's."""
    corners = corner_offsets(boxes[..., 3:6])
    face_heights = corners[..., ::4, 2:]  # the z of one bottom corner and of one top corner
    face_centers = F.pad(face_heights, (2, 0))  # with x = y = 0
    offsets = torch.cat([corners, face_centers], dim=-2)
    return boxes[..., None, :3] + geometry.rotate_z(offsets, boxes[..., 6:].expand(-1, -1, 10))


def projected(points: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """Projects points ``[B, ..., 3]``. Returns pixels, depths, and whether each is in the image."""
    seen = geometry.project_points(points.flatten(1, -2), batch.projections)
    pixels = seen[..., :2] / seen[..., 2:].clamp(min=geometry.NEAR)
    depth = seen[..., 2]
    is_inside = (boxes_2d.to_sides(windows_of(batch)[:, None], pixels) >= 0).all(dim=-1)
    is_inside = is_inside & (depth > geometry.NEAR)
    shape = points.shape[1:-1]
    return pixels.unflatten(1, shape), depth.unflatten(1, shape), is_inside.unflatten(1, shape)


def _area(boxes: Tensor) -> Tensor:
    _, size = boxes_2d.center_and_size(boxes)
    return size.prod(dim=-1)


def encode(batch: Batch, config: MonoFlexConfig) -> Targets:
    """The targets of a batch.

    An object that is centred outside the image gets its peak on the image's border.
    """
    true = batch.instances
    windows = windows_of(batch)[:, None]
    center, depth, is_inside = projected(true.boxes[..., :3], batch)
    corners, _, is_seen = projected(keypoints_3d(true.boxes), batch)
    amodal_box = torch.cat(corners.aminmax(dim=2), dim=-1)  # around the projected keypoints
    is_whole = is_seen.all(dim=-1, keepdim=True)
    box = amodal_box.where(is_whole, boxes_2d.clipped(true.boxes_2d, windows))
    middle, size = boxes_2d.center_and_size(box)

    amodal_area = _area(amodal_box)
    visible_area = _area(boxes_2d.clipped(amodal_box, windows))
    narrowest = size.amin(dim=-1)
    is_sliver = narrowest <= MIN_TRUNCATED_SIDE * coding.zooms(batch.projections, config)
    is_sliver &= visible_area <= (1 - MAX_TRUNCATION) * amodal_area
    exists = (true.labels >= 0) & (depth > geometry.NEAR) & (narrowest > 0) & ~is_sliver

    # The share of the way from the 2D box's middle to the centre at which each axis leaves.
    nearest = center.clamp(windows[..., :2], windows[..., 2:])
    shares = ((nearest - middle) / (center - middle)).where(nearest != center, 1)
    share = shares.amin(dim=-1, keepdim=True)
    cells = (middle.lerp(center, share) / STRIDE).round().clamp(*border.cell_range(windows[:, 0]))
    sides = boxes_2d.to_sides(box / STRIDE, cells)
    along_border = (sides[..., :2].minimum(sides[..., 2:]) / 2).floor().clamp(min=0)
    # A peak on the border spreads along it, and not along the axis that leaves the image first.
    border_radii = along_border.where(shares > share, 0)
    radii = gaussian_radius(size / STRIDE).where(is_inside[..., None], border_radii)
    return Targets(
        exists=exists,
        is_outside=exists & ~is_inside,
        labels=true.labels.clamp(min=0),
        cells=cells.long(),
        radii=radii,
        sides=sides,
        offset=center / STRIDE - cells,
        depth=depth,
    )

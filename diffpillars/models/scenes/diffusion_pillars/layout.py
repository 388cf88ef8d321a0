"""The layout, which is a bird's-eye map of the boxes: how they are encoded and decoded.

A cell's diffused channels are a one-hot class, SECOND's residuals (x, y, z, dx, dy, dz), a heading
and a direction. All are zero in the background.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from einops import einsum, rearrange
from torch import Tensor
from torch.nn import functional as F

import dp_kernels
from diffpillars.errors import InputError, require_range
from diffpillars.runtime.constants import constant
from diffpillars.structures import Instances
from diffpillars.structures.geometry import rotate_z
from diffpillars.structures.scene import MAX_OBJECTS

BOX_CHANNELS = 8
PEAKS_AT_ONCE = 512  # each peak is compared with every cell, so this bounds the memory


@dataclass(frozen=True)
class LayoutConfig:
    classes: tuple[str, ...] = ("cube", "sphere", "cylinder")
    symmetry: tuple[int, ...] = (4, 0, 0)
    """Each class's order of rotational symmetry: 1 for a car, 4 for a cube, 0 if it is round."""
    heading: Literal["symmetric", "sine"] = "symmetric"
    """(sin kθ, cos kθ) for symmetry k, or the paper's sin θ with a direction bit."""
    anchor: tuple[float, float, float, float] = (0.5, 1.0, 1.0, 1.0)
    """The anchor's z, dx, dy and dz."""
    gains: tuple[float, float, float] = (4.0, 5.0, 3.0)
    """Scale the residuals of position, height and size to about ±1, so noise does not hide them."""
    radius: float = 0.33
    """A cell this near to an object's centre is positive, as its nearest cell always is."""
    appearance: int = 32
    """The length of each object's appearance vector."""
    min_score: float = 0.3
    """Boxes that score less are dropped."""
    nms_iou: float = 0.1
    max_objects: int = MAX_OBJECTS
    """Keep only this many of the best boxes. By default, as many as a scene can hold."""

    def __post_init__(self) -> None:
        if not self.classes or len(self.classes) != len(self.symmetry):
            raise InputError(f"each of {self.classes} needs a symmetry, got {self.symmetry}")
        if not all(0 < value < math.inf for value in (*self.gains, *self.anchor[1:])):
            raise InputError(
                f"gains and anchor sizes must be positive: {self.gains}, {self.anchor}"
            )
        require_range(self, 1, 1000, "appearance")
        require_range(self, 1, MAX_OBJECTS, "max_objects")
        require_range(self, 0, 1, "min_score", "nms_iou")
        require_range(self, 1e-3, math.inf, "radius")


def as_logits(values: Tensor) -> Tensor:
    """Reads a channel whose targets are 0 and 1 as a logit."""
    return 8 * (values - 0.5)


def _cells(layout: Tensor) -> Tensor:
    return rearrange(layout, "b c y x -> b (y x) c")


@dataclass(frozen=True)
class Layout:
    config: LayoutConfig
    grid: dp_kernels.VoxelGrid

    @property
    def channels(self) -> int:
        return len(self.config.classes) + BOX_CHANNELS

    def class_scores(self, layout: Tensor) -> Tensor:
        """``[B, classes, Y, X]``, from 0 to 1."""
        return as_logits(layout[:, :-BOX_CHANNELS]).sigmoid()

    def encode(self, boxes: Tensor, labels: Tensor) -> Tensor:
        """``[B, channels, Y, X]``. A cell near two objects belongs to the nearer."""
        boxes = F.pad(boxes, (0, 0, 0, 1))
        labels = F.pad(labels, (0, 1), value=-1)
        distances = self._distances(boxes[..., :2]).masked_fill(labels[..., None] < 0, math.inf)
        distance, matched_idxs = distances.min(dim=1)
        boxes = boxes.take_along_dim(matched_idxs[..., None], 1)
        labels = labels.gather(1, matched_idxs).clamp(0)

        origin, unit, size, size_gain = self._anchors(boxes)
        yaw = boxes[..., 6]
        order = self._symmetry(labels)
        if self.config.heading == "symmetric":
            angle = order * yaw
            heading = torch.stack([angle.sin(), angle.cos().where(order > 0, 0)], dim=-1)
        else:
            heading = torch.stack([yaw.sin(), (yaw.cos() > 0).float()], dim=-1)
        values = [
            F.one_hot(labels, len(self.config.classes)),
            (boxes[..., :3] - origin) / unit,
            (boxes[..., 3:6] / size).log() * size_gain,
            heading,
        ]
        radius = max(self.config.radius, 0.501 * math.hypot(*self.grid.cell_size[:2]))
        cells = torch.cat(values, dim=-1).where(distance[..., None] < radius, 0)
        return rearrange(cells, "b (y x) c -> b c y x", x=self.grid.shape[0])

    def decode(
        self, layout: Tensor, slots: int | None = None, min_score: float | None = None
    ) -> Instances:
        """Finds the class score's peaks, averages the cells near each by score², and runs NMS.

        By default it reads every peak above `min_score`, and waits for the device to count them.
        Given `slots`, it returns that many objects from four times as many peaks, without waiting.
        """
        config = self.config
        cut = config.min_score if min_score is None else min_score
        class_scores = self.class_scores(layout)
        best = class_scores.amax(dim=1, keepdim=True)
        peaks = _cells(best.where(best == F.max_pool2d(best, 3, 1, 1), 0))[..., 0]
        if slots:
            count = 4 * slots
        else:
            counts = (peaks > cut).sum(dim=1)
            count = max(int(counts.max()), 1)
        scores, peak = peaks.topk(min(count, peaks.shape[1]))

        origin, unit, size, size_gain = self._anchors(layout)
        cells = _cells(layout[:, -BOX_CHANNELS:])
        centers = origin + cells[..., :3] * unit
        values = torch.cat([centers, cells[..., 3:], _cells(class_scores)], dim=-1)

        def mean_near(peak: Tensor) -> Tensor:
            near = self._distances(centers[..., :2].take_along_dim(peak, 1)) < config.radius
            weights = _cells(best).mT.square().where(near.scatter(2, peak, True), 0)
            return F.normalize(weights, p=1, dim=-1, eps=1e-30) @ values

        groups = peak[..., None].split(PEAKS_AT_ONCE, dim=1)
        means = torch.cat([mean_near(group) for group in groups], dim=1)

        labels = means[..., BOX_CHANNELS:].argmax(dim=-1)
        sizes = size * (means[..., 3:6] / size_gain).clamp(-4, 4).exp()
        yaw = self._yaw(means[..., 6], means[..., 7], labels)
        boxes = torch.cat([means[..., :3], sizes, yaw[..., None]], dim=-1)

        most = min(slots or count, config.max_objects)
        kept, _ = dp_kernels.batched_nms_3d(boxes, scores, config.nms_iou, most)
        objects = Instances(boxes, labels, scores).gather(kept)
        return objects.where(objects.scores > cut)

    def check_spacing(self, images: Sequence[Instances]) -> Iterator[str]:
        """Yields a warning if objects of one image stand so close that their peaks would merge."""
        gap = max(self.config.radius, 2 * max(self.grid.cell_size[:2]))
        close = 0
        for rows in images:
            centers = rows.boxes[:, :2]
            is_near = (centers[:, None] - centers).norm(dim=2) <= gap
            has_neighbor = is_near.fill_diagonal_(False).any(dim=1)
            close += int(has_neighbor.count_nonzero())
        if close:
            yield (
                f"{close} of {sum(rows.count for rows in images)} boxes lie within {gap:.2g} of "
                "another, seen from above, and may be found as one: see "
                "--model.encoder.grid.shape and --model.layout.radius"
            )

    def pool(self, values: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Means of ``[B, C, Y, X]`` over each footprint ``[B, N, C]``, and elsewhere ``[B, C]``.

        A footprint's weights fall off from its centre, so that they change smoothly with the box.
        """
        offsets = self._centers(boxes) - boxes[:, :, None, :2]
        local = rotate_z(offsets, -boxes[:, :, None, 6]) / boxes[:, :, None, 3:5].clamp(min=1e-6)
        weights = (-12 * local.square().sum(dim=-1)).softmax(dim=-1)
        free = ~(local.abs() < 0.5).all(dim=-1).any(dim=1)
        cells = _cells(values)
        background = einsum(F.normalize(free.float(), p=1), cells, "b n, b n c -> b c")
        return weights @ cells, background

    def _centers(self, like: Tensor) -> Tensor:
        return rearrange(self.grid.centers(device=like.device)[0, ..., :2], "y x c -> (y x) c")

    def _distances(self, points: Tensor) -> Tensor:
        """From ``[B, N, 2]`` points to every cell: ``[B, N, cells]``."""
        return (points[:, :, None] - self._centers(points)).norm(dim=-1)

    def _anchors(self, like: Tensor) -> tuple[Tensor, Tensor, Tensor, float]:
        """Each cell's anchor centre, the lengths of a unit residual, the size, and its gain."""
        z, dx, dy, dz = self.config.anchor
        xy_gain, z_gain, size_gain = self.config.gains
        across = math.hypot(dx, dy) / xy_gain
        unit, size = constant(((across, across, dz / z_gain), (dx, dy, dz)), like.device)
        return F.pad(self._centers(like), (0, 1), value=z), unit, size, size_gain

    def _symmetry(self, labels: Tensor) -> Tensor:
        return constant(tuple(self.config.symmetry), labels.device, torch.int64)[labels]

    def _yaw(self, heading: Tensor, direction: Tensor, labels: Tensor) -> Tensor:
        order = self._symmetry(labels)
        if self.config.heading == "symmetric":
            yaw = torch.atan2(heading, direction) / order
        else:
            cosine = (1 - heading.square()).clamp(min=0).sqrt()
            yaw = torch.atan2(heading, cosine.where(direction > 0.5, -cosine))
        return yaw.where(order > 0, 0)

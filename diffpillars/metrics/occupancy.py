"""RayIoU (Liu et al., ECCV 2024), which scores semantic occupancy as a LiDAR would see it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diffpillars.errors import InputError, require_type
from dp_kernels import VoxelGrid, cast_rays

OCC3D_GRID = VoxelGrid((-40, -40, -1), (40, 40, 5.4), (200, 200, 16))


def lidar_directions() -> Tensor:
    """RayIoU's unit directions, as float64 ``[14040, 3]``: 360 azimuths at each of 39 pitches.

    The lowest ten meet the ground at 1 to 10 times the origin's height. The others go on at the
    spacing of the last two, up to the top of nuScenes' LiDAR.
    """
    lowest = -torch.arange(1, 11, dtype=torch.float64).reciprocal().atan()
    others = lowest[-1] + (lowest[-1] - lowest[-2]) * torch.arange(1, 30, dtype=torch.float64)
    azimuths = torch.arange(360, dtype=torch.float64).deg2rad()
    pitch, azimuth = torch.cartesian_prod(torch.cat([lowest, others]), azimuths).T
    return torch.stack([pitch.cos() * azimuth.cos(), pitch.cos() * azimuth.sin(), pitch.sin()], 1)


def _as_tensor(given: Tensor | np.ndarray) -> Tensor:
    """Unlike `torch.as_tensor`, it takes an array that has been flipped."""
    return torch.as_tensor(np.ascontiguousarray(given) if isinstance(given, np.ndarray) else given)


class RayIoU:
    """Collects predicted and true grids of labels, and then computes their RayIoU.

    Each ray is cast through both grids, and counts if it meets something in the true one. It is a
    true positive if the two labels agree and the distances differ by less than a threshold.

    Args:
        classes: the name of each label from 0 up, including that of empty space.
        free: that name.
        grid: by default that of Occ3D-nuScenes.
        thresholds: in the grid's units of length.
        directions: ``[M, 3]``, the rays of each origin. By default `lidar_directions()`.
    """

    def __init__(
        self,
        classes: Sequence[str],
        *,
        free: str = "free",
        grid: VoxelGrid = OCC3D_GRID,
        thresholds: Sequence[float] = (1, 2, 4),
        directions: Tensor | None = None,
    ) -> None:
        self.classes = tuple(classes)
        if free not in self.classes or len(set(self.classes)) < len(self.classes):
            raise InputError(f"classes must be distinct and hold free={free!r}, got {classes}")
        require_type("grid", grid, VoxelGrid)
        self.thresholds = tuple(thresholds)
        if not self.thresholds or not all(threshold > 0 for threshold in self.thresholds):
            raise InputError(f"thresholds must be one or more positive numbers, got {thresholds}")
        self.directions = lidar_directions() if directions is None else _as_tensor(directions)
        if self.directions.shape[1:] != (3,):
            raise InputError(f"directions must be [M, 3], got {list(self.directions.shape)}")
        self.free = self.classes.index(free)
        self.grid = grid
        # For each class: its true rays, its predicted ones, and each threshold's true positives.
        # The counts of several processes add up.
        self.counts = torch.zeros(2 + len(self.thresholds), len(self.classes), dtype=torch.int64)

    def update(
        self,
        predicted: Tensor | np.ndarray,
        true: Tensor | np.ndarray,
        origins: Tensor | np.ndarray,
    ) -> None:
        """Adds a batch. The rays are cast on the device of `predicted`.

        Args:
            predicted: integer labels ``[B, Z, Y, X]``.
            true: the same.
            origins: ``[B, T, 3]``, in the grid's frame. NaN pads a sample that has fewer.
        """
        predicted = self._checked_labels("predicted", predicted)
        true = self._checked_labels("true", true).to(predicted.device)
        origins = _as_tensor(origins).detach().to(predicted.device, torch.float64)
        if len(true) != len(predicted):
            raise InputError(f"got {len(predicted)} predicted grids for {len(true)} true ones")
        if origins.dim() != 3 or origins.shape[::2] != (len(true), 3):
            raise InputError(f"origins must be [B={len(true)}, T, 3], got {list(origins.shape)}")

        true_labels, true_distances = self._cast(true, origins)
        labels, distances = self._cast(predicted, origins)
        # A ray that does not count is moved to the free class, which is never reported.
        is_counted = (true_labels != self.free) & (true_distances >= 0)
        true_labels = true_labels.where(is_counted, self.free)
        labels = labels.where(is_counted, self.free)
        errors = (distances - true_distances).abs().where(labels == true_labels, math.inf)
        matches = [labels.where(errors < threshold, self.free) for threshold in self.thresholds]
        counts = [x.bincount(minlength=len(self.classes)) for x in (true_labels, labels, *matches)]
        self.counts += torch.stack(counts).cpu()

    def compute(self) -> dict[str, Any]:
        """The figures so far, as fractions that JSON can hold.

        ``RayIoU@1`` and its kin are means over the classes, and ``RayIoU`` is their mean.
        ``classes`` has the same figures for each class that some counted ray met in either grid.
        """
        true = self.counts[0]
        predicted = self.counts[1]
        matches = self.counts[2:].double()
        ious = matches / (true + predicted - matches)
        met = [i for i, count in enumerate(true + predicted) if count > 0 and i != self.free]
        if not met:
            raise InputError("no ray has met an occupied voxel of a true grid")
        by_class = {self.classes[i]: self._named(ious[:, i]) for i in met}
        return self._named(ious[:, met].mean(dim=1)) | {"classes": by_class}

    def _named(self, ious: Tensor) -> dict[str, Any]:
        names = [f"RayIoU@{threshold:g}" for threshold in self.thresholds]
        return {"RayIoU": ious.mean().item()} | dict(zip(names, ious.tolist(), strict=True))

    def _checked_labels(self, name: str, given: Tensor | np.ndarray) -> Tensor:
        labels = _as_tensor(given)
        x, y, z = self.grid.shape
        if labels.shape[1:] != (z, y, x):
            raise InputError(f"{name} must be [B, Z={z}, Y={y}, X={x}], got {list(labels.shape)}")
        if labels.is_floating_point():
            raise InputError(f"{name} must hold integer labels, got {labels.dtype}")
        if labels.dtype in (torch.uint16, torch.uint32, torch.uint64):  # which few ops take
            labels = labels.long()
        labels = labels.contiguous()
        for label in map(int, labels.aminmax()) if len(labels) else ():
            if not 0 <= label < len(self.classes):
                raise InputError(f"{name} holds {label}, but there are {len(self.classes)} classes")
        return labels

    def _cast(self, labels: Tensor, origins: Tensor) -> tuple[Tensor, Tensor]:
        """The label and the distance at which each ray ends, both flat."""
        directions = self.directions.to(labels.device)
        hits = cast_rays(labels != self.free, origins[:, :, None], directions, self.grid)
        samples = torch.arange(len(labels), device=labels.device)[:, None, None]
        x, y, z = hits.voxel.unbind(-1)
        return labels[samples, z, y, x].flatten().long(), hits.distance.flatten()

"""Matches detections to labels by the rules of KITTI's devkit, which gives the precision curves."""

from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from diffpillars.datasets.kitti.labels import (
    DIFFICULTIES,
    DONT_CARE,
    NO_ANGLE,
    Category,
    KittiObjects,
    class_key,
)
from diffpillars.datasets.kitti.scores import Curve
from diffpillars.metrics.detection import (
    RECALL_POSITIONS,
    Overlap,
    above,
    devkit_thresholds,
    interpolated_precision,
    overlapping_pairs,
)
from dp_kernels import Candidates, Role, box_iou_3d, box_iou_bev, match_detections
from dp_kernels.convert import from_kitti_camera

ALL = "all"  # the one difficulty at which every object counts


class Matcher:
    """Finds all overlaps once, and then matches for any class, metric and difficulty."""

    def __init__(self, true: KittiObjects, found: KittiObjects) -> None:
        self.true = true
        self.found = found
        self.has_alpha = NO_ANGLE not in found.column("alpha")[found.names != DONT_CARE]
        self.overlaps = {
            "2d": self._pairs(_image_boxes, _image_iou),
            "bev": self._pairs(_footprints, partial(box_iou_bev, aligned=True)),
            "3d": self._pairs(_world_boxes, partial(box_iou_3d, aligned=True)),
        }
        regions = true.only(true.names == DONT_CARE)
        cover = overlapping_pairs(
            regions.frames, _image_boxes(regions), found.frames, _image_boxes(found), _cover
        )
        self.covered = np.zeros(len(found.names))  # the most of each that one DontCare covers
        np.maximum.at(self.covered, cover.detection, cover.overlap)
        self.roles = cache(self._roles)

    def allows(self, metric: str, key: str) -> bool:
        """Whether a class's labels, and its detections if any, have the box that is compared."""
        sides = [_has_box(x, metric)[x.names == key] for x in (self.true, self.found)]
        return all(has_box.any() for has_box in sides if len(has_box))

    def curves(
        self, setting: str, name: str, category: Category, metric: str, level: str
    ) -> Iterator[Curve]:
        """Yields the metric's curve. For the 2D metric, it then yields the curve of AOS."""
        true = self.true
        found = self.found
        min_overlap = category.strict
        if setting == "loose" and metric != "2d" and category.loose is not None:
            min_overlap = category.loose
        close = above(self.overlaps[metric], min_overlap)
        alpha_error = true.column("alpha")[close.truth] - found.column("alpha")[close.detection]
        true_roles, found_roles = self.roles(class_key(name), category.neighbour, metric, level)
        tallies = match_detections(
            close,
            true_roles,
            found_roles,
            found.column("score"),
            similarity=(1 + np.cos(alpha_error)) / 2,
            forgiven=self._forgiven(class_key(name), metric, min_overlap),
        )
        is_counted = true_roles == Role.COUNTED
        objects = int(is_counted.sum())
        thresholds = devkit_thresholds(tallies, objects)
        # The last tally counts every detection. There is none if nothing was detected.
        hits = int(tallies.true_positives[-1:].sum())
        false_positives = int(tallies.false_positives[-1:].sum())
        gains = {metric: tallies.true_positives}
        if metric == "2d" and self.has_alpha and NO_ANGLE not in true.column("alpha")[is_counted]:
            gains["aos"] = tallies.similarity
        for title, gain in gains.items():
            precision = interpolated_precision(tallies, gain, thresholds, RECALL_POSITIONS + 1)
            yield Curve(
                setting, name, title, level, min_overlap, objects, precision, hits, false_positives
            )

    def _pairs(self, boxes_of: Callable[[KittiObjects], Tensor], overlap: Overlap) -> Candidates:
        """The labels and detections whose boxes of one kind overlap."""
        true = self.true
        found = self.found
        return overlapping_pairs(
            true.frames, boxes_of(true), found.frames, boxes_of(found), overlap
        )

    def _forgiven(self, key: str, metric: str, min_overlap: float) -> np.ndarray:
        """Marks the detections that do not count as false positives if they match nothing.

        In 2D those lie in a DontCare region. Otherwise they meet a label that has only a 2D box.
        """
        if metric == "2d":
            return self.covered > min_overlap
        close = above(self.overlaps["2d"], 0.5)
        true = self.true
        lacks_box = (true.names == key) & ~_has_box(true, metric)
        return np.isin(np.arange(len(self.covered)), close.detection[lacks_box[close.truth]])

    def _roles(
        self, key: str, neighbour: str | None, metric: str, level: str
    ) -> tuple[np.ndarray, np.ndarray]:
        """The `Role` of each label and of each detection."""
        true = self.true
        found = self.found
        own = true.names == key
        is_counted = own & _has_box(true, metric)
        is_small = np.zeros(len(found.names), bool)
        if level != ALL:
            is_counted &= true.within(DIFFICULTIES[level])
            is_small = found.pixel_heights < DIFFICULTIES[level].min_height
        truths = [is_counted, own | (true.names == neighbour)]
        return (
            np.select(truths, [Role.COUNTED, Role.NEUTRAL], Role.ABSENT),
            np.select([is_small, found.names == key], [Role.NEUTRAL, Role.COUNTED], Role.ABSENT),
        )


def _image_boxes(objects: KittiObjects) -> Tensor:
    return torch.from_numpy(objects.image_boxes)


def _world_boxes(objects: KittiObjects) -> Tensor:
    return from_kitti_camera(torch.from_numpy(objects.camera_boxes))


def _footprints(objects: KittiObjects) -> Tensor:
    """The world boxes with a height of 1, since BEV also scores those that have none."""
    boxes = _world_boxes(objects).clone()
    boxes[:, 5] = 1
    return boxes


def _has_box(objects: KittiObjects, metric: str) -> np.ndarray:
    if metric == "2d":
        return objects.pixel_heights > 1
    return objects.has_footprint if metric == "bev" else objects.has_3d_box


def _area(boxes: Tensor) -> Tensor:
    return (boxes[:, 2:] - boxes[:, :2]).clamp(min=0).prod(dim=1)


def _shared_area(a: Tensor, b: Tensor) -> Tensor:
    return _area(torch.cat([a[:, :2].maximum(b[:, :2]), a[:, 2:].minimum(b[:, 2:])], dim=1))


def _image_iou(a: Tensor, b: Tensor) -> Tensor:
    shared = _shared_area(a, b)
    return shared / (_area(a) + _area(b) - shared)


def _cover(region: Tensor, box: Tensor) -> Tensor:
    """The share of each 2D box's area that lies in its region."""
    return _shared_area(region, box) / _area(box)

"""The KITTI object benchmark's average precision, by the official devkit's rules."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diffpillars.data.kitti_files import (
    CLASSES,
    DIFFICULTIES,
    Difficulty,
    Objects,
    read_objects,
)
from diffpillars.data.tables import read_split
from diffpillars.errors import InputError
from diffpillars.files import files_by_stem
from diffpillars.metrics.detection import (
    RECALL_POSITIONS,
    above,
    best_later,
    devkit_thresholds,
    overlapping_pairs,
)
from dp_kernels import Candidates, Role, box_iou_3d, box_iou_bev, match_detections
from dp_kernels.convert import from_kitti_camera

NO_ALPHA = -10


@dataclass(frozen=True)
class Curve:
    """Precision, or for ``"aos"`` orientation similarity, at recall 0, 1/40, ... 1."""

    setting: str
    name: str
    metric: str
    difficulty: str
    min_overlap: float
    objects: int
    precision: np.ndarray
    hits: int  # among all detections, whatever their scores
    false_positives: int

    @property
    def ap(self) -> dict[str, float]:
        """In percent, over 40 recall positions and over the older 11."""
        slots = {"R40": self.precision[1:], "R11": self.precision[::4]}
        return {name: 100 * float(values.mean()) for name, values in slots.items()}


@dataclass(frozen=True)
class KittiScores:
    frames: int
    curves: list[Curve]
    labels_as_results: bool = False

    def figures(self) -> dict[str, Any]:
        """AP in percent, as ``figures["strict"]["Car"]["3d"]["R40"]["moderate"]``."""
        nested: dict[str, Any] = {"strict": {}, "loose": {}}
        for curve in self.curves:
            metric = nested[curve.setting].setdefault(curve.name, {}).setdefault(curve.metric, {})
            for positions, ap in curve.ap.items():
                metric.setdefault(positions, {})[curve.difficulty] = ap
        return nested


def score_kitti(
    labels: str | Path, results: str | Path, split: str | Path | None = None
) -> KittiScores:
    """Scores a folder of result files against a folder of label files.

    Args:
        labels: the label files' folder, or its parent if it is named label_2.
        results: the result files' folder, or its parent if it is named data. Given the labels'
            own folder, each label is a detection with a score of 1.
        split: a file that lists the frames to score. By default, every frame with a label file.
    """
    label_files = files_by_stem(Path(labels), "label_2", ".")
    result_files = files_by_stem(Path(results), "data", ".", "label_2")
    is_same = next(iter(label_files.values())).samefile(next(iter(result_files.values())))
    frames = list(label_files) if split is None else read_split(Path(split))
    for folder, files, advice in (
        (labels, label_files, "the split lists frames without labels"),
        (results, result_files, "write an empty file if nothing was detected, or give a split"),
    ):
        if missing := [frame for frame in frames if frame not in files]:
            raise InputError(
                f"{folder} has no file for {len(missing)} of the {len(frames)} frames, "
                f"such as {missing[0]}.txt: {advice}"
            )
    true = read_objects([label_files[frame] for frame in frames], scored=False)
    found = read_objects([result_files[frame] for frame in frames], scored=not is_same)
    return KittiScores(len(frames), list(precision_curves(true, found)), is_same)


def precision_curves(true: Objects, found: Objects) -> Iterator[Curve]:
    """The curves of each class that was detected, for each metric that the detections allow."""
    names = [name for name in CLASSES if (found.names == name.lower()).any()]
    if len(found.names) and not names:
        raise InputError(
            f"no detection is a {', '.join(CLASSES)}: "
            f"the results have {', '.join(sorted(set(found.names))[:5])}"
        )
    if names and (found.column("bottom") == found.column("top")).all():
        raise InputError(
            "every detection's 2D box has a height of 0, so KITTI would ignore them all, in BEV "
            "and 3D too: write each 3D box's outline in the image as left, top, right and bottom"
        )
    *pairs, covered = _overlaps(true, found)
    overlaps = dict(zip(("2d", "bev", "3d"), pairs, strict=True))
    has_alpha = not (found.column("alpha")[found.names != "dontcare"] == NO_ALPHA).any()
    has_sizes = found.camera_boxes[:, :3].min(axis=1) > 0

    @cache
    def roles(name: str, difficulty: str) -> tuple[np.ndarray, np.ndarray]:
        return _roles(true, found, name, DIFFICULTIES[difficulty])

    for setting, name, metric in product(("strict", "loose"), names, overlaps):
        if metric != "2d" and not has_sizes[found.names == name.lower()].any():
            continue
        min_overlap = getattr(CLASSES[name], "strict" if metric == "2d" else setting)
        close = above(overlaps[metric], min_overlap)
        turn = true.column("alpha")[close.truth] - found.column("alpha")[close.detection]
        for difficulty in DIFFICULTIES:
            tallies = match_detections(
                close,
                *roles(name, difficulty),
                found.column("score"),
                similarity=(1 + np.cos(turn)) / 2,
                forgiven=covered > min_overlap if metric == "2d" else None,
            )
            objects = int((roles(name, difficulty)[0] == Role.COUNTED).sum())
            at = devkit_thresholds(tallies, objects)
            counts = [int(x[-1:].sum()) for x in (tallies.true_positives, tallies.false_positives)]
            gains = {metric: tallies.true_positives}
            if metric == "2d" and has_alpha:
                gains["aos"] = tallies.similarity
            for title, gain in gains.items():
                precision = best_later(tallies, gain, at, RECALL_POSITIONS + 1)
                yield Curve(
                    setting, name, title, difficulty, min_overlap, objects, precision, *counts
                )


def _overlaps(
    true: Objects, found: Objects
) -> tuple[Candidates, Candidates, Candidates, np.ndarray]:
    """The pairs in 2D, BEV and 3D, and the most of each detection that one DontCare covers."""
    flat = [torch.from_numpy(each.image_boxes) for each in (true, found)]
    solid = [from_kitti_camera(torch.from_numpy(each.camera_boxes)) for each in (true, found)]
    in_2d, in_bev, in_3d = (
        overlapping_pairs(true.frames, boxes[0], found.frames, boxes[1], overlap)
        for boxes, overlap in (
            (flat, _image_iou),
            (solid, partial(box_iou_bev, aligned=True)),
            (solid, partial(box_iou_3d, aligned=True)),
        )
    )
    regions = true.names == "dontcare"
    cover = overlapping_pairs(true.frames[regions], flat[0][regions], found.frames, flat[1], _cover)
    covered = np.zeros(len(found.names))
    np.maximum.at(covered, cover.detection, cover.overlap)
    return in_2d, in_bev, in_3d, covered


def _area(boxes: Tensor) -> Tensor:
    return (boxes[:, 2:] - boxes[:, :2]).clamp(min=0).prod(dim=1)


def _shared_area(a: Tensor, b: Tensor) -> Tensor:
    return _area(torch.cat([a[:, :2].maximum(b[:, :2]), a[:, 2:].minimum(b[:, 2:])], dim=1))


def _image_iou(a: Tensor, b: Tensor) -> Tensor:
    shared = _shared_area(a, b)
    return shared / (_area(a) + _area(b) - shared)


def _cover(region: Tensor, box: Tensor) -> Tensor:
    return _shared_area(region, box) / _area(box)


def _roles(
    true: Objects, found: Objects, name: str, difficulty: Difficulty
) -> tuple[np.ndarray, np.ndarray]:
    own = true.names == name.lower()
    truths = [own & true.within(difficulty), own | (true.names == CLASSES[name].neighbour)]
    detections = [found.pixel_heights < difficulty.min_height, found.names == name.lower()]
    return (
        np.select(truths, [Role.COUNTED, Role.NEUTRAL], Role.ABSENT),
        np.select(detections, [Role.NEUTRAL, Role.COUNTED], Role.ABSENT),
    )

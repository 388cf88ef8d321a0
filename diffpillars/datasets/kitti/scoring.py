"""The KITTI object benchmark's average precision, by the official devkit's rules."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import groupby, product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diffpillars.datasets.kitti import checks
from diffpillars.datasets.kitti.folders import read_folders
from diffpillars.datasets.kitti.labels import (
    CLASSES,
    DIFFICULTIES,
    DONT_CARE,
    NO_ANGLE,
    Category,
    KittiObjects,
    class_key,
)
from diffpillars.errors import InputError
from diffpillars.io.locks import claim
from diffpillars.io.staging import staging
from diffpillars.metrics.detection import (
    RECALL_POSITIONS,
    above,
    devkit_thresholds,
    interpolated_precision,
    overlapping_pairs,
)
from dp_kernels import Role, box_iou_3d, box_iou_bev, match_detections
from dp_kernels.convert import from_kitti_camera

Classes = Mapping[str, float | None] | Sequence[str]
"""Overlaps by class name, or entries such as "Sedan=0.7" and "Car"."""

SETTINGS = "strict", "loose"
ALL = "all"  # the one difficulty at which every object counts
OTHER_CLASS = CLASSES["Car"]._replace(neighbour=None)  # for a class that is given no overlap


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
    notes: tuple[str, ...] = ()
    """What was left out of the figures and why, such as the classes that were not scored."""
    sources: tuple[Path, ...] = ()
    """The files that were read, which no plot may replace."""

    def figures(self) -> dict[str, Any]:
        """AP in percent, as ``figures["strict"]["Car"]["3d"]["R40"]["moderate"]``."""
        nested: dict[str, Any] = {"strict": {}, "loose": {}}
        for curve in self.curves:
            metric = nested[curve.setting].setdefault(curve.name, {}).setdefault(curve.metric, {})
            for positions, ap in curve.ap.items():
                metric.setdefault(positions, {})[curve.difficulty] = ap
        return nested

    def table(self) -> str:
        """The figures as text for a terminal, without the notes."""
        levels = "".join(f"{name:>9}" for name in dict.fromkeys(c.difficulty for c in self.curves))
        lines = [
            f"frames: {self.frames}" + ("" if self.curves else ", with no detections to score")
        ]
        for (setting, name), group in groupby(self.curves, lambda c: (c.setting, c.name)):
            curves = list(group)
            lines += ["", f"{f'{name}, {setting}':19} R40{levels}   R11{levels}"]
            for metric in dict.fromkeys(curve.metric for curve in curves):
                row = [curve for curve in curves if curve.metric == metric]
                r40, r11 = ("".join(f"{c.ap[key]:9.2f}" for c in row) for key in ("R40", "R11"))
                lines.append(f"{f'{metric:4}IoU > {row[0].min_overlap}':23}{r40}{'':6}{r11}")
            lines.append(f"{'objects':23}" + "".join(f"{curve.objects:9}" for curve in row))
        return "\n".join(lines)

    def save_plots(self, folder: str | Path, overwrite: bool = False) -> None:
        """Draws each class's precision-recall curves as ``folder/<class>.png``."""
        from diffpillars.viz.curves import precision_recall_figure  # matplotlib is slow to import

        paths = {
            c.name: Path(folder, f"{c.name.lower().replace('/', '_')}.png") for c in self.curves
        }
        with (
            claim(Path(folder), [*paths.values()], overwrite, self.sources),
            staging(Path(folder)) as staged,
        ):
            for name, path in paths.items():
                figure = precision_recall_figure([c for c in self.curves if c.name == name])
                figure.savefig(staged / path.name)


def score_kitti(
    labels: str | Path,
    results: str | Path,
    split: str | Path | None = None,
    *,
    classes: Classes | None = None,
    all_objects: bool = False,
) -> KittiScores:
    """Scores a folder of result files against a folder of label files.

    Args:
        labels: the label files' folder, or its parent if it is named label_2.
        results: the result files' folder, or its parent if it is named data. Given the labels'
            own folder, each label is a detection with a score of 1.
        split: a file that lists the frames to score. By default, every frame with a label file.
        classes: the classes to score and the overlap that a match must exceed, as
            ``{"Sedan": 0.7}`` or ``["Sedan=0.7"]``. A name alone gets KITTI's overlaps for that
            class, or else Car's. By default, Car, Pedestrian and Cyclist.
        all_objects: count every object, under the one difficulty "all". 2D boxes, truncation and
            occlusion are then not needed.

    Raises:
        InputError: if the files are malformed, or would give a figure that means nothing.
    """
    files = read_folders(Path(labels), Path(results), None if split is None else Path(split))
    true = files.labels
    found = files.results
    checks.check_camera_frame(true, "labels")
    checks.check_camera_frame(found, "results")
    chosen = categories(classes) if classes else CLASSES
    if len(found.names):
        checks.check_detected(true, found, [*chosen])
    if classes:
        checks.check_labelled(true, [*chosen])
    if not all_objects:
        checks.check_difficulties(true, [*chosen], found)
    scores = score_objects(true, found, files.frames, chosen, all_objects, check_results=True)
    notes = *files.notes, *scores.notes
    return replace(scores, labels_as_results=files.are_same, notes=notes, sources=files.paths)


def categories(classes: Classes) -> dict[str, Category]:
    """Each class's overlaps. A class that is given its own overlap has no loose setting."""
    entries: list[tuple[str, Any]]
    if isinstance(classes, Mapping):
        entries = list(classes.items())
    else:
        texts = classes.split() if isinstance(classes, str) else classes
        entries = [
            (n, x if is_given else None) for n, is_given, x in (t.partition("=") for t in texts)
        ]
    official = {class_key(name): rule for name, rule in CLASSES.items()}
    chosen: dict[str, Category] = {}
    for name, overlap in entries:
        if (key := class_key(name)) in ("", DONT_CARE, *map(class_key, chosen)):
            raise InputError(f"--classes takes distinct names other than DontCare, got {name!r}")
        chosen[name] = official.get(key, OTHER_CLASS)
        if overlap is not None:
            chosen[name] = chosen[name]._replace(strict=_min_overlap(name, overlap), loose=None)
    return chosen


def _min_overlap(name: str, value: Any) -> float:
    with suppress(TypeError, ValueError):
        if 0 <= float(value) < 1:
            return float(value)
    raise InputError(
        f"the overlap of {name} must be from 0 to below 1, as in --classes Sedan=0.7 Bus=0.5, "
        f"got {value!r}"
    )


def score_objects(
    true: KittiObjects,
    found: KittiObjects,
    frames: int,
    classes: Mapping[str, Category],
    all_objects: bool = False,
    *,
    check_results: bool = False,
) -> KittiScores:
    """Scores each class that has labels and detections, by each metric that both allow.

    `check_results` refuses detections whose 2D boxes are placeholders, as result files may have.
    """
    matcher = _Matcher(true, found)
    curves = list[Curve]()
    notes = checks.notes_on_classes(true, found, [*classes])
    levels = [ALL] if all_objects else [*DIFFICULTIES]
    for name, category in classes.items():
        key = class_key(name)
        is_labelled = true.names == key
        is_detected = found.names == key
        if not (is_labelled.any() and is_detected.any()):
            continue
        if not (all_objects or true.within(DIFFICULTIES["hard"])[is_labelled].any()):
            notes.append(f"{name} was not scored: {checks.NONE_COUNTED}.")
            continue
        metrics = ["2d", "bev", "3d"]
        if all_objects or check_results:
            pairs = matcher.overlaps["2d"], matcher.overlaps["bev"]
            problem = checks.fault_in_2d_boxes(true, found, name, *pairs)
            if problem and not (all_objects or checks.only_affect_2d(true, found, name)):
                raise InputError(f"{problem}. {checks.WRITE_2D_BOXES}")
            if problem:
                notes.append(f"{name} has no 2D or AOS row: {problem}.")
                metrics.remove("2d")
            elif check_results:
                checks.check_frames(true, found, name, pairs[0])
                notes += checks.notes_on_misplaced(true, found, name, *pairs)
        metrics = [x for x in metrics if matcher.allows(x, key)]
        notes += checks.notes_on_boxes(true, found, name, all_objects)
        for setting, metric, level in product(SETTINGS, metrics, levels):
            if getattr(category, setting) is not None:
                curves += matcher.curves(setting, name, category, metric, level)
    if check_results and len(found.names) and not curves:
        raise InputError(f"nothing can be scored. {' '.join(notes)}")
    curves.sort(key=lambda curve: SETTINGS.index(curve.setting))
    return KittiScores(frames, curves, notes=tuple(notes))


class _Matcher:
    """Finds all overlaps once, and then matches for any class, metric and difficulty."""

    def __init__(self, true: KittiObjects, found: KittiObjects) -> None:
        self.true = true
        self.found = found
        self.has_alpha = NO_ANGLE not in found.column("alpha")[found.names != DONT_CARE]
        boxes_2d = [torch.from_numpy(each.image_boxes) for each in (true, found)]
        boxes_3d = [
            from_kitti_camera(torch.from_numpy(each.camera_boxes)) for each in (true, found)
        ]
        footprints = [boxes.index_fill(1, torch.tensor(5), 1) for boxes in boxes_3d]  # any height
        self.overlaps = {
            metric: overlapping_pairs(true.frames, boxes[0], found.frames, boxes[1], overlap)
            for metric, boxes, overlap in (
                ("2d", boxes_2d, _image_iou),
                ("bev", footprints, partial(box_iou_bev, aligned=True)),
                ("3d", boxes_3d, partial(box_iou_3d, aligned=True)),
            )
        }
        regions = true.names == DONT_CARE
        cover = overlapping_pairs(
            true.frames[regions], boxes_2d[0][regions], found.frames, boxes_2d[1], _cover
        )
        self.covered = np.zeros(len(found.names))  # the most of each that one DontCare covers
        np.maximum.at(self.covered, cover.detection, cover.overlap)
        self.roles = cache(self._roles)

    def allows(self, metric: str, key: str) -> bool:
        """Whether a label and a detection of this class have the kind of box that is compared."""
        return all(_has_box(x, metric)[x.names == key].any() for x in (self.true, self.found))

    def curves(
        self, setting: str, name: str, category: Category, metric: str, level: str
    ) -> Iterator[Curve]:
        """Yields the metric's curve. For the 2D metric, it then yields the curve of AOS."""
        true = self.true
        found = self.found
        min_overlap = getattr(category, "strict" if metric == "2d" else setting)
        close = above(self.overlaps[metric], min_overlap)
        turn = true.column("alpha")[close.truth] - found.column("alpha")[close.detection]
        roles = self.roles(class_key(name), category.neighbour, metric, level)
        tallies = match_detections(
            close,
            *roles,
            found.column("score"),
            similarity=(1 + np.cos(turn)) / 2,
            forgiven=self._forgiven(class_key(name), metric, min_overlap),
        )
        is_counted = roles[0] == Role.COUNTED
        objects = int(is_counted.sum())
        at = devkit_thresholds(tallies, objects)
        counts = [int(x[-1:].sum()) for x in (tallies.true_positives, tallies.false_positives)]
        gains = {metric: tallies.true_positives}
        if metric == "2d" and self.has_alpha and NO_ANGLE not in true.column("alpha")[is_counted]:
            gains["aos"] = tallies.similarity
        for title, gain in gains.items():
            precision = interpolated_precision(tallies, gain, at, RECALL_POSITIONS + 1)
            yield Curve(setting, name, title, level, min_overlap, objects, precision, *counts)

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
    return _shared_area(region, box) / _area(box)

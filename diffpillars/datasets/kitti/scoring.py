"""The KITTI object benchmark's average precision, by the official devkit's rules."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

from diffpillars.datasets.kitti import checks
from diffpillars.datasets.kitti.folders import find_split, read_folders
from diffpillars.datasets.kitti.labels import (
    CLASSES,
    DIFFICULTIES,
    DONT_CARE,
    Category,
    KittiObjects,
    class_key,
)
from diffpillars.datasets.kitti.matching import ALL, Matcher
from diffpillars.datasets.kitti.scores import Curve, KittiScores
from diffpillars.errors import InputError
from diffpillars.metrics.detection import class_overlaps

Classes = Mapping[str, float | None] | Sequence[str]
"""Overlaps by class name, or entries such as "Sedan=0.7" and "Car"."""

SETTINGS = "strict", "loose"
OTHER_CLASS = CLASSES["Car"]._replace(neighbour=None)  # for a class that is given no overlap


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
        split: a file that lists the frames to score, or its name in the ImageSets near the labels,
            such as "val". By default, every frame with a label file.
        classes: the classes to score and the overlap that a match must exceed, as
            ``{"Sedan": 0.7}`` or ``["Sedan=0.7"]``. A name alone gets KITTI's overlaps for that
            class, or else Car's. By default, Car, Pedestrian and Cyclist.
        all_objects: count every object, under the one difficulty "all". 2D boxes, truncation and
            occlusion are then not needed.

    Raises:
        InputError: if the files are malformed, or would give a figure that means nothing.
    """
    files = read_folders(
        Path(labels), Path(results), None if split is None else find_split(Path(labels), split)
    )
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


def categories(classes: Classes, iou: float | None = None) -> dict[str, Category]:
    """Each class's overlaps. A class that is given its own, or `iou`, has no loose setting."""
    official = {class_key(name): rule for name, rule in CLASSES.items()}
    chosen: dict[str, Category] = {}
    for name, overlap in class_overlaps(classes, iou):
        key = class_key(name)
        if key in ("", DONT_CARE, *map(class_key, chosen)):
            raise InputError(f"--classes takes distinct names other than DontCare, got {name!r}")
        chosen[name] = official.get(key, OTHER_CLASS)
        if overlap is not None:
            chosen[name] = chosen[name]._replace(strict=overlap, loose=None)
    return chosen


def score_objects(
    true: KittiObjects,
    found: KittiObjects,
    frames: int,
    classes: Mapping[str, Category],
    all_objects: bool = False,
    *,
    check_results: bool = False,
    expects_all: bool = False,
) -> KittiScores:
    """Scores each class that has labels and detections, by each metric that both allow.

    `check_results` refuses detections whose 2D boxes are placeholders, as result files may have.
    With `expects_all`, a class that has labels and no detections scores 0.
    """
    matcher = Matcher(true, found)
    curves: list[Curve] = []
    notes = checks.notes_on_classes(true, found, [*classes], expects_all)
    levels = [ALL] if all_objects else [*DIFFICULTIES]
    for name, category in classes.items():
        key = class_key(name)
        is_labelled = true.names == key
        is_detected = found.names == key
        if not (is_labelled.any() and (expects_all or is_detected.any())):
            continue
        if not (all_objects or true.within(DIFFICULTIES["hard"])[is_labelled].any()):
            notes.append(f"{name} was not scored: {checks.NONE_COUNTED}.")
            continue
        metrics = ["2d", "bev", "3d"]
        if all_objects or check_results:
            pairs_2d = matcher.overlaps["2d"]
            pairs_bev = matcher.overlaps["bev"]
            problem = checks.fault_in_2d_boxes(true, found, name, pairs_2d, pairs_bev)
            if problem and not (all_objects or checks.only_affect_2d(true, found, name)):
                raise InputError(f"{problem}. {checks.WRITE_2D_BOXES}")
            if problem:
                notes.append(f"{name} has no 2D or AOS row: {problem}.")
                metrics.remove("2d")
            elif check_results:
                checks.check_frames(true, found, name, pairs_2d)
                notes += checks.notes_on_misplaced(true, found, name, pairs_2d, pairs_bev)
        metrics = [x for x in metrics if matcher.allows(x, key)]
        notes += checks.notes_on_boxes(true, found, name, all_objects)
        for setting, metric, level in product(SETTINGS, metrics, levels):
            if setting == "strict" or category.loose is not None:
                curves += matcher.curves(setting, name, category, metric, level)
    if check_results and len(found.names) and not curves:
        raise InputError(f"nothing can be scored. {' '.join(notes)}")
    curves.sort(key=lambda curve: SETTINGS.index(curve.setting))
    return KittiScores(frames, curves, notes=tuple(notes))

"""Finds the data on which KITTI's rules would give a meaningless figure.

The devkit silently scores such data as zero, or scores only a part of it. Here such a fault raises
an error that names its cause, and anything else that is left out of the figures gets a note.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from diffpillars.datasets.kitti.labels import DIFFICULTIES, MAX_OCCLUSION, KittiObjects, class_key
from diffpillars.errors import InputError, with_value
from diffpillars.metrics.detection import above
from dp_kernels import Candidates

HARD = DIFFICULTIES["hard"]
MAX_MISPLACED_SHARE = 0.1  # of a class's 2D boxes, that may be unusable without being placeholders
USUAL_MISPLACED_SHARE = 0.01  # as real detectors have, of boxes that reach behind the camera
MAX_AZIMUTH_GAP = 0.3  # radians
USUAL_Y_RANGE = 2.0  # metres, by which the heights of objects on one road may differ

ALL_OBJECTS = "pass --all-objects to count every object, with no difficulty rule"
WRITE_2D_BOXES = (
    f"KITTI ignores an object whose 2D box is under {HARD.min_height} pixels high, in BEV and 3D "
    "too: write each 3D box's outline in the image as left, top, right and bottom in pixels, or "
    f"{ALL_OBJECTS}"
)
CAMERA_FRAME = (
    "Labels and results must both be in KITTI's camera frame, with x right, y down and z forward: "
    "`dp_kernels.convert.to_kitti_camera` converts boxes from a LiDAR's frame"
)
NONE_COUNTED = (
    f"KITTI counts only labels over {HARD.min_height} pixels high, with occlusion up to "
    f"{HARD.max_occlusion} and truncation up to {HARD.max_truncation}, and there are none; "
    f"{ALL_OBJECTS}"
)


def check_labelled(true: KittiObjects, classes: Sequence[str], *, each: bool = True) -> None:
    """Requires labels of `each` of the classes, or else of at least one."""
    absent = [name for name in classes if class_key(name) not in true.names]
    is_lacking = bool(absent) if each else len(absent) == len(classes)
    if is_lacking:
        raise InputError(
            f"no label is a {' or '.join(absent)}: the labels have {true.summary()}. The labels "
            "and the detections must use the same class names"
        )


def check_detected(true: KittiObjects, found: KittiObjects, classes: Sequence[str]) -> None:
    """Requires that one of the classes is both detected and labelled."""
    detected = [name for name in classes if class_key(name) in found.names]
    if not detected:
        example = [f"{name}=0.7" for name in found.counts() or ["Sedan"]]
        raise InputError(
            f"no detection is a {' or '.join(classes)}: the results have "
            f"{', '.join(found.counts()) or 'only DontCare'}. Name the classes to score and their "
            f"overlaps, as in {with_value('--classes', example)}"
        )
    check_labelled(true, detected, each=False)


def check_difficulties(
    true: KittiObjects, classes: Sequence[str], found: KittiObjects | None = None
) -> None:
    """Requires real truncation, occlusion and 2D boxes, from which KITTI's difficulties follow.

    Given the detections, it accepts placeholder 2D boxes for which `only_affect_2d` holds.
    """
    labels = _of_classes(true, classes)
    for column, most in (("truncation", 1), ("occlusion", MAX_OCCLUSION)):
        if beyond := int((labels.column(column) > most).sum()):
            raise InputError(
                f"{column} lies outside 0 to {most} in {beyond} of the {len(labels.names)} labels, "
                f"up to {labels.column(column).max():g}, so KITTI would not count them. The column "
                f"may hold track ids or percentages: set it to 0, or {ALL_OBJECTS}"
            )
    for name in classes:
        fault = _placeholders(_of_classes(true, [name]), f"{name} labels")
        if fault and not (found and only_affect_2d(true, found, name)):
            raise InputError(f"{fault}. {WRITE_2D_BOXES}")
    if len(labels.names) and not labels.within(HARD).any():
        raise InputError(f"none of the labels ({labels.summary()}) can be scored: {NONE_COUNTED}")


def only_affect_2d(true: KittiObjects, found: KittiObjects, name: str) -> bool:
    """Whether labels and detections both have placeholders, too tall for KITTI to ignore any."""
    return all(
        _placeholders(each, name) and (each.pixel_heights > HARD.min_height).all()
        for each in (_of_classes(true, [name]), _of_classes(found, [name]))
    )


def fault_in_2d_boxes(
    true: KittiObjects, found: KittiObjects, name: str, pairs_2d: Candidates, pairs_bev: Candidates
) -> str | None:
    """Says why a class's 2D boxes cannot be real, or returns None.

    A LiDAR detector may rightly give no 2D box to what is out of view. So only the detections
    that overlap a label in BEV are checked, since their 2D boxes must then overlap too.
    """
    if fault := _placeholders(_of_classes(true, [name]), f"{name} labels"):
        return fault
    if not (found.has_2d_box.any() and true.has_footprint.any() and found.has_footprint.any()):
        return _placeholders(_of_classes(found, [name]), f"{name} detections")
    hits, misplaced = _misplaced(true, found, name, pairs_2d, pairs_bev)
    # KITTI would ignore a flat box in BEV and 3D too.
    flat = misplaced[found.pixel_heights[misplaced] <= 1]
    faulty = misplaced if len(misplaced) > MAX_MISPLACED_SHARE * hits else flat
    return _describe_misplaced(found, name, hits, faulty) if len(faulty) else None


def notes_on_misplaced(
    true: KittiObjects, found: KittiObjects, name: str, pairs_2d: Candidates, pairs_bev: Candidates
) -> Iterator[str]:
    """Counts the misplaced 2D boxes that are too few for `fault_in_2d_boxes`."""
    hits, misplaced = _misplaced(true, found, name, pairs_2d, pairs_bev)
    if len(misplaced) > USUAL_MISPLACED_SHARE * hits:
        yield f"{_describe_misplaced(found, name, hits, misplaced)}. They are scored as they are."


def check_frames(true: KittiObjects, found: KittiObjects, name: str, pairs_2d: Candidates) -> None:
    """Raises if most boxes that overlap in the image lie in different directions in 3D."""
    close = above(pairs_2d, 0.5)
    key = class_key(name)
    labels = true.only(close.truth)
    detections = found.only(close.detection)
    is_compared = (labels.names == key) & labels.has_footprint
    is_compared &= (detections.names == key) & detections.has_footprint
    # With places on the ground as complex numbers, this product's angle is that between them.
    true_places = labels.column("z") + 1j * labels.column("x")
    found_places = detections.column("z") + 1j * detections.column("x")
    gaps = abs(np.angle(true_places * found_places.conj()))[is_compared]
    apart = int((gaps > MAX_AZIMUTH_GAP).sum())
    if apart > max(len(gaps) / 2, 10):
        raise InputError(
            f"{apart} of the {len(gaps)} {name} detections that overlap a label in the image "
            f"lie in another direction in 3D. {CAMERA_FRAME}"
        )


def check_camera_frame(objects: KittiObjects, what: str) -> None:
    """Raises if the boxes lie in a frame whose z is up, such as a LiDAR's or a map's.

    They then spread more in y than in z, and most are where no camera could see them.
    """
    placed = objects.only(objects.has_3d_box)
    y = placed.column("y")
    z = placed.column("z")
    if len(y) and np.ptp(y) > max(np.ptp(z), USUAL_Y_RANGE) and (abs(y) > z).mean() > 0.5:
        raise InputError(
            f"the {what} seem to be in a frame whose z is up, such as a LiDAR's: their y runs from "
            f"{y.min():g} to {y.max():g}, and their z only from {z.min():g} to {z.max():g}. "
            f"{CAMERA_FRAME}"
        )


def _misplaced(
    true: KittiObjects, found: KittiObjects, name: str, pairs_2d: Candidates, pairs_bev: Candidates
) -> tuple[int, np.ndarray]:
    """How many detections overlap a visible label in BEV, and which of them overlap none in 2D."""
    close = above(pairs_bev, 0.5)
    key = class_key(name)
    is_visible = (true.names == key) & (true.pixel_heights > HARD.min_height)
    hits = np.unique(
        close.detection[is_visible[close.truth] & (found.names[close.detection] == key)]
    )
    return len(hits), np.setdiff1d(hits, above(pairs_2d, 0.1).detection)


def _describe_misplaced(found: KittiObjects, name: str, hits: int, misplaced: np.ndarray) -> str:
    return (
        f"{len(misplaced)} of the {hits} {name} detections that overlap a label in BEV have a 2D "
        f"box that is elsewhere or a placeholder, such as {_example(found.only(misplaced))}"
    )


def notes_on_classes(
    true: KittiObjects, found: KittiObjects, classes: Sequence[str], expects_all: bool
) -> list[str]:
    """Names the classes that were not asked for, and those that lack labels or detections."""
    keys = [class_key(name) for name in classes]
    notes = []
    others = []
    for kind, objects in (("the labels", true), ("the detections", found)):
        rest = objects.only(~np.isin(objects.names, keys))
        if rest.counts():
            others.append(f"{kind} of {rest.summary()}")
    if others:
        notes.append(f"Not scored: {'; '.join(others)}. --classes chooses the classes.")
    for name, key in zip(classes, keys, strict=True):
        labels = int((true.names == key).sum())
        detections = int((found.names == key).sum())
        if labels and not detections and not expects_all:
            notes.append(f"{name} was not scored: it has {labels} labels and no detections.")
        if detections and not labels:
            notes.append(f"{name} was not scored: it has {detections} detections and no labels.")
    return notes


def notes_on_boxes(
    true: KittiObjects, found: KittiObjects, name: str, all_objects: bool
) -> Iterator[str]:
    """Says which of a class's objects and rows are left out because they lack a box."""
    labels = _of_classes(true, [name])
    detections = _of_classes(found, [name])
    for kind, objects in (("label", labels), ("detection", detections)):
        if not len(objects.names):
            continue
        if not objects.has_footprint.any():
            yield f"{name} has no BEV or 3D row: no {kind} has a width, a length and a position."
        elif not objects.has_3d_box.any():
            yield f"{name} has no 3D row: no {kind} has a height and a y."
    flat = int((~labels.has_3d_box).sum())
    if flat and labels.has_3d_box.any():
        yield f"{flat} {name} labels have no 3D box, and do not count where one is needed."
    boxless = int((~labels.has_2d_box & (labels.pixel_heights <= HARD.min_height)).sum())
    if boxless and not all_objects:
        yield f"{boxless} {name} labels have no 2D box, and do not count: see --all-objects."


def _of_classes(objects: KittiObjects, classes: Sequence[str]) -> KittiObjects:
    return objects.only(np.isin(objects.names, [class_key(name) for name in classes]))


def _placeholders(objects: KittiObjects, what: str) -> str | None:
    """Describes the 2D boxes that are placeholders, if there are more than a few."""
    fake = objects.only(~objects.has_2d_box)
    if len(fake.names) <= MAX_MISPLACED_SHARE * len(objects.names):
        return None
    height = "has a height of 0" if not fake.pixel_heights.any() else "is a placeholder"
    return (
        f"in {len(fake.names)} of the {len(objects.names)} {what}, the 2D box {height}, "
        f"as in {_example(fake)}"
    )


def _example(objects: KittiObjects) -> str:
    return "'" + " ".join(f"{value:g}" for value in objects.image_boxes[0]) + "'"

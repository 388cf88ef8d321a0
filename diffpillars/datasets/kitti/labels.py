"""KITTI's label and result files."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from diffpillars.datasets.text_rows import finite_number, read_rows
from diffpillars.files import atomic, reading

COLUMNS = (
    *("truncation", "occlusion", "alpha", "left", "top", "right", "bottom"),
    *("height", "width", "length", "x", "y", "z", "rotation_y", "score"),
)
_CLASS_NAME = re.compile(r"(?!\d+[eE][-+]?\d+$)\d*[^\W\d][\w./()+&-]*")
# The fields of a whole label and of one that ends with its 2D box, counting the class name.
_LABEL_FIELDS = 15
_FIELDS_2D = 8

DONT_CARE = "dontcare"
# KITTI's placeholders for what is not known.
NO_ANGLE = -10
NO_POSITION = -1000
_NO_3D_BOX = (-1, -1, -1, NO_POSITION, NO_POSITION, NO_POSITION, NO_ANGLE)
MAX_OCCLUSION = 3


class Category(NamedTuple):
    neighbour: str | None  # a class that may be mistaken for it without penalty
    strict: float  # the overlap that a match must exceed
    loose: float | None  # the same, for BEV and 3D in the loose setting, if there is one


class Difficulty(NamedTuple):
    min_height: float  # pixels
    max_occlusion: int
    max_truncation: float


CLASSES = {
    "Car": Category("van", 0.7, 0.5),
    "Pedestrian": Category("person_sitting", 0.5, 0.25),
    "Cyclist": Category(None, 0.5, 0.25),
}
DIFFICULTIES = {
    "easy": Difficulty(40, 0, 0.15),
    "moderate": Difficulty(25, 1, 0.3),
    "hard": Difficulty(25, 2, 0.5),
}


def class_key(name: str) -> str:
    """The form in which class names are compared: lower case, with underscores for spaces."""
    return "_".join(name.lower().split())


@dataclass(frozen=True)
class KittiObjects:
    """The objects of many frames, in file order."""

    frames: np.ndarray
    """``[N]``: each one's frame, counted from 0."""
    names: np.ndarray
    """``[N]``: its class, as `class_key` gives it."""
    values: np.ndarray
    """``[N, 15]``, as in `COLUMNS`. A label's score is 1."""
    spellings: Mapping[str, str]
    """Each of the `names`, as it was first written."""

    def column(self, name: str) -> np.ndarray:
        return self.values[:, COLUMNS.index(name)]

    @property
    def image_boxes(self) -> np.ndarray:
        return self.values[:, 3:7]

    @property
    def camera_boxes(self) -> np.ndarray:
        """The 3D boxes ``[N, 7]``, as `dp_kernels.convert.from_kitti_camera` takes them."""
        return self.values[:, 7:14]

    @property
    def pixel_heights(self) -> np.ndarray:
        return abs(self.column("bottom") - self.column("top"))

    @property
    def has_footprint(self) -> np.ndarray:
        """Which objects have a length, a width and a place on the ground, as BEV needs."""
        _, width, length, x, _, z, _ = self.camera_boxes.T
        return (width > 0) & (length > 0) & (x != NO_POSITION) & (z != NO_POSITION)

    @property
    def has_3d_box(self) -> np.ndarray:
        return self.has_footprint & (self.column("height") > 0) & (self.column("y") != NO_POSITION)

    @cached_property
    def has_2d_box(self) -> np.ndarray:
        """Which objects have a real 2D box, and not a placeholder such as 0 0 1 1 or 0 0 50 50.

        A real box is over a pixel high, and is not shared by objects in different directions. For
        objects without a 3D position, a repeated box at the image's corner is a placeholder.
        """
        boxes, groups = np.unique(self.image_boxes, axis=0, return_inverse=True)
        groups = groups.ravel()
        azimuths = np.arctan2(self.column("x"), self.column("z"))
        least = np.full(len(boxes), np.inf)
        most = np.full(len(boxes), -np.inf)
        np.minimum.at(least, groups, azimuths)
        np.maximum.at(most, groups, azimuths)
        left, top, right, bottom = self.image_boxes.T
        is_shared = ((most - least)[groups] >= 0.1) | (
            ~self.has_footprint & (left == 0) & (top == 0) & (np.bincount(groups)[groups] > 2)
        )
        return (right > left) & (bottom - top > 1) & ~is_shared

    def within(self, difficulty: Difficulty) -> np.ndarray:
        return (
            (self.pixel_heights > difficulty.min_height)
            & (self.column("occlusion") <= difficulty.max_occlusion)
            & (self.column("truncation") <= difficulty.max_truncation)
        )

    def only(self, rows: np.ndarray | slice) -> Self:
        return replace(
            self, frames=self.frames[rows], names=self.names[rows], values=self.values[rows]
        )

    def of_frames(self, frames: Sequence[int]) -> Self:
        """The objects of these frames, which are numbered again from 0 in the order given."""
        first = self.frames.searchsorted(frames)
        last = self.frames.searchsorted(frames, "right")
        rows = np.concatenate([np.arange(a, b) for a, b in zip(first, last, strict=True)])
        return replace(self.only(rows), frames=np.repeat(np.arange(len(frames)), last - first))

    def counts(self) -> dict[str, int]:
        """The number of objects of each class but DontCare, by spelling, the commonest first."""
        counts = Counter(self.names[self.names != DONT_CARE])
        return {self.spellings[name]: count for name, count in counts.most_common()}

    def summary(self) -> str:
        """The `counts` for a message, as in "12 Car, 3 Van"."""
        return ", ".join(f"{count} {name}" for name, count in self.counts().items()) or "no objects"


def read_objects(paths: Sequence[Path], *, scored: bool) -> KittiObjects:
    """Reads result files if `scored`, and otherwise label files.

    A label's columns after the 15th are ignored, and a label may end with its 2D box.
    """
    kind = "result" if scored else "label"
    frames = []
    names = []
    values = []
    for frame, path in enumerate(paths):
        with reading(path, f"{kind} file"):
            for number, fields in read_rows(path):
                try:
                    values.append(_numbers(fields, scored))
                except ValueError as error:
                    raise ValueError(f"line {number}: {_other_form(fields) or error}") from None
                frames.append(frame)
                names.append(fields[0])
    return make_objects(frames, names, values)


def make_objects(frames: ArrayLike, names: Sequence[str], values: ArrayLike) -> KittiObjects:
    """Objects, from each one's frame number, class name in any spelling, and row of `COLUMNS`."""
    keys = {name: class_key(name) for name in dict.fromkeys(names)}
    return KittiObjects(
        np.array(frames, dtype=int),
        np.array([keys[name] for name in names], dtype=object),
        np.array(values, dtype=float).reshape(-1, len(COLUMNS)),
        {key: "_".join(name.split()) for name, key in reversed(keys.items())},
    )


def write_results(results: KittiObjects, path: Path) -> None:
    """Writes one frame's results, with four decimals: KITTI's usual two would lower overlaps."""
    with atomic(path) as partial, partial.open("w", encoding="utf-8") as file:
        for name, (_, _, *row, score) in zip(results.names, results.values, strict=True):
            numbers = " ".join(f"{value:.4f}" for value in row)
            print(f"{results.spellings[name]} -1 -1 {numbers} {score:.6f}", file=file)


def _numbers(fields: list[str], scored: bool) -> list[float]:
    """A line's row of `COLUMNS`."""
    count = len(fields)
    expected = _LABEL_FIELDS + 1 if scored else _LABEL_FIELDS
    columns = " ".join(("class", *COLUMNS)[:expected])
    is_other_label = not scored and (count > expected or count == _FIELDS_2D)
    if count != expected and not is_other_label:
        hint = "a result ends with its score" if scored and count >= _LABEL_FIELDS else columns
        raise ValueError(f"expected {expected} fields, found {count} ({hint})")
    if not _CLASS_NAME.fullmatch(fields[0]):
        raise ValueError(
            f"expected a class name such as Car, found {fields[0]!r}: a name has a letter, "
            "and may have digits and _ . / ( ) + & -"
        )

    numbers = [0.0] * (_FIELDS_2D - 1) + [*_NO_3D_BOX, 1.0]  # for the fields that a line lacks
    for i, text in enumerate(fields[1:expected]):
        is_unused = scored and i < 2 and text.lower() == "nan"
        numbers[i] = math.nan if is_unused else finite_number(COLUMNS[i], text)
    left, top, right, bottom, height = numbers[3:8]
    rotation_y = numbers[13]
    if count == _FIELDS_2D and not (left < right and top < bottom):
        raise ValueError(f"expected 15 fields, or 8 that end with a 2D box ({columns})")
    # An extra column further left would push pixels into the height, and metres into the angle.
    if count > expected and (height > 50 or abs(rotation_y) > abs(NO_ANGLE)):
        raise ValueError(
            f"it has {count} fields, and the first 15 are not a label, as they give a height of "
            f"{height:g} m and a rotation_y of {rotation_y:g}: put extra columns last, and "
            "write a space in a class name as an underscore"
        )
    return numbers


def _other_form(fields: list[str]) -> str | None:
    """Explains an unreadable line, if it has a form that other tools are known to write."""
    is_word = [bool(_CLASS_NAME.fullmatch(x)) and x.lower() not in ("nan", "inf") for x in fields]
    if len(fields) >= _LABEL_FIELDS + 2 and is_word[:3] == [False, False, True]:
        return (
            "this is KITTI's tracking format, with a frame and a track id before the class. Only "
            "the object format is read: write one file for each frame, without those two columns"
        )
    words = len(list(takewhile(bool, is_word)))
    if words > 1 and len(fields) - words >= _LABEL_FIELDS - 1:
        name = " ".join(fields[:words])
        return (
            f"the class name {name!r} holds a space, and spaces separate the columns: "
            f"write it as one word, such as {name.replace(' ', '_')}"
        )
    return None

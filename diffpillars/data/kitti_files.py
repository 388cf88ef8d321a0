"""KITTI's text files: labels and results, and calibrations."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from diffpillars.data.tables import finite_number, read_rows
from diffpillars.files import atomic, reading

COLUMNS = (
    *("truncation", "occlusion", "alpha", "left", "top", "right", "bottom"),
    *("height", "width", "length", "x", "y", "z", "rotation_y", "score"),
)
_CLASS_NAME = re.compile(r"[^\W\d][\w./-]*")


class Category(NamedTuple):
    neighbour: str | None  # a class that may be mistaken for it without penalty
    strict: float  # the overlap that a match must exceed
    loose: float  # the same, for BEV and 3D in the loose setting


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


@dataclass(frozen=True)
class Objects:
    """The objects of many frames, in file order."""

    frames: np.ndarray
    """``[N]``: each one's frame, counted from 0."""
    names: np.ndarray
    """``[N]``: its class, in lower case."""
    values: np.ndarray
    """``[N, 15]``, as in `COLUMNS`. A label's score is 1."""

    def column(self, name: str) -> np.ndarray:
        return self.values[:, COLUMNS.index(name)]

    @property
    def image_boxes(self) -> np.ndarray:
        return self.values[:, 3:7]

    @property
    def camera_boxes(self) -> np.ndarray:
        """As `dp_kernels.convert.from_kitti_camera` takes them."""
        return self.values[:, 7:14]

    @property
    def pixel_heights(self) -> np.ndarray:
        return abs(self.column("bottom") - self.column("top"))

    def within(self, difficulty: Difficulty) -> np.ndarray:
        return (
            (self.pixel_heights > difficulty.min_height)
            & (self.column("occlusion") <= difficulty.max_occlusion)
            & (self.column("truncation") <= difficulty.max_truncation)
        )

    def only(self, rows: np.ndarray | slice) -> Self:
        return type(self)(self.frames[rows], self.names[rows], self.values[rows])


def read_objects(paths: Sequence[Path], *, scored: bool) -> Objects:
    """Reads result files if `scored`, and otherwise label files."""
    kind, frames, names, values = "result" if scored else "label", [], [], []
    for frame, path in enumerate(paths):
        with reading(path, f"{kind} file"):
            for number, fields in read_rows(path):
                try:
                    values.append(_numbers(fields, scored))
                except ValueError as error:
                    raise ValueError(f"line {number}: {error}") from None
                frames.append(frame)
                names.append(fields[0].lower())
    table = np.array(values, dtype=float).reshape(-1, len(COLUMNS))
    return Objects(np.array(frames, dtype=int), np.array(names, dtype=object), table)


def write_results(results: Objects, path: Path) -> None:
    """One frame's. Angles and metres get four decimals, as KITTI's two would cost overlap."""
    with atomic(path) as partial, partial.open("w", encoding="utf-8") as file:
        for name, (_, _, *row, score) in zip(results.names, results.values, strict=True):
            numbers = " ".join(f"{value:.4f}" for value in row)
            print(f"{'_'.join(name.split()).capitalize()} -1 -1 {numbers} {score:.6f}", file=file)


def read_matrices(path: Path, **shapes: tuple[int, int]) -> list[np.ndarray]:
    """The named matrices of a calibration file, whose lines read ``P2: 721.5 0 609.6 ...``."""
    matrices = []
    with reading(path, "calibration"):
        lines = [fields for _, fields in read_rows(path)]
        for name, shape in shapes.items():
            rows = [line[1:] for line in lines if line[0].lower() == name.lower()]
            if len(rows) != 1:
                raise ValueError(f"it must have one line for {name}, and has {len(rows)}")
            if len(rows[0]) != math.prod(shape):
                raise ValueError(f"{name} must be {math.prod(shape)} numbers, found {len(rows[0])}")
            matrices.append(np.reshape([finite_number(name, text) for text in rows[0]], shape))
    return matrices


def _numbers(fields: list[str], scored: bool) -> list[float]:
    if len(fields) != 15 + scored:
        ending = "a result ends with its score" if scored else "a label has no score"
        raise ValueError(
            f"expected {15 + scored} fields, found {len(fields)}"
            + (f" ({ending})" if len(fields) == 16 - scored else "")
        )
    if not _CLASS_NAME.fullmatch(fields[0]):
        raise ValueError(f"expected a class name such as Car, found {fields[0]!r}")
    numbers = [1.0] * len(COLUMNS)
    for i, text in enumerate(fields[1:]):
        is_unused = scored and i < 2 and text.lower() == "nan"
        numbers[i] = math.nan if is_unused else finite_number(COLUMNS[i], text)
    return numbers

"""KITTI's text files: labels and results, calibrations and lists of frames."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from diffpillars.errors import InputError
from diffpillars.files import atomic, read_text, reading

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


def frame_files(folder: Path, *inner: str, suffixes: Sequence[str] = (".txt",)) -> dict[str, Path]:
    """The files by frame id, in the first of the `inner` folders that has any."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    places = [folder / name for name in inner]
    for place in places:
        files: dict[str, Path] = {}
        for path in sorted(place.glob("[!.]*")):
            if path.suffix.lower() in suffixes and files.setdefault(path.stem, path) != path:
                raise InputError(f"{path} and {files[path.stem]} are for the same frame")
        if files:
            return files
    raise InputError(f"there are no {suffixes[0]} files in {' or '.join(map(str, places))}")


def read_split(path: Path) -> list[str]:
    """The frame ids in a list such as ImageSets/val.txt."""
    lines: dict[str, int] = {}
    with reading(path, "split"):
        for number, (name, *rest) in _rows(path):
            if rest:
                raise ValueError(f"line {number}: expected one frame id, found {1 + len(rest)}")
            frame = re.sub(r"(?i)\.(txt|png|bin)$", "", name)  # some lists name the files
            if lines.setdefault(frame, number) != number:
                raise ValueError(f"line {number}: frame {frame} is already on line {lines[frame]}")
        if not lines:
            raise ValueError("it lists no frames")
    return list(lines)


def read_objects(paths: Sequence[Path], *, scored: bool) -> Objects:
    """Reads result files if `scored`, and otherwise label files."""
    kind, frames, names, values = "result" if scored else "label", [], [], []
    for frame, path in enumerate(paths):
        with reading(path, f"{kind} file"):
            for number, fields in _rows(path):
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
        lines = [line.replace(":", " ", 1).split() for line in read_text(path).splitlines()]
        for name, shape in shapes.items():
            rows = [line[1:] for line in lines if line and line[0].lower() == name.lower()]
            if len(rows) != 1:
                raise ValueError(f"it must have one line for {name}, and has {len(rows)}")
            if len(rows[0]) != math.prod(shape):
                raise ValueError(
                    f"{name} must be {math.prod(shape)} numbers separated by spaces, "
                    f"found {len(rows[0])}"
                )
            matrices.append(np.array(rows[0], dtype=float).reshape(shape))
            if not np.isfinite(matrices[-1]).all():
                raise ValueError(f"{name} must be finite, got {' '.join(rows[0])}")
    return matrices


def _rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The number and the fields of each line that is not blank."""
    lines = enumerate(read_text(path).splitlines(), start=1)
    return ((number, fields) for number, line in lines if (fields := line.split()))


def _numbers(fields: list[str], scored: bool) -> list[float]:
    if len(fields) != 15 + scored:
        ending = "a result ends with its score" if scored else "a label has no score"
        raise ValueError(
            f"expected {15 + scored} fields separated by spaces, found {len(fields)}"
            + (f" ({ending})" if len(fields) == 16 - scored else "")
        )
    if not _CLASS_NAME.fullmatch(fields[0]):
        raise ValueError(f"expected a class name such as Car, found {fields[0]!r}")
    numbers = [1.0] * len(COLUMNS)
    for i, text in enumerate(fields[1:]):
        try:
            numbers[i] = float(text)
        except ValueError:
            numbers[i] = math.nan
        is_unused = scored and i < 2 and text.lower() == "nan"
        if not (math.isfinite(numbers[i]) or is_unused):
            raise ValueError(f"{COLUMNS[i]} must be a finite number such as 1.5, found {text!r}")
    return numbers

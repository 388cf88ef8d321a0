"""KITTI's label and result files: a file per frame, and a line per object."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from diffpillars.errors import InputError
from diffpillars.files import read_text, reading

COLUMNS = (
    *("truncation", "occlusion", "alpha", "left", "top", "right", "bottom"),
    *("height", "width", "length", "x", "y", "z", "rotation_y", "score"),
)
_CLASS_NAME = re.compile(r"[^\W\d][\w./-]*")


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


def frame_files(folder: Path, *inner: str) -> dict[str, Path]:
    """The text files by frame id, in the first of the `inner` folders that has any."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    places = [folder / name for name in inner]
    for place in places:
        files: dict[str, Path] = {}
        for path in sorted(place.glob("[!.]*.[tT][xX][tT]")):
            if files.setdefault(path.stem, path) != path:
                raise InputError(f"{path} and {files[path.stem]} are for the same frame")
        if files:
            return files
    raise InputError(f"there are no .txt files in {' or '.join(map(str, places))}")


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

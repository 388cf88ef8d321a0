"""Reads the intrinsics of a COLMAP model, in text or binary. Call these within `reading`."""

import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from diffpillars.files import read_text
from diffpillars.images import Size
from diffpillars.structures.opencv import DISTORTION, Intrinsics

MODELS = {  # the models that a pinhole can stand for: each one's id, and its parameters
    "SIMPLE_PINHOLE": (0, "f cx cy"),
    "PINHOLE": (1, "fx fy cx cy"),
    "SIMPLE_RADIAL": (2, "f cx cy k1"),
    "RADIAL": (3, "f cx cy k1 k2"),
    "OPENCV": (4, "fx fy cx cy k1 k2 p1 p2"),
    "FULL_OPENCV": (6, "fx fy cx cy k1 k2 p1 p2 k3 k4 k5 k6"),
}
POINT_BYTES = 24  # of each 2D point in images.bin


def is_colmap(path: Path) -> bool:
    """Whether the file is a cameras.bin, or is a .txt with a row such as "1 PINHOLE 640 ..."."""
    if path.suffix.lower() == ".txt":
        return bool(re.search(r"(?im)^\s*\d+\s+[a-z_]{3,}\s+\d", "\n".join(_rows(path))))
    return path.suffix.lower() == ".bin"


def read_colmap(path: Path) -> dict[str | None, Intrinsics]:
    """Each picture's intrinsics, by its name in the images file. None stands for all pictures."""
    is_binary = path.suffix.lower() == ".bin"
    cameras = dict(_binary_cameras(path) if is_binary else _text_cameras(path))
    if not cameras:
        raise ValueError("it holds no camera")
    if len(set(cameras.values())) == 1:
        return {None: next(iter(cameras.values()))}
    listing = path.with_stem("images")
    if not listing.exists():
        raise ValueError(f"it has {len(cameras)} cameras, and no {listing} says whose each is")
    pictures: dict[str | None, Intrinsics] = {}
    for name, number in _binary_images(listing) if is_binary else _text_images(listing):
        if number not in cameras:
            raise ValueError(f"it has no camera {number}, which {listing} gives {name}")
        pictures[name] = cameras[number]
    return pictures


def _intrinsics(model: str, width: int, height: int, numbers: list[float]) -> Intrinsics:
    if model not in MODELS:
        raise ValueError(
            f"its camera is of the model {model}, and only {', '.join(MODELS)} are read: "
            "`colmap image_undistorter` makes pinhole pictures"
        )
    names = MODELS[model][1].split()
    if len(numbers) != len(names):
        raise ValueError(f"a {model} camera has {', '.join(names)}, got {len(numbers)} numbers")
    given = dict(zip(names, numbers, strict=True))
    fx = given["f" if "f" in given else "fx"]
    fy = given.get("fy", fx)
    # COLMAP counts from the picture's corner, and OpenCV from the first pixel's centre.
    matrix = fx, 0, given["cx"] - 0.5, 0, fy, given["cy"] - 0.5, 0, 0, 1
    return Intrinsics(matrix, Size(height, width), tuple(given.get(x, 0) for x in DISTORTION))


def _rows(path: Path) -> list[str]:
    rows = (row.strip() for row in read_text(path, "replace").splitlines())
    return [row for row in rows if row and not row.startswith("#")]


def _text_cameras(path: Path) -> Iterator[tuple[int, Intrinsics]]:
    for row in _rows(path):
        fields = row.partition("#")[0].split()
        if len(fields) < 4:
            raise ValueError(f"a row must be CAMERA_ID MODEL WIDTH HEIGHT PARAMS, got {row!r:.80}")
        number, model, width, height, *parameters = fields
        numbers = [*map(float, parameters)]
        yield int(number), _intrinsics(model.upper(), int(width), int(height), numbers)


def _text_images(path: Path) -> Iterator[tuple[str, int]]:
    """Each picture's name and camera. The rows between theirs, of 2D points, hold only numbers."""
    for row in _rows(path):
        fields = row.split(maxsplit=9)
        if len(fields) == 10 and re.search(r"[^-+.\deE\s]", fields[9]):
            yield fields[9], int(fields[8])


def _unpack(file: BinaryIO, layout: str) -> tuple[Any, ...]:
    size = struct.calcsize(f"<{layout}")
    data = file.read(size)
    if len(data) < size:
        raise ValueError(f"{Path(file.name).name} ends too soon to be a file of COLMAP's")
    return struct.unpack(f"<{layout}", data)


def _binary_cameras(path: Path) -> Iterator[tuple[int, Intrinsics]]:
    by_id = {number: (model, len(names.split())) for model, (number, names) in MODELS.items()}
    with path.open("rb") as file:
        for _ in range(*_unpack(file, "Q")):
            number, model_id, width, height = _unpack(file, "IiQQ")
            model, count = by_id.get(model_id, (f"number {model_id}", 0))
            yield number, _intrinsics(model, width, height, [*_unpack(file, f"{count}d")])


def _binary_images(path: Path) -> Iterator[tuple[str, int]]:
    with path.open("rb") as file:
        for _ in range(*_unpack(file, "Q")):
            *_, number = _unpack(file, "I7dI")
            name = b"".join(iter(lambda: _unpack(file, "c")[0], b"\0"))
            (points,) = _unpack(file, "Q")
            file.seek(POINT_BYTES * points, 1)
            yield name.decode(errors="replace"), number

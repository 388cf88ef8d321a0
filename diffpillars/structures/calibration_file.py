"""The camera files of COLMAP, ROS and OpenCV, which give a picture's intrinsics."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self
from xml.etree import ElementTree

import numpy as np
import yaml

from diffpillars.errors import InputError
from diffpillars.files import read_json, read_text, reading
from diffpillars.images import Size
from diffpillars.structures.colmap import is_colmap, read_colmap
from diffpillars.structures.opencv import Intrinsics, check_intrinsics

# The usual keys, in lower case and without underscores.
MATRIX = "cameramatrix", "k", "intrinsicmatrix", "mtx"
COEFFICIENTS = "distortioncoefficients", "distcoeffs", "distcoeff", "d", "dist"
WIDTH = "imagewidth", "width"
HEIGHT = "imageheight", "height"
LENS = "distortionmodel", "cameramodel"
FISHEYES = "equidistant", "fisheye"
POSE = re.compile("^t$|[rt]vec|extrinsic|translation|position|pose|transform")


class CalibrationFile:
    """A file's intrinsics. Its poses are left out, since their world need not have z up."""

    def __init__(
        self, path: Path, by_picture: Mapping[str | None, Intrinsics], has_pose: bool
    ) -> None:
        self.path = path
        self.by_picture = by_picture
        self.has_pose = has_pose

    @classmethod
    def load(cls, path: Path) -> Self | None:
        """The file's content, or None if it is of none of these kinds."""
        with reading(path, "camera file", yaml.YAMLError, ElementTree.ParseError, OverflowError):
            if is_colmap(path):
                by_picture = read_colmap(path)
                has_pose = path.with_stem("images").exists()
            else:
                fields = _fields(path)
                by_picture = _read_storage(path, fields)
                has_pose = any(map(POSE.search, fields))
            for each in by_picture.values():
                check_intrinsics(np.reshape(each.matrix, (3, 3)), height=2 * each.matrix[5])
        return cls(path, by_picture, has_pose) if by_picture else None

    def notes(self, intrinsics: Intrinsics, size: Size) -> list[str]:
        """What a camera with these intrinsics leaves out of the file."""
        distortion = intrinsics.distortion_note(size)
        notes = [distortion] if distortion else []
        if self.has_pose:
            notes.append(
                "The camera file's pose is not read, so the camera is level, stands at the origin "
                "and looks along +x. In Python, Camera.from_opencv(K, R, t, ...) keeps a pose."
            )
        return notes

    def intrinsics(self, picture: Path | None) -> Intrinsics:
        """The one camera of the file, or else the one that it lists for this picture."""
        if None in self.by_picture:
            return self.by_picture[None]
        if picture is not None:
            parts = picture.absolute().parts
            for start in range(1, len(parts)):  # a name may include folders
                if found := self.by_picture.get("/".join(parts[start:])):
                    return found
        raise InputError(f"{self.path} has several cameras, and names none as this picture's")


def _fields(path: Path) -> dict[str, Any]:
    """The file's values by their plain keys. A camera of our own has none, whatever it adds."""
    content = _parse(path)
    if not isinstance(content, dict):
        return {}
    camera = content.get("camera", content)
    if isinstance(camera, dict) and camera.keys() >= {"focal", "principal", "position"}:
        return {}
    return {str(key).lower().replace("_", ""): value for key, value in content.items()}


def _read_storage(path: Path, fields: Mapping[str, Any]) -> dict[str | None, Intrinsics]:
    """The intrinsics in a file of OpenCV's `FileStorage`, or in ROS's camera info."""

    def first(names: tuple[str, ...]) -> Any:
        return next((fields[name] for name in names if name in fields), None)

    if first(MATRIX) is None:
        if path.suffix.lower() in (".yaml", ".yml", ".xml"):
            raise ValueError("it has no camera_matrix or K, as OpenCV's and ROS's files have")
        return {}
    if str(first(LENS)).lower() in FISHEYES or str(fields.get("fisheyemodel")) == "1":
        raise ValueError("its lens is a fisheye: undistort the pictures, and give their camera")
    matrix = _numbers(first(MATRIX), "camera matrix")
    if len(matrix) != 9:
        raise ValueError(f"its camera matrix must have 9 numbers, and has {len(matrix)}")
    size = None
    if first(WIDTH) is not None and first(HEIGHT) is not None:
        size = Size(*map(int, _numbers([first(HEIGHT), first(WIDTH)], "size")))
    return {None: Intrinsics(matrix, size, _numbers(first(COEFFICIENTS) or [], "distortion"))}


def _parse(path: Path) -> Any:
    suffix = path.suffix.lower()
    if suffix == ".xml":
        root = ElementTree.fromstring(read_text(path).strip())
        return {node.tag: node.findtext("data", node.text or "").strip() for node in root}
    if suffix in (".yaml", ".yml"):
        # OpenCV's first line is no valid YAML. This loader ignores tags, and runs nothing.
        text = re.sub(r"(?i)%YAML[: ]+[\d.]+", "", read_text(path))
        return next(filter(None, yaml.load_all(text, yaml.BaseLoader)), None)
    with suppress(ValueError):  # the reader of our own cameras says what is wrong
        return read_json(path)
    return None


def _numbers(value: Any, name: str) -> tuple[float, ...]:
    """The entries of a matrix, which may be a list, rows, a text or OpenCV's mapping."""
    if isinstance(value, dict):
        value = {key.lower(): each for key, each in value.items()}.get("data")
    try:
        numbers = np.array(value.split() if isinstance(value, str) else value, dtype=float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"its {name} must hold numbers: {error}") from error
    if not np.isfinite(numbers).all():
        raise ValueError(f"its {name} must hold finite numbers, got {numbers.tolist()}")
    return tuple(numbers.flatten().tolist())

"""KITTI's calibration files, whose lines read ``P2: 721.5 0 609.6 ...``."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from diffpillars.datasets.text_rows import finite_number, read_rows
from diffpillars.errors import InputError, error_context
from diffpillars.files import reading
from diffpillars.images import Size
from diffpillars.structures import Camera
from diffpillars.structures.camera import FORWARD_X
from diffpillars.structures.camera_file import LEVEL_CAMERAS, OTHER_CAMERAS
from diffpillars.structures.geometry import NEAR
from diffpillars.structures.opencv import check_intrinsics

LEFT_COLOR = 2  # the number of the camera whose images are labelled

# Each matrix's key in the object set, then its keys in the raw and the tracking sets.
PROJECTIONS = [(f"P{number}", f"P_rect_0{number}") for number in range(4)]
RECTIFICATION = "R0_rect", "R_rect_00", "R_rect"
LIDAR_TO_CAMERA = "Tr_velo_to_cam", "Tr_velo_cam"

_EXPECTED = (
    "A .txt camera must be COLMAP's, or KITTI's calibration with the line "
    f"'P2: fx 0 cx 0 0 fy cy 0 0 0 1 0'. {OTHER_CAMERAS}"
)
WAYMO = (
    "Waymo's cameras face five ways, while KITTI's all face forward. To use the front camera, "
    "rename its folders to image_2 and label_2, and write its P0 as the only line, P2, of each "
    "calibration"
)


def camera_number(image: Path) -> int:
    """Which of KITTI's cameras took an image, by a folder such as image_3 or image_03/data."""
    folder = image.absolute().parent.as_posix()
    match = re.search(r"/image_0?([0-3])(/data|/\d{4})?$", folder)
    return int(match[1]) if match else LEFT_COLOR


@dataclass(frozen=True)
class Calibration:
    """The calibration of one camera. By default that is the left colour one, of image_2.

    The file may repeat a line if the values agree, and may use any of these keys:

    | Object set | Raw data | Tracking set | Needed for |
    |---|---|---|---|
    | `P2` | `P_rect_02` | `P2` | the camera |
    | `R0_rect` | `R_rect_00` | `R_rect` | LiDAR scans, and CaDDN's grid |
    | `Tr_velo_to_cam` | `R` and `T`, from `calib_velo_to_cam.txt` | `Tr_velo_cam` | the same |
    """

    path: Path
    projection: np.ndarray  # P2, or that of the chosen camera

    @classmethod
    def load(cls, path: Path, number: int = LEFT_COLOR) -> Self:
        """The calibration of the camera of this number. A file that has no line for it gives P2."""
        if _read_matrix(path, ["P4"], (3, 4)) is not None:
            raise InputError(
                f"cannot read calibration {path}: it has a P4, as Waymo's five cameras have in "
                f"mmdetection3d's layout. {WAYMO}. {LEVEL_CAMERAS}"
            )
        keys = PROJECTIONS[number]
        if (projection := _read_matrix(path, keys, (3, 4))) is None:
            if number != LEFT_COLOR:
                return cls.load(path)
            raise InputError(f"{_absence(path, keys)}. {_EXPECTED}")
        with error_context(f"{path}: {keys[0]}"):  # until an image is read, cy is its centre
            check_intrinsics(projection[:, :3], height=2 * projection[1, 2])
        return cls(path, projection)

    def camera(self, size: Size) -> Camera:
        """The camera of an image of this size, with its LiDAR if the file places one."""
        height, width = size
        intrinsics = self.projection[:, :3]
        translation = np.linalg.solve(intrinsics, self.projection[:, 3])
        with error_context(self.path):
            camera = Camera.from_opencv(
                intrinsics, FORWARD_X, translation, width=width, height=height
            )
        if self._lidar is None:
            return camera
        shift = np.column_stack([np.zeros((3, 3)), translation])
        return replace(camera, lidar=self._lidar + shift)

    @cached_property
    def _lidar(self) -> np.ndarray | None:
        """`lidar_to_camera`, read once, or None if that fails: only LiDAR scans need its lines."""
        with suppress(InputError):
            return self.lidar_to_camera()
        return None

    def lidar_to_camera(self) -> np.ndarray:
        """``[3, 4]``: ``R0_rect @ Tr_velo_to_cam``, to the rectified camera's frame."""
        if (rectification := _read_matrix(self.path, RECTIFICATION, (3, 3))) is None:
            raise InputError(f"{_absence(self.path, RECTIFICATION)}, which LiDAR scans need")
        if (to_camera := _read_matrix(self.path, LIDAR_TO_CAMERA, (3, 4))) is not None:
            return rectification @ to_camera
        rotation = _read_matrix(self.path, ["R"], (3, 3))
        translation = _read_matrix(self.path, ["T"], (3, 1))
        if rotation is None or translation is None:
            raise InputError(
                f"{_absence(self.path, LIDAR_TO_CAMERA)}, which LiDAR scans need: for KITTI's raw "
                "data, append the lines R and T of calib_velo_to_cam.txt"
            )
        return rectification @ np.hstack([rotation, translation])

    def lidar_depth(self, path: Path, size: Size) -> Tensor:
        """A depth map ``[H, W]`` from a LiDAR scan: each pixel's nearest point, or 0."""
        to_camera = self.lidar_to_camera()
        with reading(path, "LiDAR scan"):
            if path.stat().st_size % 16:
                raise ValueError("it must hold four float32 values a point")
            points = np.fromfile(path, "<f4").reshape(-1, 4)[:, :3]
        points = points[np.isfinite(points).all(axis=1)] @ to_camera[:, :3].T + to_camera[:, 3]
        seen = torch.from_numpy(points @ self.projection[:, :3].T + self.projection[:, 3])
        seen = seen[seen[:, 2] > NEAR]
        u, v = (seen[:, :2] / seen[:, 2:]).round().long().T
        depths = seen[:, 2].float()
        height, width = size
        inside = (u >= 0) & (u < width) & (v >= 0) & (v < height)
        depth = torch.zeros(size)
        pixels = (v * width + u)[inside]
        depth.view(-1).scatter_reduce_(0, pixels, depths[inside], "amin", include_self=False)
        return depth


def _read_matrix(path: Path, keys: Sequence[str], shape: tuple[int, int]) -> np.ndarray | None:
    """The matrix under any of these keys, or None. Lines that repeat it must agree."""
    wanted = {key.lower() for key in keys}
    first_lines: dict[tuple[float, ...], int] = {}  # of each distinct matrix
    with reading(path, "calibration"):
        for number, (key, *fields) in read_rows(path):
            if key.lower() not in wanted:
                continue
            name = f"line {number}: {key}"
            if len(fields) != math.prod(shape):
                raise ValueError(
                    f"{name} must be {math.prod(shape)} numbers, found {len(fields)}: "
                    f"write a {shape[0]} x {shape[1]} matrix, row by row, on that line"
                )
            first_lines.setdefault(tuple(finite_number(name, text) for text in fields), number)
        if len(first_lines) > 1:
            first, second, *_ = first_lines.values()
            raise ValueError(
                f"lines {first} and {second} give different values for {keys[0]}: keep one"
            )
    return np.reshape(next(iter(first_lines)), shape) if first_lines else None


def _absence(path: Path, keys: Sequence[str]) -> str:
    return f"cannot read calibration {path}: it must have one line for {' or '.join(keys)}"

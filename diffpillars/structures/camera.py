"""A pinhole camera."""

import math
from collections.abc import Sequence
from dataclasses import MISSING, dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from diffpillars.errors import InputError, error_context
from diffpillars.files import reading, write_json
from diffpillars.images import MAX_PIXELS, Size
from diffpillars.runtime.console import log
from diffpillars.structures import opencv
from diffpillars.structures.calibration_file import CalibrationFile
from diffpillars.structures.camera_file import LEVEL_CAMERAS, read_camera_fields

MAX_MAGNITUDE = 1e9  # far beyond any real value, and safe to square in float32

Vector = tuple[float, float, float]
Row = tuple[float, float, float, float]

FORWARD_X = (0.0, -1.0, 0.0), (0.0, 0.0, -1.0), (1.0, 0.0, 0.0)  # a level camera that looks along x

MAX_OFF_CENTER = 0.1  # how far a usual principal point is from the centre, as a share of each side


def _tuples(array: NDArray[np.float64]) -> Any:
    return tuple(map(_tuples, array)) if array.ndim > 1 else tuple(array.tolist())


def _rotation(axis: NDArray[np.float64], degrees: float) -> NDArray[np.float64]:
    """Rodrigues' formula, about a unit axis."""
    cross = np.cross(np.eye(3), axis)
    angle = math.radians(degrees)
    return np.eye(3) + math.sin(angle) * cross + (1 - math.cos(angle)) * cross @ cross


@dataclass(frozen=True)
class Camera:
    """A camera with x right, y down and z forward. Methods return new cameras."""

    width: int
    height: int
    focal: tuple[float, float]  # in pixels
    principal: tuple[float, float]  # in pixels from the image's top-left corner
    position: Vector
    rotation: tuple[Vector, Vector, Vector]  # its rows are the camera's axes in the world
    nominal: bool = False  # the image came without a camera, and this one was assumed
    lidar: tuple[Row, Row, Row] | None = None  # [R | t], from a LiDAR's frame to the camera's
    estimated: bool = False  # the image came without a camera, and this one was found from it

    def __post_init__(self) -> None:
        """Arrays and NumPy's scalars become plain tuples and numbers, which JSON can hold."""
        shapes = {"focal": (2,), "principal": (2,), "position": (3,), "rotation": (3, 3)}
        if self.lidar is not None:
            shapes["lidar"] = (3, 4)
        for name, shape in shapes.items():
            value = np.asarray(getattr(self, name), dtype=float)
            if value.shape != shape or not (np.abs(value) <= MAX_MAGNITUDE).all():
                raise InputError(
                    f"a camera's {name} must have shape {list(shape)} and lie within "
                    f"±{MAX_MAGNITUDE:g}, got {value.tolist()}"
                )
            object.__setattr__(self, name, _tuples(value))
        width = self.width
        height = self.height
        if width % 1 or height % 1 or min(width, height) < 1 or width * height > MAX_PIXELS:
            raise InputError(f"a camera needs 1 to {MAX_PIXELS:,} pixels, got {width} x {height}")
        object.__setattr__(self, "width", int(width))
        object.__setattr__(self, "height", int(height))
        if min(self.focal) < 1e-3:
            raise InputError(f"a camera's focal lengths must be 0.001 or more, got {self.focal}")
        axes = np.array(self.rotation)
        if not (np.abs(axes @ axes.T - np.eye(3)).max() < 1e-3 and np.linalg.det(axes) > 0):
            raise InputError(f"a camera's rotation must be a rotation matrix, got {self.rotation}")

    @classmethod
    def look_at(
        cls,
        position: Sequence[float],
        target: Sequence[float] = (0.0, 0.0, 0.0),
        *,
        focal: float,
        width: int,
        height: int,
    ) -> Self:
        """A camera with no roll and its principal point at the image's centre."""
        eye = np.array(position, dtype=float)
        forward = np.subtract(target, eye)
        right = np.cross(forward, [0, 0, 1])
        if not right.any():
            raise InputError("look_at: the target must not be straight above or below the camera")
        axes = np.stack([right, np.cross(forward, right), forward])
        axes /= np.linalg.norm(axes, axis=1, keepdims=True)
        center = width / 2, height / 2
        return cls(width, height, (focal, focal), center, _tuples(eye), _tuples(axes))

    @classmethod
    def level(cls, focal: float, size: Size) -> Self:
        """A camera at the origin that looks along +x, for an image of (height, width)."""
        height, width = size
        return cls.look_at((0, 0, 0), (1, 0, 0), focal=focal, width=width, height=height)

    @classmethod
    def from_fov(cls, degrees: float, *, width: int, height: int) -> Self:
        """A `level` camera with square pixels, whose picture spans this angle from side to side."""
        if not 0 < degrees < 180:
            raise InputError(f"a field of view must be between 0 and 180 degrees, got {degrees}")
        return cls.level(width / 2 / math.tan(math.radians(degrees) / 2), Size(height, width))

    @classmethod
    def from_opencv(
        cls,
        K: ArrayLike,
        R: ArrayLike = FORWARD_X,
        t: ArrayLike = (0.0, 0.0, 0.0),
        *,
        width: int,
        height: int,
    ) -> Self:
        """The camera that sees the world point X at the pixel ``K @ (R @ X + t)``, as in OpenCV.

        The world must have z up, and the image must be undistorted. Without R and t, the camera is
        level, stands at the origin and looks along +x.

        Args:
            K: the 3 × 3 intrinsics, with pixel centres at integers. A skew is ignored if it
                moves every pixel by less than one, and is refused otherwise.
            R: the rotation from the world to the camera, as a 3 × 3 matrix or as the rotation
                vector that ``cv2.solvePnP`` returns.
            t: the translation from the world to the camera, as three numbers.
            width: the image's width, in pixels.
            height: the image's height, in pixels.
        """
        intrinsics, rotation, translation = opencv.as_arrays(K, R, t)
        opencv.check_intrinsics(intrinsics, height)
        focal = _tuples(intrinsics.diagonal()[:2])
        principal = _tuples(intrinsics[:2, 2] + 0.5)
        position = _tuples(-translation @ rotation)
        camera = cls(width, height, focal, principal, position, _tuples(rotation))
        camera.check_pose()
        opencv.warn_if_tipped(rotation)
        return camera

    @classmethod
    def from_intrinsics(cls, intrinsics: opencv.Intrinsics, size: Size | None = None) -> Self:
        """A `level` camera of a calibration's own size, or else of this one."""
        size = intrinsics.size or size
        if size is None:
            raise InputError("the calibration has no image_width and image_height: add them")
        matrix = np.reshape(intrinsics.matrix, (3, 3))
        return cls.from_opencv(matrix, width=size.width, height=size.height)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Reads a JSON file of a camera's fields, or a scene file.

        COLMAP's, ROS's and OpenCV's files give a `level` camera with their intrinsics.
        """
        if calibration := CalibrationFile.load(Path(path)):
            intrinsics = calibration.intrinsics(None)
            with error_context(path):
                camera = cls.from_intrinsics(intrinsics)
            for note in calibration.notes(intrinsics, camera.size):
                log(f"{path}: {note}")
            return camera
        required = [field.name for field in fields(cls) if field.default is MISSING]
        with reading(Path(path), "camera file"):
            return msgspec.convert(read_camera_fields(Path(path), required), cls, strict=False)

    def save(self, path: str | Path) -> None:
        """Writes the JSON file that `load` and ``--camera`` read."""
        write_json(Path(path), self, indent=1)

    def orbit(self, degrees: float, elevation: float = 0.0) -> Self:
        """Swings about the origin: counter-clockwise from above, and up by `elevation` degrees."""
        if not math.isfinite(degrees + elevation):
            raise InputError(f"an orbit's angles must be finite, got {degrees} and {elevation}")
        azimuth = math.atan2(self.position[1], self.position[0])
        level = np.array([math.sin(azimuth), -math.cos(azimuth), 0])
        turn = _rotation(np.array([0.0, 0, 1]), degrees) @ _rotation(level, elevation)
        position = turn @ self.position
        axes = np.array(self.rotation) @ turn.T
        return replace(self, position=_tuples(position), rotation=_tuples(axes))

    def resized(self, width: int, height: int) -> Self:
        """The camera of the same picture, stretched to another size."""
        scale = np.array([width / self.width, height / self.height])
        focal = _tuples(scale * self.focal)
        principal = _tuples(scale * self.principal)
        return replace(self, width=width, height=height, focal=focal, principal=principal)

    def with_size(self, size: Size) -> Self:
        """The camera of the same picture, stretched to this size."""
        height, width = size
        return self.resized(width, height)

    def zoomed(self, factor: float, left: float, top: float) -> Self:
        """Enlarges the part of the picture that starts at this pixel, and keeps the size."""
        principal = factor * np.subtract(self.principal, (left, top))
        return replace(
            self, focal=_tuples(np.multiply(factor, self.focal)), principal=_tuples(principal)
        )

    def cropped(self, left: int, top: int, width: int, height: int) -> Self:
        """The camera of this window of the picture. The window may reach past its borders."""
        principal = _tuples(np.subtract(self.principal, (left, top)))
        return replace(self, width=width, height=height, principal=principal)

    @property
    def size(self) -> Size:
        """The image's (height, width), as tensors have them."""
        return Size(self.height, self.width)

    @property
    def heading(self) -> float:
        """The direction of the camera's view, in radians counter-clockwise from the world's +x."""
        return math.atan2(self.rotation[0][0], -self.rotation[0][1])

    def check_image(self, image: Tensor) -> None:
        """Raises unless the image ``[3, H, W]`` has this camera's size."""
        if image.shape[1:] != self.size:
            raise InputError(
                f"the image is {image.shape[2]} x {image.shape[1]}, but its camera is "
                f"{self.width} x {self.height}"
            )

    def check_pose(self) -> None:
        """Raises if the world is the camera's own frame, as when R = I is given for no pose."""
        if np.trace(self.rotation) > 1 + 2 * math.cos(opencv.MIN_TURN):
            raise InputError(
                "the camera's rotation is the identity, or nearly so. The world's z is up, so it "
                "would look at the sky, and every box would be tipped over. A level camera has the "
                f"rotation [[0, -1, 0], [0, 0, -1], [1, 0, 0]]. {LEVEL_CAMERAS}. If the camera "
                "does look straight up, turn the world by 90° about z"
            )

    def off_center_note(self) -> str | None:
        """A warning if the principal point lies as it would in a picture of another size."""
        sides = self.width, self.height
        if np.abs(np.divide(self.principal, sides) - 0.5).max() <= MAX_OFF_CENTER:
            return None
        cx, cy = self.principal
        return (
            f"The calibration seems to be for a picture of about {2 * cx:.0f} x {2 * cy:.0f}, and "
            f"this one is {self.width} x {self.height}. Unless the picture is a crop that the "
            "calibration allows for, its boxes will be misplaced."
        )

    def projection(self) -> Tensor:
        """The matrix ``[3, 4]`` from the world to (u·w, v·w, w), in float64.

        Pixel centres are at integers.
        """
        fx, fy = self.focal
        cx, cy = self.principal
        matrix = np.array([[fx, 0, cx - 0.5], [0, fy, cy - 0.5], [0, 0, 1]]) @ self.rotation
        return torch.from_numpy(np.column_stack([matrix, -matrix @ self.position]))

    def project(self, points: Tensor) -> Tensor:
        """World points ``[..., 3]`` as (u, v, depth), with pixel centres at integers."""
        matrix = self.projection().to(points)
        uw, vw, w = (points @ matrix[:, :3].T + matrix[:, 3]).unbind(-1)
        return torch.stack([uw / w, vw / w, w], dim=-1)

"""CLEVR's scene records, and the camera that they imply."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
from torch import Tensor

from diffpillars.errors import InputError
from diffpillars.files import check_version, read_text, reading
from diffpillars.images import Size
from diffpillars.structures import Camera, Instances, Sample, Scene, SceneObject
from diffpillars.structures.camera import Vector

CLASSES = "cube", "sphere", "cylinder"
FORMAT_VERSION = 1  # of generated data; official files have none
NOMINAL_EYE = (7.4811, -6.5076, 5.3437)
FOCAL_PER_WIDTH = 35 / 32  # a 35 mm lens on a 32 mm sensor
OFFICIAL_SIZE = (480, 320)  # width, height
UNNAMED_SPLIT = "new"  # what CLEVR's generator calls its output unless it is given a split


class ObjectRecord(msgspec.Struct):
    shape: Literal["cube", "sphere", "cylinder"]
    size: str
    material: str
    color: str
    center: tuple[float, float, float] = msgspec.field(name="3d_coords")  # z is the half size
    rotation: float  # official values run to 360, but were rendered as radians
    pixel_coords: tuple[float, float, float] = (0, 0, 0)

    def labelled_box(self) -> SceneObject:
        side = 2 * self.center[2]
        yaw = math.remainder(self.rotation, math.tau) if self.shape == "cube" else 0.0
        return SceneObject(self.shape, 1.0, (*self.center, side, side, side, yaw))


class SceneRecord(msgspec.Struct, omit_defaults=True):
    image_filename: str
    objects: list[ObjectRecord]
    camera: Camera | None = None  # generated data only
    lamps: tuple[Vector, ...] = ()  # generated data only: the positions, ending with the sun
    edit: "SceneRecord | None" = None  # generated data only
    split: str = UNNAMED_SPLIT

    def __post_init__(self) -> None:
        if Path(self.image_filename).name != self.image_filename:
            raise ValueError(f"image_filename must be a bare name, got {self.image_filename!r}")
        kept = [item.shape for item in self.edit.objects] if self.edit else []
        if kept != [item.shape for item in self.objects[: len(kept)]]:
            raise ValueError("an edit must list the first objects of its scene, in the same order")

    def truth(self, camera: Camera) -> Scene:
        return Scene(
            camera, (), tuple(item.labelled_box() for item in self.objects), lamps=self.lamps
        )

    def sample(self, image: Tensor, camera: Camera, **fields: Any) -> Sample:
        return Sample.from_scene(image, self.truth(camera), CLASSES, **fields)

    def instances(self) -> Instances:
        return Instances.from_scene(self.truth(NOMINAL_CAMERA), CLASSES)


class _SceneFile(msgspec.Struct):
    scenes: list[SceneRecord]
    info: Any = None  # an object in CLEVR, and free text in sets derived from it


def camera_at(eye: Sequence[float], width: int, height: int) -> Camera:
    return Camera.look_at(eye, focal=FOCAL_PER_WIDTH * width, width=width, height=height)


NOMINAL_CAMERA = camera_at(NOMINAL_EYE, *OFFICIAL_SIZE)  # before CLEVR's random jitter


def recover_camera(record: SceneRecord, width: int, height: int) -> Camera:
    """Fits the camera's position to the record's `pixel_coords`, for an image of this size."""
    centers = np.array([item.center for item in record.objects])
    seen = np.array([item.pixel_coords for item in record.objects])
    if len(seen) < 2:
        raise InputError(f"{record.image_filename}: recovering a camera needs two objects")
    # A resized copy of the official set keeps the pixel_coords of the original size.
    for size in dict.fromkeys([Size(height, width), Size.from_option(OFFICIAL_SIZE)]):
        eye = np.array(NOMINAL_EYE)
        delta = 1e-6
        for _ in range(30):  # Gauss-Newton, with the Jacobian from forward differences
            eyes = eye + delta * np.eye(4, 3, -1)  # the eye itself, then moved along each axis
            errors = _errors(eyes, centers, seen, size)
            if not np.isfinite(errors).all():
                break
            step = np.linalg.lstsq((errors[1:] - errors[0]).T / delta, errors[0], rcond=None)[0]
            eye -= step
            if np.abs(step).max() < 1e-7:
                break
        if np.abs(errors[0]).max() < 1.5:
            return camera_at(eye.tolist(), size.width, size.height).resized(width, height)
    raise InputError(f"{record.image_filename}: its pixel_coords fit no CLEVR camera")


def _errors(eyes: np.ndarray, centers: np.ndarray, seen: np.ndarray, size: Size) -> np.ndarray:
    """For each of `eyes`, how far the centres' pixels and depths are from those that were `seen`.

    Depths weigh 1,000 times as much, since they are exact and the pixels are rounded.
    """
    x, y, z = eyes.T[..., None]
    focal = FOCAL_PER_WIDTH * size.width
    ground = np.hypot(x, y)
    distance = np.sqrt(x * x + y * y + z * z)
    px, py, pz = centers.T
    depth = distance - (px * x + py * y + pz * z) / distance
    right = (py * x - px * y) / ground
    down = ((px * x + py * y) * z / ground - pz * ground) / distance
    u = focal * right / depth + size.width / 2
    v = focal * down / depth + size.height / 2
    return np.hstack([u - seen[:, 0], v - seen[:, 1], 1000 * (depth - seen[:, 2])])


def scenes_path(root: Path, split: str) -> Path:
    return root / "scenes" / f"CLEVR_{split}_scenes.json"


def read_records(path: Path) -> list[SceneRecord]:
    with reading(path, "CLEVR scenes"):
        content = msgspec.json.decode(read_text(path), type=_SceneFile)
        if isinstance(content.info, dict):
            check_version(content.info.get("format_version", FORMAT_VERSION), FORMAT_VERSION)
        if not content.scenes:
            raise ValueError("it lists no scenes")
    return content.scenes

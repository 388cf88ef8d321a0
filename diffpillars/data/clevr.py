"""Reads CLEVR as it is distributed, as its generator writes it, and as `generate` writes it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import least_squares

from diffpillars.data.fingerprint import fingerprint
from diffpillars.data.samples import Sample, View
from diffpillars.errors import InputError
from diffpillars.files import check_version, read_text, reading
from diffpillars.geometry import Camera, Scene, SceneObject
from diffpillars.geometry.camera import Vector
from diffpillars.images import load_depth, load_image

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


class _SceneFile(msgspec.Struct):
    scenes: list[SceneRecord]
    info: Any = None  # an object in CLEVR, and free text in sets derived from it


def camera_at(eye: Sequence[float], width: int, height: int) -> Camera:
    return Camera.look_at(eye, focal=FOCAL_PER_WIDTH * width, width=width, height=height)


def nominal_camera(width: int, height: int) -> Camera:
    """CLEVR's camera before its jitter. It misplaces objects by up to 19 pixels in 480."""
    return replace(camera_at(NOMINAL_EYE, width, height), nominal=True)


def recover_camera(record: SceneRecord, width: int, height: int) -> Camera:
    """Fits the eye to the record's `pixel_coords`, for an image of this size."""
    centers = torch.tensor([item.center for item in record.objects], dtype=torch.float64)
    seen = np.array([item.pixel_coords for item in record.objects])
    if len(seen) < 2:
        raise InputError(f"{record.image_filename}: recovering a camera needs two objects")

    def residuals(eye: NDArray[np.float64], size: tuple[int, int]) -> NDArray[np.float64]:
        projected = camera_at(eye.tolist(), *size).project(centers).numpy() + np.array(
            [0.5, 0.5, 0]
        )
        return ((projected - seen) * [1, 1, 1000]).ravel()  # u and v are rounded; depth is exact

    # A resized copy of the official set keeps the pixel_coords of the original size.
    for size in dict.fromkeys([(width, height), OFFICIAL_SIZE]):
        fit = least_squares(residuals, NOMINAL_EYE, args=(size,), method="lm")
        if np.abs(fit.fun).max() < 1.5:
            return camera_at(fit.x.tolist(), *size).resized(width, height)
    raise InputError(f"{record.image_filename}: its pixel_coords fit no CLEVR camera")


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


def is_clevr(root: Path, split: str) -> bool:
    return bool(_split_file(root, split)) or any(_generator_files(root))


def _split_file(root: Path, split: str) -> tuple[Path, Path] | None:
    """A split's scenes file and its images' folder, in the official layout or CLEVR-Hans's."""
    if (official := scenes_path(root, split)).exists():
        return official, root / "images" / split
    images, files = root / split / "images", sorted((root / split).glob("[!.]*scenes*.json"))
    if not (files and images.is_dir()):
        return None
    if len(files) > 1:
        raise InputError(f"{files[0]} and {files[1]} both describe {images}: keep one")
    return files[0], images


def _generator_files(root: Path) -> tuple[list[Path], list[Path]]:
    """What CLEVR's generator wrote: a file of its last run's scenes, and a file for each scene."""
    if not any(root.glob("images/*.png")):
        return [], []
    return [*root.glob("CLEVR_scenes.json")], sorted(root.glob("scenes/[!.]*_[0-9]*[0-9].json"))


def _generator_records(root: Path, split: str) -> list[SceneRecord]:
    """The scenes of this split, or all of them if the generator was never given a split."""
    merged, single = _generator_files(root)
    if not (merged or single):
        raise InputError(f"cannot read CLEVR scenes {scenes_path(root, split)}: no such file")
    by_image = {record.image_filename: record for path in merged for record in read_records(path)}
    for path in single:
        if f"{path.stem}.png" not in by_image:
            with reading(path, "CLEVR scene"):
                record = msgspec.json.decode(read_text(path), type=SceneRecord)
            by_image[record.image_filename] = record
    splits = {record.split for record in by_image.values()}
    if split not in splits and splits != {UNNAMED_SPLIT}:
        raise InputError(
            f"{root} has no scene of the split {split}: the splits are {', '.join(sorted(splits))}"
        )
    return [
        by_image[x] for x in sorted(by_image) if split not in splits or by_image[x].split == split
    ]


class Clevr:
    """The labelled images of one split, in any of these layouts under `root`.

    - Official: ``scenes/CLEVR_<split>_scenes.json`` and ``images/<split>/``.
    - CLEVR-Hans's: ``<split>/*scenes*.json`` and ``<split>/images/``.
    - CLEVR's generator's: ``CLEVR_scenes.json`` or ``scenes/<image>.json``, and ``images/``.
    """

    def __init__(self, root: str | Path, split: str, depth: bool = False) -> None:
        """With `depth`, samples carry the depth maps that generated data has."""
        self.root, self.split = Path(root), split
        self.has_depth = depth and (self.root / "depth" / split).is_dir()
        if found := _split_file(self.root, split):
            self.records, images = read_records(found[0]), found[1]
            self._record_paths = [found[0]]
        else:
            self.records, images = _generator_records(self.root, split), self.root / "images"
            self.split = self.records[0].split
            self._record_paths = [path for paths in _generator_files(self.root) for path in paths]
        self.paths = [images / record.image_filename for record in self.records]

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Sample:
        record = self.records[index]
        edits = self.root / "edits" / self.split
        edit = _view(record.edit, edits / record.edit.image_filename) if record.edit else None
        name, view = Path(record.image_filename).stem, self.view(index)
        if self.has_depth:
            path = self.root / "depth" / self.split / f"{name}.npy"
            view = replace(view, depth=load_depth(path, view.truth.camera.size))
        return Sample(name, view, edit)

    def view(self, index: int) -> View:
        return _view(self.records[index], self.paths[index])

    def fingerprint(self) -> str:
        names = [record.edit.image_filename for record in self.records if record.edit]
        edits = [self.root / "edits" / self.split / name for name in names]
        depths = [self.root / "depth" / self.split / f"{path.stem}.npy" for path in self.paths]
        return fingerprint(self._record_paths, self.paths, edits, depths * self.has_depth)

    def objects(self) -> list[SceneObject]:
        return [item.labelled_box() for record in self.records for item in record.objects]

    def objects_by_image(self) -> list[tuple[SceneObject, ...]]:
        return [tuple(item.labelled_box() for item in record.objects) for record in self.records]

    def traceable(self) -> list[SceneRecord]:
        """The records, if they say all that the tracer needs to draw their images again."""
        return self.records if all(record.lamps for record in self.records) else []


def _view(record: SceneRecord, path: Path) -> View:
    image = load_image(path)
    _, height, width = image.shape
    camera = record.camera or recover_camera(record, width, height)
    return View(image, record.truth(camera.resized(width, height)))

"""Reads KITTI's object data as it is distributed, and turns scenes into its result files.

The world is the rectified camera frame with its axes renamed: x forward, y left and z up. Overlaps
in it are exactly the benchmark's.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from diffpillars.data.kitti_files import (
    CLASSES,
    DIFFICULTIES,
    Objects,
    read_matrices,
    read_objects,
)
from diffpillars.data.samples import Sample, View
from diffpillars.data.tables import read_split
from diffpillars.errors import InputError, concerning
from diffpillars.files import files_by_stem, reading
from diffpillars.geometry import Camera, Scene, SceneObject, frames
from diffpillars.geometry.camera import FORWARD_X
from diffpillars.images import load_depth, load_image
from dp_kernels.convert import from_kitti_camera, to_kitti_camera

PARTS = "training", "testing"
IMAGE_SUFFIXES = ".png", ".jpg", ".jpeg"
DEPTH_SOURCES = {"depth_2": ".png", "depth_dense": ".png", "velodyne": ".bin"}  # the first found


@dataclass(frozen=True)
class Calibration:
    path: Path
    projection: np.ndarray  # P2

    @classmethod
    def load(cls, path: Path) -> Self:
        (projection,) = read_matrices(path, P2=(3, 4))
        (fx, skew, _), (shear, fy, _), forward = projection[:, :3].tolist()
        if skew or shear or min(fx, fy) <= 0 or forward != [0, 0, 1]:
            raise InputError(f"{path}: P2 must be a rectified camera's, got {projection.tolist()}")
        return cls(path, projection)

    def camera(self, size: Sequence[int]) -> Camera:
        """For an image of (height, width)."""
        lens: Any = self.projection[:, :3]
        with concerning(self.path):
            eye: Any = -np.linalg.solve(lens, self.projection[:, 3]) @ FORWARD_X
            return Camera(size[1], size[0], lens.diagonal()[:2], lens[:2, 2] + 0.5, eye, FORWARD_X)

    def lidar_depth(self, path: Path, size: tuple[int, int]) -> Tensor:
        """``[H, W]``: the nearest return in each pixel, or 0."""
        rectify, to_camera = read_matrices(self.path, R0_rect=(3, 3), Tr_velo_to_cam=(3, 4))
        with reading(path, "LiDAR scan"):
            if path.stat().st_size % 16:
                raise ValueError("it must hold four float32 values a point")
            points = np.fromfile(path, "<f4").reshape(-1, 4)[:, :3]
        points = points[np.isfinite(points).all(axis=1)]
        points = (points @ to_camera[:, :3].T + to_camera[:, 3]) @ rectify.T
        seen = torch.from_numpy(points @ self.projection[:, :3].T + self.projection[:, 3])
        seen = seen[seen[:, 2] > frames.NEAR]
        (u, v), depths = (seen[:, :2] / seen[:, 2:]).round().long().T, seen[:, 2].float()
        inside = (u >= 0) & (u < size[1]) & (v >= 0) & (v < size[0])
        depth, pixels = torch.zeros(size), (v * size[1] + u)[inside]
        depth.view(-1).scatter_reduce_(0, pixels, depths[inside], "amin", include_self=False)
        return depth


def is_kitti(root: Path) -> bool:
    return any((root / part / "image_2").is_dir() for part in PARTS)


class Kitti:
    """The frames that ``root/ImageSets/<split>.txt`` lists, or all of "training" or "testing".

    Scenes hold the objects of `classes` alone. With `depth`, samples carry what depth there is.
    """

    def __init__(
        self,
        root: str | Path,
        split: str,
        classes: Sequence[str] = (*CLASSES,),
        depth: bool = False,
    ) -> None:
        listing = Path(root, "ImageSets", f"{split}.txt")
        self.folder = Path(root, "testing" if split in ("test", "testing") else "training")
        self.is_labelled = self.folder.name == "training"
        if split not in PARTS and not listing.exists():
            lists = sorted(path.stem for path in listing.parent.glob("*.txt"))
            raise InputError(
                f"there is no list {listing}: the splits are {', '.join([*lists, *PARTS])}"
            )
        images = files_by_stem(self.folder, "image_2", suffixes=IMAGE_SUFFIXES)
        self.frames = read_split(listing) if listing.exists() else list(images)
        self.paths = self._files("image_2", *IMAGE_SUFFIXES)
        self.calibrations = [Calibration.load(path) for path in self._files("calib", ".txt")]
        self.label_paths = self._files("label_2", ".txt") if self.is_labelled else []
        self.labels = read_objects(self.label_paths, scored=False)
        self._classes = {name.lower(): name for name in classes}

        sources = [name for name in DEPTH_SOURCES if depth and (self.folder / name).is_dir()]
        self._depths = self._files(sources[0], DEPTH_SOURCES[sources[0]]) if sources else []

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, index: int) -> Sample:
        view = self.view(index)
        if self._depths:
            path, size = self._depths[index], view.truth.camera.size
            is_scan = path.suffix.lower() == ".bin"
            read = self.calibrations[index].lidar_depth if is_scan else load_depth
            view = replace(view, depth=read(path, size))
        return Sample(self.frames[index], view)

    def view(self, index: int) -> View:
        image, labels = load_image(self.paths[index]), self._labels(index)
        camera = self.calibrations[index].camera(image.shape[1:])
        return View(
            image,
            Scene(camera, (), self._objects(index)),
            outlines=torch.from_numpy(labels.image_boxes).float(),
            obscure=torch.from_numpy(~labels.within(DIFFICULTIES["hard"])),
        )

    def objects(self) -> list[SceneObject]:
        return [item for index in range(len(self.label_paths)) for item in self._objects(index)]

    def _labels(self, index: int) -> Objects:
        labels = self.labels.only(slice(*self.labels.frames.searchsorted([index, index + 1])))
        return labels.only(np.isin(labels.names, list(self._classes)))

    def _objects(self, index: int) -> tuple[SceneObject, ...]:
        labels = self._labels(index)
        boxes = from_kitti_camera(torch.from_numpy(labels.camera_boxes)).tolist()
        with concerning(self.folder / "label_2" / f"{self.frames[index]}.txt"):
            return tuple(
                SceneObject(self._classes[name], 1.0, box)
                for name, box in zip(labels.names, boxes, strict=True)
            )

    def _files(self, name: str, *suffixes: str) -> list[Path]:
        files = files_by_stem(self.folder, name, suffixes=suffixes)
        if missing := [frame for frame in self.frames if frame not in files]:
            raise InputError(
                f"{self.folder / name} has no file for {len(missing)} of the {len(self.frames)} "
                f"frames, such as {missing[0]}{suffixes[0]}"
            )
        return [files[frame] for frame in self.frames]


def as_results(scenes: Sequence[Scene]) -> Objects:
    """Scenes in KITTI's world as its result lines. A 2D box is the outline of its 3D box."""
    rows = []
    for scene in scenes:
        boxes, camera = scene.boxes.double(), scene.camera
        solid = to_kitti_camera(boxes)
        alpha = solid[:, 6] - torch.atan2(solid[:, 3], solid[:, 5])
        columns = (
            torch.full((len(boxes), 2), -1.0),
            ((alpha + torch.pi).remainder(2 * torch.pi) - torch.pi)[:, None],
            frames.outlines(boxes[None], camera.projection()[None], camera.size)[0],
            solid,
            scene.scores[:, None],
        )
        rows.append(torch.cat(columns, dim=1).numpy())
    return Objects(
        np.repeat(np.arange(len(scenes)), [len(scene.objects) for scene in scenes]),
        np.array([label.lower() for scene in scenes for label in scene.labels], dtype=object),
        np.concatenate(rows),
    )

"""Reads KITTI's object data as it is distributed, and turns scenes into its result files.

The world is the rectified camera frame with its axes renamed: x forward, y left and z up. Overlaps
in it are exactly the benchmark's.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from diffpillars.data.fingerprint import fingerprint
from diffpillars.data.kitti_calibration import Calibration
from diffpillars.data.kitti_files import (
    CLASSES,
    DIFFICULTIES,
    MAX_OCCLUSION,
    Objects,
    class_key,
    make_objects,
    read_objects,
)
from diffpillars.data.samples import Sample, View
from diffpillars.data.tables import read_split
from diffpillars.errors import InputError, concerning
from diffpillars.files import files_by_stem
from diffpillars.geometry import Scene, SceneObject, frames
from diffpillars.images import load_depth, load_image
from dp_kernels.convert import from_kitti_camera, to_kitti_camera

IMAGE_SUFFIXES = ".png", ".jpg", ".jpeg"
DEPTH_SOURCES = {"depth_2": ".png", "depth_dense": ".png", "velodyne": ".bin"}  # the first found


def is_kitti(root: Path) -> bool:
    return bool(_image_folders(root))


def _image_folders(root: Path) -> list[str]:
    """The names of the folders in `root` that hold an image_2, such as "training"."""
    return sorted(path.parent.name for path in root.glob("*/image_2") if path.is_dir())


def _locate(root: Path, split: str) -> tuple[Path, Path | None]:
    """The folder that holds a split's image_2, and the list of its frames if there is one."""
    listing, folders = root / "ImageSets" / f"{split}.txt", _image_folders(root)
    if listing.exists():
        usual = "testing" if split in ("test", "testing") else "training"
        return root / (split if split in folders else usual), listing
    if split in folders:
        return root / split, None
    splits = [*sorted(path.stem for path in listing.parent.glob("*.txt")), *folders]
    raise InputError(
        f"there is no list {listing}, and no folder {root / split} that holds image_2 (as in "
        f"KITTI's training, testing): the splits are {', '.join(dict.fromkeys(splits)) or 'none'}"
    )


class Kitti:
    """The frames that ``root/ImageSets/<split>.txt`` lists, or all of ``root/<split>/image_2``.

    Scenes hold the objects of `classes` that have a 3D box. With `depth`, samples carry what depth
    there is.
    """

    def __init__(
        self,
        root: str | Path,
        split: str,
        classes: Sequence[str] = (*CLASSES,),
        depth: bool = False,
    ) -> None:
        self.folder, listing = _locate(Path(root), split)
        self.is_labelled = any(self.folder.glob("label_2/[!.]*"))
        images = files_by_stem(self.folder, "image_2", suffixes=IMAGE_SUFFIXES)
        self.frames = read_split(listing) if listing else list(images)
        self.paths = self._files("image_2", *IMAGE_SUFFIXES)
        self._calibration_paths = self._files("calib", ".txt")
        self.calibrations = [Calibration.load(path) for path in self._calibration_paths]
        self.label_paths = self._files("label_2", ".txt") if self.is_labelled else []
        self.labels = read_objects(self.label_paths, scored=False)

        self._classes = {class_key(name): name for name in classes}
        self._is_chosen = np.isin(self.labels.names, list(self._classes))
        self._kept = self.labels.only(self._is_chosen & self.labels.has_3d_box)
        self._has_2d_box = self._kept.has_2d_box
        self._is_beyond_hard = _beyond_hard(self._kept)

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
        image, rows = load_image(self.paths[index]), self._rows(index)
        camera, objects = self.calibrations[index].camera(image.shape[1:]), self._objects(index)
        with concerning(self.paths[index]):
            scene = Scene(camera, (), objects)
        outlines = torch.from_numpy(self._kept.image_boxes[rows]).float()
        if not (is_real := torch.tensor(self._has_2d_box[rows])).all():
            drawn = frames.outlines(scene.boxes[None], camera.projection()[None], camera.size)[0]
            outlines = outlines.where(is_real[:, None], drawn)
        return View(
            image, scene, outlines=outlines, obscure=torch.tensor(self._is_beyond_hard[rows])
        )

    def fingerprint(self) -> str:
        return fingerprint([*self.label_paths, *self._calibration_paths], self.paths, self._depths)

    def objects(self) -> list[SceneObject]:
        return [item for objects in self.objects_by_image() for item in objects]

    def objects_by_image(self) -> list[tuple[SceneObject, ...]]:
        return [self._objects(index) for index in range(len(self))]

    @property
    def other_classes(self) -> Objects:
        """The labels that scenes leave out because their class was not asked for."""
        return self.labels.only(~self._is_chosen)

    @property
    def without_3d_box(self) -> Objects:
        """The labels of the chosen classes that scenes leave out because they have no 3D box."""
        return self.labels.only(self._is_chosen & ~self.labels.has_3d_box)

    @property
    def beyond_hard(self) -> Objects:
        """The labels that views mark as `obscure`."""
        return self._kept.only(self._is_beyond_hard)

    def _rows(self, index: int) -> slice:
        """Where a frame's objects lie among the kept labels."""
        index = range(len(self))[index]
        return slice(*self._kept.frames.searchsorted([index, index + 1]))

    def _objects(self, index: int) -> tuple[SceneObject, ...]:
        labels = self._kept.only(self._rows(index))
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


def _beyond_hard(labels: Objects) -> np.ndarray:
    """Which labels of KITTI's three classes are too small, hidden or cut off for its benchmark.

    None are if truncation or occlusion holds something else, such as track ids.
    """
    has_levels = (labels.column("truncation") <= 1) & (labels.column("occlusion") <= MAX_OCCLUSION)
    is_rated = np.isin(labels.names, [class_key(name) for name in CLASSES]) & labels.has_2d_box
    return is_rated & has_levels.all() & ~labels.within(DIFFICULTIES["hard"])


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
    return make_objects(
        np.repeat(np.arange(len(scenes)), [len(scene.objects) for scene in scenes]),
        [label for scene in scenes for label in scene.labels],
        np.concatenate(rows),
    )

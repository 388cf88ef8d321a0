"""Reads KITTI's object data as it is distributed.

The world is the rectified camera frame with its axes renamed: x forward, y left and z up. Overlaps
in it are exactly the benchmark's.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
import torch

from diffpillars.datasets.base import DetectionDataset, EvaluationOptions, split_name
from diffpillars.datasets.fingerprint import fingerprint
from diffpillars.datasets.kitti.calibration import WAYMO, Calibration
from diffpillars.datasets.kitti.checks import check_camera_frame
from diffpillars.datasets.kitti.evaluation import RESULT_FILES, KittiEvaluator
from diffpillars.datasets.kitti.labels import (
    CLASSES,
    DIFFICULTIES,
    MAX_OCCLUSION,
    KittiObjects,
    class_key,
    read_objects,
)
from diffpillars.datasets.text_rows import read_split
from diffpillars.errors import InputError, error_context, with_value
from diffpillars.files import files_by_stem
from diffpillars.images import Size, load_depth, load_image
from diffpillars.runtime.console import log
from diffpillars.structures import Instances, Predictor, Sample
from diffpillars.structures.geometry import project_boxes
from dp_kernels.convert import from_kitti_camera

IMAGE_SUFFIXES = ".png", ".jpg", ".jpeg"
DEPTH_SOURCES = {"depth_2": ".png", "depth_dense": ".png", "velodyne": ".bin"}  # the first found


def _image_folders(root: Path) -> list[str]:
    """The names of the folders in `root` that hold an image_2, such as "training"."""
    return sorted(path.parent.name for path in root.glob("*/image_2") if path.is_dir())


def _tracking_folders(root: Path) -> list[Path]:
    return [*root.glob("*/label_02"), *root.glob("label_02")]


def _waymo_folders(root: Path) -> list[Path]:
    """The front camera's images, where mmdetection3d's and DEVIANT's converters put them."""
    folders = [*root.glob("*/image_0"), *root.glob("*/image")]
    return [folder for folder in folders if folder.with_name("calib").is_dir()]


def _locate(root: Path, split: str) -> tuple[Path, Path | None]:
    """The folder that holds a split's image_2, and the list of its frames if there is one."""
    listing = root / "ImageSets" / f"{split}.txt"
    folders = _image_folders(root)
    if not folders and (tracking := _tracking_folders(root)):
        raise InputError(
            f"{tracking[0]} holds KITTI's tracking labels, one file a sequence. Only the object "
            "layout is read: <split>/image_2, calib and label_2, each with one file a frame"
        )
    if not folders and (waymo := _waymo_folders(root)):
        raise InputError(
            f"{waymo[0]} has no image_2 beside it, as in the layouts that Waymo's data is "
            f"converted to. {WAYMO}"
        )
    if not folders and (root / "image_2").is_dir():
        name = root.resolve().name
        raise InputError(
            f"{root} is a part of KITTI: give the folder that holds {name}/image_2, "
            f"with {with_value('--split', name)} or the name of a list in its ImageSets"
        )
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


class Kitti(DetectionDataset):
    """The frames that ``root/ImageSets/<split>.txt`` lists, or all of ``root/<split>/image_2``.

    Samples hold the objects of `classes` that have a 3D box. Those beyond the hard difficulty are
    marked `ignore`. With `depth`, samples carry depth maps or projected LiDAR, if there are any.
    """

    result_files = RESULT_FILES
    is_static = True
    evaluation_options = (*DetectionDataset.evaluation_options, "classes", "iou", "all_objects")

    def __init__(
        self,
        root: str | Path,
        split: str,
        classes: Sequence[str] = (*CLASSES,),
        depth: bool = False,
    ) -> None:
        self.folder, listing = _locate(Path(root), split)
        self.name = split_name(root, split)
        self.classes = tuple(classes)
        self.is_labelled = any(self.folder.glob("label_2/[!.]*"))
        images = files_by_stem(self.folder, "image_2", suffixes=IMAGE_SUFFIXES)
        self.frames = read_split(listing) if listing else list(images)
        self.paths = self._files("image_2", *IMAGE_SUFFIXES)
        self._calibration_paths = self._files("calib", ".txt")
        self.calibrations = [Calibration.load(path) for path in self._calibration_paths]
        self.label_paths = self._files("label_2", ".txt") if self.is_labelled else []
        self.labels = read_objects(self.label_paths, scored=False)
        check_camera_frame(self.labels, f"labels in {self.folder}")
        self._has_noted_center = False

        keys = [class_key(name) for name in classes]
        self._is_chosen = np.isin(self.labels.names, keys)
        kept = self.labels.only(self._is_chosen & self.labels.has_3d_box)
        self._kept = kept
        self._instances = Instances(  # of all frames together
            from_kitti_camera(torch.from_numpy(kept.camera_boxes)),
            torch.tensor([keys.index(name) for name in kept.names], dtype=torch.int64),
            boxes_2d=torch.from_numpy(kept.image_boxes).float(),
            ignore=torch.from_numpy(_beyond_hard(kept)),
        )
        sources = [name for name in DEPTH_SOURCES if depth and (self.folder / name).is_dir()]
        self._depths = self._files(sources[0], DEPTH_SOURCES[sources[0]]) if sources else []

    @classmethod
    def recognizes(cls, root: Path, split: str) -> bool:
        """Whether the folder has KITTI's layout, or a similar one of which opening it says more."""
        folders = _image_folders(root) or _tracking_folders(root) or _waymo_folders(root)
        return bool(folders) or (root / "image_2").is_dir()

    @classmethod
    def open(cls, root: Path, split: str, classes: Sequence[str], depth: bool) -> Self:
        return cls(root, split, classes or [*CLASSES], depth)

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, index: int) -> Sample:
        sample = self.read(index)
        if not self._depths:
            return sample
        is_scan = self._depths[index].suffix.lower() == ".bin"
        read = self.calibrations[index].lidar_depth if is_scan else load_depth
        return replace(sample, depth=read(self._depths[index], sample.camera.size))

    def read(self, index: int) -> Sample:
        image = load_image(self.paths[index])
        rows = self._rows(index)
        camera = self.calibrations[index].camera(Size.of(image))
        objects = self._objects(index)
        if not self._has_noted_center and (note := camera.off_center_note()):
            self._has_noted_center = True
            log(f"{self.paths[index]}: {note}")
        is_real = torch.tensor(self._kept.has_2d_box[rows])
        if not is_real.all():  # a placeholder gives way to the 3D box's outline
            drawn = project_boxes(
                objects.boxes[None].float(), camera.projection()[None], camera.size
            )
            objects = replace(objects, boxes_2d=objects.boxes_2d.where(is_real[:, None], drawn[0]))
        return Sample(image, camera, objects, self.classes)

    def annotations(self) -> list[Instances]:
        return [self._objects(index) for index in range(len(self))]

    def label_summary(self) -> str:
        return self.labels.summary()

    def source_files(self) -> list[Path]:
        return [*self.paths, *self.label_paths, *self._calibration_paths, *self._depths]

    def fingerprint(self) -> str:
        return fingerprint([*self.label_paths, *self._calibration_paths], self.paths, self._depths)

    def check_training(self, model: Predictor) -> Iterator[str]:
        others = self.labels.only(~self._is_chosen)
        only_2d = self.labels.only(self._is_chosen & ~self.labels.has_3d_box)
        if model.classes and not self._instances.count:
            raise InputError(self._why_no_objects(others, only_2d))
        yield from super().check_training(model)
        if others.counts():
            reason = "which are not among the model's classes: --classes chooses them"
            yield f"Not learned: {others.summary()}, {reason}."
        if only_2d.counts():
            yield f"Not learned: {only_2d.summary()}, which have no 3D box."

    def evaluator(self, model: Predictor, options: EvaluationOptions) -> KittiEvaluator:
        self.check_options(options)
        if not self.is_labelled:
            raise InputError(
                f"{self.folder} has no labels in label_2, as KITTI's test frames have none: "
                "`detect` writes result files for them"
            )
        return KittiEvaluator(self.labels, model, options)

    def _why_no_objects(self, others: KittiObjects, only_2d: KittiObjects) -> str:
        if names := ", ".join(only_2d.counts()):
            return f"{self.name} has only 2D boxes for {names}, and the model needs 3D"
        absent = f"{self.name} has no label of the model's classes, {', '.join(self.classes)}"
        if others.counts():
            option = with_value("--classes", [*others.counts()])
            return f"{absent}. It has {others.summary()}: to learn those, pass {option}"
        return f"{absent}, nor any other in {self.folder / 'label_2'}"

    def _rows(self, index: int) -> slice:
        """Where a frame's objects lie among the kept labels."""
        index = range(len(self))[index]  # checked, and counted from 0
        start, stop = self._kept.frames.searchsorted([index, index + 1])
        return slice(start, stop)

    def _objects(self, index: int) -> Instances:
        objects = self._instances.select(self._rows(index)).map(torch.clone)
        with error_context(self.folder / "label_2" / f"{self.frames[index]}.txt"):
            objects.scene_objects(self.classes)  # which refuses absurd values
        return objects

    def _files(self, name: str, *suffixes: str) -> list[Path]:
        files = files_by_stem(self.folder, name, suffixes=suffixes)
        if missing := [frame for frame in self.frames if frame not in files]:
            raise InputError(
                f"{self.folder / name} has no file for {len(missing)} of the {len(self.frames)} "
                f"frames, such as {missing[0]}{suffixes[0]}"
            )
        return [files[frame] for frame in self.frames]


def _beyond_hard(labels: KittiObjects) -> np.ndarray:
    """Which labels of KITTI's three classes are too small, hidden or cut off for its benchmark.

    None are if truncation or occlusion holds something else, such as track ids.
    """
    has_levels = (labels.column("truncation") <= 1) & (labels.column("occlusion") <= MAX_OCCLUSION)
    is_rated = np.isin(labels.names, [class_key(name) for name in CLASSES]) & labels.has_2d_box
    return is_rated & has_levels.all() & ~labels.within(DIFFICULTIES["hard"])

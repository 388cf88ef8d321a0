"""Reads the cars of Pascal3D+, in the layout of its release 1.1."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from diffpillars.datasets.apollo.base import IMAGE_SUFFIXES, CarDataset, image_paths
from diffpillars.datasets.apollo.evaluation import A3dpEvaluator, skipped_text
from diffpillars.datasets.base import EvaluationOptions, split_name
from diffpillars.datasets.fingerprint import fingerprint
from diffpillars.datasets.landmarks import Landmarks
from diffpillars.datasets.pascal3d import mat_files
from diffpillars.datasets.pascal3d.mat_files import Car
from diffpillars.datasets.pascal3d.templates import make_templates
from diffpillars.datasets.pascal3d.viewpoint import FIRST_PIXEL
from diffpillars.datasets.text_rows import read_split
from diffpillars.errors import InputError, require_among
from diffpillars.files import files_by_stem
from diffpillars.images import Size, load_image
from diffpillars.runtime.console import progress_bar
from diffpillars.structures import Camera, Instances, Prediction, Predictor, Sample
from diffpillars.structures.meshes import Mesh

CAD_FILE = "CAD/car.mat"
VOC_LISTS = "PASCAL/VOCdevkit/VOC2012/ImageSets/Main"
LISTS = {  # the source of each list's images, and its file
    "imagenet_train": ("car_imagenet", "Image_sets/car_imagenet_train.txt"),
    "imagenet_val": ("car_imagenet", "Image_sets/car_imagenet_val.txt"),
    "pascal_train": ("car_pascal", f"{VOC_LISTS}/car_train.txt"),
    "pascal_val": ("car_pascal", f"{VOC_LISTS}/car_val.txt"),
}
SPLITS = {  # each split's lists
    "train": ("imagenet_train", "imagenet_val", "pascal_train"),
    "val": ("pascal_val",),
    **{name: (name,) for name in LISTS},
}
NO_VIEWPOINT = "cars with no fitted viewpoint"
NOT_WHOLE = "cars that are occluded or truncated"
NO_CAR = "images with no other car"
SKIPPED_IOU = 0.5  # a detection that overlaps a skipped car by more is dropped


class _Frame(NamedTuple):
    annotation: Path
    camera: Camera
    cars: Instances
    skipped: Tensor  # [M, 4]: the 2D boxes of the cars that are not among `cars`


class Pascal3D(CarDataset):
    """The images and cars of one split.

    "train" joins both ImageNet lists and VOC's training list. "val" is VOC's validation list,
    without its occluded and truncated cars. Each of the four lists is also a split of its own.

    Cars with no fitted viewpoint are skipped, and so are images that are left without a car.
    `skipped` counts them by reason.

    A skipped car is background in training, and a detection that fits it is dropped. The four lists
    are "imagenet_train", "imagenet_val", "pascal_train" and "pascal_val". The files are:

        Annotations/car_{imagenet,pascal}/<id>.mat
        Images/car_imagenet/<id>.JPEG
        Images/car_pascal/<id>.jpg
        CAD/car.mat
        Image_sets/car_imagenet_{train,val}.txt
        PASCAL/VOCdevkit/VOC2012/ImageSets/Main/car_{train,val}.txt

    A MAT-file is parsed as plain arrays, so reading it runs no code, and MATLAB's format 7.3 is not
    read. Pixels are taken to count from 1, which is unverified. A car has twelve keypoints, of
    which only those with the status "visible" are learned.
    """

    keypoint_flip = mat_files.KEYPOINT_FLIP

    def __init__(self, root: str | Path, split: str) -> None:
        require_among("Pascal3D+'s --split", [split], SPLITS)
        self.root = Path(root)
        self.name = split_name(root, split)
        self.skipped = Counter[str]()
        listed = {path: image for name in SPLITS[split] for path, image in self._listed(name)}
        frames = [
            self._frame(path, only_whole=split == "val")
            for path in progress_bar([*listed], "read", "file", leave=False)
        ]
        self._frames = [frame for frame in frames if frame.cars.count]
        self.paths = [listed[frame.annotation] for frame in self._frames]
        self.skipped += Counter({NO_CAR: len(frames) - len(self._frames)})
        if not self._frames:
            raise InputError(
                f"{self.name} has no car that can be used, only {skipped_text(self.skipped)}"
            )

    @classmethod
    def recognizes(cls, root: Path, split: str) -> bool:
        return any((root / "Annotations" / source).is_dir() for source, _ in LISTS.values())

    def __len__(self) -> int:
        return len(self._frames)

    def __getitem__(self, index: int) -> Sample:
        """A sample. If its image was resized after it was labelled, the labels follow it."""
        image = load_image(self.paths[index])
        annotation, camera, cars, _ = self._frames[index]
        size = Size.of(image)
        height, width = size
        if abs(width / height * camera.height / camera.width - 1) > 0.02:
            raise InputError(
                f"{self.paths[index]} is {width} x {height}, and {annotation} labels an image of "
                f"{camera.width} x {camera.height}"
            )
        cars = cars.resized(camera.size, size)
        return self._sample(image, camera.with_size(size), cars)

    @property
    def templates(self) -> Mesh:  # type: ignore[override]
        return self._remeshed[0]

    def landmarks(self) -> Landmarks:
        return Landmarks(self._remeshed[1], mat_files.WHEELS)

    def annotations(self) -> list[Instances]:
        return [frame.cars for frame in self._frames]

    def source_files(self) -> list[Path]:
        return [*self.paths, *(frame.annotation for frame in self._frames)]

    def fingerprint(self) -> str:
        labels = [self.root / CAD_FILE, *(frame.annotation for frame in self._frames)]
        return fingerprint(labels, self.paths)

    def check_training(self, model: Predictor) -> Iterator[str]:
        yield from super().check_training(model)
        if self.skipped:
            yield f"Not learned: {skipped_text(self.skipped)}."

    def evaluator(self, model: Predictor, options: EvaluationOptions) -> A3dpEvaluator:
        evaluator = super().evaluator(model, options)
        evaluator.skipped = dict(self.skipped)
        return evaluator

    def postprocess(self, index: int, prediction: Prediction) -> Prediction:
        """Drops each detection that fits a skipped car's 2D box, and no other car's as well."""
        from torchvision.ops import box_iou  # slow to import

        _, camera, cars, skipped = self._frames[index]
        found = prediction.instances.resized(prediction.scene.camera.size, camera.size).boxes_2d
        if found is None or not len(skipped):
            return prediction
        skipped_iou = box_iou(found, skipped).amax(dim=1)
        used_iou = box_iou(found, cars.boxes_2d).amax(dim=1)
        is_dropped = skipped_iou > used_iou.clamp(min=SKIPPED_IOU)
        return prediction.select(~is_dropped)

    @cached_property
    def _remeshed(self) -> tuple[Mesh, Tensor]:
        models = mat_files.read_cad_models(self.root / CAD_FILE)
        for frame in self._frames:
            last = int(frame.cars.ids.max()) + 1
            if last > len(models):
                raise InputError(
                    f"{frame.annotation} has the cad_index {last}, and {self.root / CAD_FILE} "
                    f"holds {len(models)} models"
                )
        return make_templates(models)

    def _listed(self, name: str) -> Iterator[tuple[Path, Path]]:
        """The annotation file and the image of each frame in one list."""
        source, file = LISTS[name]
        frames = read_split(self.root / file, flagged=source == "car_pascal")
        folder = self.root / "Images" / source
        images = files_by_stem(folder, "", suffixes=IMAGE_SUFFIXES)
        annotations = (self.root / "Annotations" / source / f"{frame}.mat" for frame in frames)
        return zip(annotations, image_paths(folder, frames, images), strict=True)

    def _frame(self, path: Path, only_whole: bool) -> _Frame:
        camera, cars = mat_files.read_annotation(path)
        used: list[Car] = []
        others: list[Car] = []
        poses = []
        for car in cars:
            if car.viewpoint and (car.is_whole or not only_whole):
                used.append(car)
                poses.append(car.viewpoint.pose(camera))
            else:
                others.append(car)
                self.skipped[NOT_WHOLE if car.viewpoint else NO_VIEWPOINT] += 1
        points = torch.tensor([car.keypoints for car in used]).view(-1, len(self.keypoint_flip), 3)
        points[..., :2] -= FIRST_PIXEL * points[..., 2:]  # hidden ones stay at 0
        ids = torch.tensor([car.model for car in used], dtype=torch.int64)
        labels = Instances.from_poses(
            torch.tensor(poses).view(-1, 6), ids, boxes_2d=_boxes(used), keypoints=points
        )
        return _Frame(path, camera, labels, _boxes(others))


def _boxes(cars: list[Car]) -> Tensor:
    return torch.tensor([car.box for car in cars]).view(-1, 4) - FIRST_PIXEL

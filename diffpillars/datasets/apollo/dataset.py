"""Reads ApolloCar3D, in its official layout or in GSNet's COCO form."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from diffpillars.datasets.apollo.base import IMAGE_SUFFIXES, CarDataset, image_paths
from diffpillars.datasets.apollo.evaluation import A3dpEvaluator
from diffpillars.datasets.apollo.labels import KEYPOINTS, read_coco, read_keypoints, read_poses
from diffpillars.datasets.apollo.mesh_files import MODELS_FOLDER, TEMPLATES_FOLDER, read_templates
from diffpillars.datasets.base import EvaluationOptions, split_name
from diffpillars.datasets.fingerprint import fingerprint
from diffpillars.datasets.text_rows import read_split
from diffpillars.errors import InputError, error_context
from diffpillars.files import files_by_stem
from diffpillars.images import Size, load_image
from diffpillars.structures import Camera, Instances, Prediction, Predictor, Sample
from diffpillars.structures.camera import FORWARD_X
from diffpillars.structures.meshes import Mesh, apply_poses, project_meshes

# Camera 5, which the toolkit and BAAM take for every image.
CAMERA = Camera(
    3384, 2710, (2304.547866, 2305.875668), (1686.737876, 1355.484864), (0, 0, 0), FORWARD_X
)
LISTS = {"train": "train-list.txt", "val": "validation-list.txt"}
MAX_DEPTH = 300  # metres. As in BAAM, cars that are further away are not trained on
NO_CARS = Instances.from_poses(torch.zeros(0, 6), torch.zeros(0, dtype=torch.int64))


def _coco_path(root: Path, split: str) -> Path | None:
    names = (
        folder / f"apollo_{split}.json{end}"
        for folder in (root / "annotations", root)
        for end in ("", ".gz")
    )
    return next((path for path in names if path.exists()), None)


def _splits(root: Path) -> list[str]:
    folders = [path for path in root.glob("[!.]*") if path.is_dir()]
    names = {x.name for x in folders if (x / "images").is_dir() or _coco_path(root, x.name)}
    names |= {name for name, file in LISTS.items() if (root / "train/split" / file).exists()}
    return sorted(names)


def apollo_camera(size: Size) -> Camera:
    """ApolloCar3D's camera for an image of this size, which may have been resized."""
    height, width = size
    if abs(height / width * CAMERA.width / CAMERA.height - 1) > 0.01:
        raise InputError(
            f"an image of {width} x {height} is not ApolloCar3D's, so it needs a camera"
        )
    return CAMERA.with_size(size)


class Apollo(CarDataset):
    """The images and cars of one split of ApolloCar3D.

    The official "train" folder holds the splits "train" and "val". "test" has no labels.
    """

    def __init__(self, root: str | Path, split: str) -> None:
        self.root = Path(root)
        coco = _coco_path(Path(root), split)
        self.name = split_name(root, split)
        is_listed = split in LISTS and (self.root / "train/split" / LISTS[split]).exists()
        own = self.root / split
        self.folder = self.root / "train" if is_listed and not own.is_dir() else own
        if not self.folder.is_dir():
            splits = ", ".join(_splits(self.root)) or "none"
            raise InputError(f"{root} has no split {split}: the splits are {splits}")
        images = files_by_stem(self.folder, "images", "", suffixes=IMAGE_SUFFIXES)
        self._labels: dict[str, Instances] = {}
        self._camera: Camera | None = None
        self._is_coco = coco is not None
        self._label_paths = [coco] if coco else []
        if coco:
            self._labels, self._camera = read_coco(coco)
            self.frames = list(self._labels)
        elif is_listed and self.folder.name == "train":
            self.frames = read_split(self.folder / "split" / LISTS[split])
        else:
            self.frames = list(images)
        self.paths = image_paths(self.folder, self.frames, images)
        self.is_labelled = self._is_coco or (self.folder / "car_poses").is_dir()
        if self.is_labelled and not coco:
            paths = {frame: self.folder / "car_poses" / f"{frame}.json" for frame in self.frames}
            self._label_paths = list(paths.values())
            self._labels = {f: read_poses(path, scored=False) for f, path in paths.items()}

    @classmethod
    def recognizes(cls, root: Path, split: str) -> bool:
        has_poses = any(poses.with_name("images").is_dir() for poses in root.glob("*/car_poses"))
        return has_poses or bool(_coco_path(root, split)) or (root / MODELS_FOLDER).is_dir()

    def __len__(self) -> int:
        return len(self.frames)

    @cached_property
    def templates(self) -> Mesh:  # type: ignore[override]
        folder = self.root / TEMPLATES_FOLDER
        if not folder.is_dir():
            raise InputError(f"{folder} is missing: unpack GSNet's meshes of one topology there")
        templates = read_templates(folder)
        for frame, cars in self._labels.items():
            if (cars.ids >= len(templates.vertices)).any():
                raise InputError(
                    f"{frame} has the car_id {int(cars.ids.max())}, for which {folder} has no mesh"
                )
        return templates

    def __getitem__(self, index: int) -> Sample:
        """A sample for training, with each car's 2D box and keypoints in the image's own pixels."""
        sample = self.read(index)
        full = self._camera or CAMERA
        if not self.is_labelled:
            raise InputError(f"{self.folder} has no car_poses to learn from")
        cars = sample.instances
        if not self._is_coco:
            boxes_2d = project_meshes(
                apply_poses(self.templates.vertices[cars.ids], cars.poses), full
            )
            keypoints = self._keypoints(self.frames[index], boxes_2d)
            cars = replace(cars, boxes_2d=boxes_2d, keypoints=keypoints)
        cars = cars.select(cars.poses[:, 5] <= MAX_DEPTH).resized(full.size, sample.camera.size)
        return replace(sample, instances=cars)

    def read(self, index: int) -> Sample:
        """A sample with the labels as their file has them, in the full-size image's pixels."""
        image = load_image(self.paths[index])
        with error_context(self.paths[index]):
            size = Size.of(image)
            camera = self._camera.with_size(size) if self._camera else apollo_camera(size)
        return self._sample(image, camera, self._labels.get(self.frames[index], NO_CARS))

    def annotations(self) -> list[Instances]:
        return list(self._labels.values())

    def source_files(self) -> list[Path]:
        """The images and labels, with the official pose files even if the COCO form is read."""
        others = (self.folder.glob(f"{name}/*") for name in ("car_poses", "ignore_mask"))
        return [*self.paths, *self._label_paths, *chain(*others)]

    def fingerprint(self) -> str:
        keypoints = [
            x for f in self.frames for x in sorted(self.folder.glob(f"keypoints/{f}/[!.]*"))
        ]
        templates = sorted((self.root / TEMPLATES_FOLDER).glob("[!.]*"))
        return fingerprint(self._label_paths, self.paths, keypoints, templates)

    def check_training(self, model: Predictor) -> Iterator[str]:
        yield from super().check_training(model)
        if far := sum(int((cars.poses[:, 5] > MAX_DEPTH).sum()) for cars in self.annotations()):
            yield f"Not learned: {far} cars that are over {MAX_DEPTH} m away."

    def evaluator(self, model: Predictor, options: EvaluationOptions) -> A3dpEvaluator:
        if not self.is_labelled:
            raise InputError("these frames have no labels: `detect` writes their result files")
        return super().evaluator(model, options)

    def postprocess(self, index: int, prediction: Prediction) -> Prediction:
        """Drops the cars that are centred on the frame's mask of unlabelled cars."""
        paths = (self.folder / "ignore_mask" / f"{self.frames[index]}{x}" for x in IMAGE_SUFFIXES)
        path = next(filter(Path.exists, paths), None)
        poses = prediction.instances.poses
        if path is None or poses is None:
            return prediction
        mask = load_image(path)[0] > 0.5
        camera = prediction.scene.camera.with_size(Size.of(mask))
        centers = project_meshes(poses[:, None, 3:], camera)  # as meshes of one vertex
        columns, rows = centers[:, :2].round().long().T
        return prediction.select(~mask[rows, columns])

    def _keypoints(self, frame: str, boxes_2d: Tensor) -> Tensor:
        """Each car's keypoints. A file names no car, so it goes to the 2D box that fits it best."""
        from scipy.optimize import linear_sum_assignment  # slow to import

        folder = self.folder / "keypoints"
        if not folder.is_dir():
            raise InputError(f"{folder} is missing, and training needs keypoints")
        files = sorted((folder / frame).glob("[!.]*.[tT][xX][tT]"))
        sets = [points for points in map(read_keypoints, files) if points[:, 2].any()]
        inside = torch.zeros(len(sets), len(boxes_2d))  # the share of a file's points in a box
        fit = torch.zeros_like(inside)  # 1 if their own box is that box
        first, last = boxes_2d.chunk(2, dim=1)
        for i, points in enumerate(sets):
            seen = points[points[:, 2] > 0, None, :2]
            inside[i] = ((seen >= first) & (seen <= last)).all(dim=2).float().mean(dim=0)
            gaps = (seen.amin(dim=0) - first).abs() + (seen.amax(dim=0) - last).abs()
            fit[i] = 1 / (1 + (gaps / (last - first + 1)).sum(dim=1))
        keypoints = torch.zeros(len(boxes_2d), KEYPOINTS, 3)
        for i, car in zip(*linear_sum_assignment(inside * fit, maximize=True), strict=True):
            if inside[i, car] >= 0.5:
                keypoints[car] = sets[i]
        return keypoints

"""Reads ApolloCar3D in its official layout or in GSNet's COCO form, and writes streets in both."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from tqdm import trange

from diffpillars.data import apollo_files, meshes
from diffpillars.data.fingerprint import fingerprint
from diffpillars.data.samples import Sample, View
from diffpillars.data.streets import Streets
from diffpillars.data.tables import read_split
from diffpillars.errors import InputError, concerning
from diffpillars.files import files_by_stem
from diffpillars.geometry import Camera, Scene
from diffpillars.geometry.camera import FORWARD_X
from diffpillars.geometry.cars import KEYPOINTS, Cars, Mesh, bounds, posed
from diffpillars.images import load_image, save_image
from diffpillars.staging import staging

# Camera 5, which the toolkit and BAAM take for every image.
CAMERA = Camera(
    3384, 2710, (2304.547866, 2305.875668), (1686.737876, 1355.484864), (0, 0, 0), FORWARD_X
)
IMAGE_SUFFIXES = ".jpg", ".jpeg", ".png"
LISTS = {"train": "train-list.txt", "val": "validation-list.txt"}
FARTHEST = 300  # metres. BAAM does not train on cars beyond
ONLY_BAAM = "BAAM needs data in ApolloCar3D's layout, and no other model can use that"


def _coco_path(root: Path, split: str) -> Path | None:
    names = (
        folder / f"apollo_{split}.json{end}"
        for folder in (root / "annotations", root)
        for end in ("", ".gz")
    )
    return next((path for path in names if path.exists()), None)


def is_apollo(root: Path, split: str) -> bool:
    has_poses = any(poses.with_name("images").is_dir() for poses in root.glob("*/car_poses"))
    return has_poses or bool(_coco_path(root, split)) or (root / meshes.MODELS_FOLDER).is_dir()


def apollo_camera(size: tuple[int, ...]) -> Camera:
    """For an image of (height, width), which may have been shrunk."""
    if abs(size[0] / size[1] * CAMERA.width / CAMERA.height - 1) > 0.01:
        raise InputError(
            f"an image of {size[1]} x {size[0]} is not ApolloCar3D's, so it needs a camera"
        )
    return CAMERA.resized(size[1], size[0])


class Apollo:
    """A split's images and cars. Labels are in the pixels of the full-size image.

    The official "train" folder holds the splits "train" and "val". "test" has no labels.
    """

    def __init__(self, root: str | Path, split: str) -> None:
        self.root, coco = Path(root), _coco_path(Path(root), split)
        is_listed = split in LISTS and (self.root / "train/split" / LISTS[split]).exists()
        own = self.root / split
        self.folder = self.root / "train" if is_listed and not own.is_dir() else own
        images = files_by_stem(self.folder, "images", "", suffixes=IMAGE_SUFFIXES)
        self._labels, self._camera = apollo_files.read_coco(coco) if coco else ({}, None)
        self._is_coco, self._label_paths = coco is not None, [coco] if coco else []
        if coco:
            self.frames = list(self._labels)
        elif is_listed and self.folder.name == "train":
            self.frames = read_split(self.folder / "split" / LISTS[split])
        else:
            self.frames = list(images)
        if missing := [frame for frame in self.frames if frame not in images]:
            raise InputError(
                f"{self.folder} has no image for {len(missing)} of the {len(self.frames)} frames, "
                f"such as {missing[0]}"
            )
        self.paths = [images[frame] for frame in self.frames]
        self.is_labelled = self._is_coco or (self.folder / "car_poses").is_dir()
        if self.is_labelled and not coco:
            paths = {frame: self.folder / "car_poses" / f"{frame}.json" for frame in self.frames}
            self._label_paths = list(paths.values())
            self._labels = {
                f: apollo_files.read_poses(path, scored=False) for f, path in paths.items()
            }

    def __len__(self) -> int:
        return len(self.frames)

    @cached_property
    def templates(self) -> Mesh:
        if not (folder := self.root / meshes.TEMPLATES_FOLDER).is_dir():
            raise InputError(f"{folder} is missing: unpack GSNet's meshes of one topology there")
        templates = meshes.read_templates(folder)
        for frame, cars in self._labels.items():
            if (cars.ids >= len(templates.vertices)).any():
                raise InputError(
                    f"{frame} has the car_id {int(cars.ids.max())}, for which {folder} has no mesh"
                )
        return templates

    def __getitem__(self, index: int) -> Sample:
        """For training, with each car's outline and keypoints."""
        view, frame = self.view(index), self.frames[index]
        if not self.is_labelled:
            raise InputError(f"{self.folder} has no car_poses to learn from")
        cars, full, camera = self._labels[frame], self._camera or CAMERA, view.truth.camera
        if not self._is_coco:
            outlines = bounds(posed(self.templates.vertices[cars.ids], cars.poses), full)
            cars = cars._replace(outlines=outlines, keypoints=self._keypoints(frame, outlines))
        cars = cars.at(cars.poses[:, 5] <= FARTHEST).resized(full.size, camera.size)
        return Sample(frame, replace(view, cars=cars))

    def view(self, index: int) -> View:
        """With the labels as their file has them."""
        image = load_image(self.paths[index])
        with concerning(self.paths[index]):
            size = image.shape[1:]
            camera = self._camera.resized(*size[::-1]) if self._camera else apollo_camera(size)
        return View(image, Scene(camera, (), ()), cars=self._labels.get(self.frames[index]))

    def fingerprint(self) -> str:
        keypoints = [
            x for f in self.frames for x in sorted(self.folder.glob(f"keypoints/{f}/[!.]*"))
        ]
        templates = sorted((self.root / meshes.TEMPLATES_FOLDER).glob("[!.]*"))
        return fingerprint(self._label_paths, self.paths, keypoints, templates)

    def cars_by_image(self) -> list[Cars]:
        return list(self._labels.values())

    def counted(self, index: int, found: Cars, camera: Camera) -> Cars:
        """Without the detections that are centred on the frame's mask of unlabelled cars."""
        for path in (
            self.folder / "ignore_mask" / f"{self.frames[index]}{end}" for end in IMAGE_SUFFIXES
        ):
            if path.exists():
                mask = load_image(path)[0] > 0.5
                middle = bounds(found.poses[:, None, 3:], camera.resized(*mask.shape[::-1]))
                return found.at(~mask[*middle[:, [1, 0]].round().long().T])
        return found

    def _keypoints(self, frame: str, outlines: Tensor) -> Tensor:
        """Keypoint files name no car, so each goes to the outline that fits its points best."""
        if not (folder := self.folder / "keypoints").is_dir():
            raise InputError(f"{folder} is missing, and BAAM learns from keypoints")
        files = sorted((folder / frame).glob("[!.]*.[tT][xX][tT]"))
        sets = [points for points in map(apollo_files.read_keypoints, files) if points[:, 2].any()]
        inside, fit = torch.zeros(2, len(sets), len(outlines))
        first, last = outlines.chunk(2, dim=1)
        for i, points in enumerate(sets):
            seen = points[points[:, 2] > 0, None, :2]
            inside[i] = ((seen >= first) & (seen <= last)).all(dim=2).float().mean(dim=0)
            gaps = (seen.amin(dim=0) - first).abs() + (seen.amax(dim=0) - last).abs()
            fit[i] = 1 / (1 + (gaps / (last - first + 1)).sum(dim=1))
        keypoints = torch.zeros(len(outlines), KEYPOINTS, 3)
        for i, car in zip(*linear_sum_assignment(inside * fit, maximize=True), strict=True):
            keypoints[car] = sets[i] * (inside[i, car] >= 0.5)
        return keypoints


def street_paths(root: Path, split: str) -> list[Path]:
    return [root / split, root / "annotations" / f"apollo_{split}.json"]


def write_streets(streets: Streets, root: Path) -> None:
    """As GSNet's form, with the official car_poses and the templates. All or nothing."""
    sets = {Path(streets.split, name): f"{streets.split}_*" for name in ("images", "car_poses")}
    with staging(root, sets) as staged:
        (folder, coco), labels = street_paths(staged, streets.split), {}
        for index in trange(len(streets), desc="generate", unit="image", disable=None):
            sample = streets[index]
            assert sample.view.cars is not None
            labels[f"{sample.name}.png"] = sample.view.cars
            save_image(sample.view.image, folder / "images" / f"{sample.name}.png")
            apollo_files.write_poses(sample.view.cars, folder / "car_poses" / f"{sample.name}.json")
        apollo_files.write_coco(labels, streets.camera, coco)
        meshes.write_templates(streets.templates, staged / meshes.TEMPLATES_FOLDER)

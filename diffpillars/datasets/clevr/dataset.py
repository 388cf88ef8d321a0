"""Reads CLEVR as it is distributed, as its generator writes it, and as `generate` writes it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import msgspec

from diffpillars.datasets.base import (
    DetectionDataset,
    EvaluationOptions,
    scene_arguments,
    split_name,
)
from diffpillars.datasets.clevr.evaluation import ClevrEvaluator
from diffpillars.datasets.clevr.records import (
    CLASSES,
    UNNAMED_SPLIT,
    SceneRecord,
    read_records,
    recover_camera,
    scenes_path,
)
from diffpillars.datasets.fingerprint import fingerprint
from diffpillars.errors import InputError
from diffpillars.files import read_text, reading
from diffpillars.images import load_depth, load_image
from diffpillars.runtime.console import log
from diffpillars.structures import Instances, Predictor, Sample


def _split_file(root: Path, split: str) -> tuple[Path, Path] | None:
    """A split's scenes file and its images' folder, in the official layout or CLEVR-Hans's."""
    if (official := scenes_path(root, split)).exists():
        return official, root / "images" / split
    images = root / split / "images"
    files = sorted((root / split).glob("[!.]*scenes*.json"))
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
    records = [by_image[name] for name in sorted(by_image)]
    if split not in splits:
        return records
    return [record for record in records if record.split == split]


class Clevr(DetectionDataset):
    """The labelled images of one split, in any of these layouts under `root`.

    - Official: ``scenes/CLEVR_<split>_scenes.json`` and ``images/<split>/``.
    - CLEVR-Hans's: ``<split>/*scenes*.json`` and ``<split>/images/``.
    - CLEVR's generator's: ``CLEVR_scenes.json`` or ``scenes/<image>.json``, and ``images/``.

    With `depth`, samples carry the depth maps that generated data has.
    """

    classes = CLASSES
    is_static = True

    def __init__(self, root: str | Path, split: str, depth: bool = False) -> None:
        self.root = Path(root)
        self.split = split
        self.name = split_name(root, split)
        self.has_depth = depth and (self.root / "depth" / split).is_dir()
        if found := _split_file(self.root, split):
            scenes_file, images = found
            self.records = read_records(scenes_file)
            self._record_paths = [scenes_file]
        else:
            self.records = _generator_records(self.root, split)
            images = self.root / "images"
            self.split = self.records[0].split
            self._record_paths = [path for paths in _generator_files(self.root) for path in paths]
        self.paths = [images / record.image_filename for record in self.records]
        self._ignores_split = self.split != split

    @classmethod
    def recognizes(cls, root: Path, split: str) -> bool:
        return bool(_split_file(root, split)) or any(_generator_files(root))

    @classmethod
    def splits(cls, root: Path) -> list[str]:
        official = [path.stem for path in root.glob("scenes/CLEVR_*_scenes.json")]
        names = [stem.removeprefix("CLEVR_").removesuffix("_scenes") for stem in official]
        return names + [
            path.parent.name
            for path in root.glob("*/images")
            if _split_file(root, path.parent.name)
        ]

    @classmethod
    def open(cls, root: Path, split: str, classes: Sequence[str], depth: bool) -> Self:
        return cls(root, split, depth)

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Sample:
        sample = self.read(index)
        edit = self.records[index].edit
        if self.has_depth:
            sample = replace(sample, depth=load_depth(self._depth_path(index), sample.camera.size))
        return replace(sample, edit=_read(edit, self._edit_path(edit))) if edit else sample

    def read(self, index: int) -> Sample:
        return _read(self.records[index], self.paths[index])

    def annotations(self) -> list[Instances]:
        return [record.instances() for record in self.records]

    def source_files(self) -> list[Path]:
        edits = [self._edit_path(record.edit) for record in self.records if record.edit]
        return [*self.paths, *self._record_paths, *edits]

    def fingerprint(self) -> str:
        edits = [self._edit_path(record.edit) for record in self.records if record.edit]
        depths = [*map(self._depth_path, range(len(self)))] if self.has_depth else []
        return fingerprint(self._record_paths, self.paths, edits, depths)

    def evaluator(self, model: Predictor, options: EvaluationOptions) -> ClevrEvaluator:
        if self._ignores_split:
            log(f"{self.root} has no splits, so all of its scenes are scored.")
        records = [self.records[i] for i in options.indices[: options.edits]]
        return ClevrEvaluator(records, scene_arguments(self, model, options))

    def _edit_path(self, edit: SceneRecord) -> Path:
        return self.root / "edits" / self.split / edit.image_filename

    def _depth_path(self, index: int) -> Path:
        return self.root / "depth" / self.split / f"{self.paths[index].stem}.npy"


def _read(record: SceneRecord, path: Path) -> Sample:
    image = load_image(path)
    _, height, width = image.shape
    camera = record.camera or recover_camera(record, width, height)
    return record.sample(image, camera.resized(width, height))

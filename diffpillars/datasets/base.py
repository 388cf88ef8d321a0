"""The base class of data sets, whose defaults suit any set of images with 3D boxes."""

import hashlib
import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.utils.data import Dataset

from diffpillars.datasets.fingerprint import evenly_spaced, make_fingerprint
from diffpillars.errors import InputError, require_type
from diffpillars.images import as_image
from diffpillars.metrics.evaluator import Evaluator
from diffpillars.metrics.images import box_filtered
from diffpillars.metrics.scenes import SceneArguments, SceneEvaluator
from diffpillars.runtime.seeding import preserving_random_state, seed_everything
from diffpillars.structures import Instances, Prediction, Predictor, Renderer, Sample
from diffpillars.structures.meshes import Mesh
from diffpillars.structures.scene import MAX_OBJECTS, spelling

INSPECTED_SAMPLES = 100  # read before training, if a data set has no quicker way to its labels
# The mean-image baseline averages the first 200 images. With under 10 it would resemble them.
MIN_MEAN_IMAGES = 10
MAX_MEAN_IMAGES = 200

Writer = Callable[[Sample, Prediction, Path], None]
"""Writes one image's prediction to a path."""


class EvaluationOptions(NamedTuple):
    """The arguments of `diffpillars.evaluate` that an evaluator may need."""

    indices: Sequence[int]  # the samples that will be scored, in their order
    render: bool = False
    edits: int = 0
    classes: Mapping[str, float | None] | Sequence[str] = ()
    all_objects: bool = False
    inference: Mapping[str, Any] = {}  # keyword arguments for the model's `render`
    iou: float | None = None


class _Inspected(NamedTuple):
    """What is kept of a sample that was read before training."""

    instances: Instances
    classes: tuple[str, ...]
    digest: bytes  # of its image and its camera


class DetectionDataset(Dataset[Sample]):
    """A torch `Dataset` of `Sample`s. A subclass must write `__len__` and `__getitem__`.

    Every other member has a default. To be opened by its folder, as `--data` does, a subclass also
    needs `recognizes`, a constructor that takes (root, split), and a row in `catalog.DATASETS`.
    """

    paths: Sequence[Path] = ()
    """The image files. Result files and error messages are named after it, through `source`."""
    result_files: Mapping[str, Writer] = {}
    """The benchmark's files for `detect`, by patterns such as "data/{}.txt", with {} the stem."""
    is_static = False
    """Whether an index always gives the same sample, so that training may cache a small set."""
    evaluation_options: Sequence[str] = ("indices", "render", "edits", "inference")
    """The fields of `EvaluationOptions` that `check_options` lets through."""

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} needs a __len__ method")

    @classmethod
    def recognizes(cls, root: Path, split: str) -> bool:
        """Whether the folder has this data set's layout."""
        return False

    @classmethod
    def open(cls, root: Path, split: str, classes: Sequence[str], depth: bool) -> Self:
        """Opens a recognised folder, for a model that knows `classes` and may want `depth` maps."""
        return cls(root, split)  # type: ignore[call-arg]

    @cached_property
    def name(self) -> str:
        """How messages and checkpoints refer to the data."""
        return type(self).__name__

    @cached_property
    def classes(self) -> tuple[str, ...]:
        """The class names. By default, those of the inspected samples."""
        return tuple(dict.fromkeys(name for each in self._inspected for name in each.classes))

    @cached_property
    def templates(self) -> Mesh | None:
        """The meshes that `Instances.ids` index, if objects are labelled with meshes."""
        return None

    def source(self, index: int) -> Path:
        """The path of a sample's image, or else its index. Its stem names the sample's results."""
        return Path(self.paths[index]) if self.paths else Path(f"{index:06}")

    def source_files(self) -> list[Path]:
        """The files that hold its images and labels, which no command may write over."""
        return [*map(Path, self.paths)]

    def read(self, index: int) -> Sample:
        """A sample for inference. It may leave out what only training needs, such as depth."""
        return self[index]

    def annotations(self) -> list[Instances]:
        """Each image's objects, with labels that index `classes`, for the checks before training.

        By default they come from up to 100 samples, spread evenly over the data set.
        """
        return [each.instances.relabelled(each.classes, self.classes) for each in self._inspected]

    def label_summary(self) -> str:
        """The number of objects of each class, for a message, as in "12 Car, 3 Van"."""
        return count_labels([rows.labels for rows in self.annotations()], self.classes)

    def fingerprint(self) -> str:
        """A digest of the labels, a space, and a digest of the images. Resuming compares it."""
        labels = [(each.classes, *map(Tensor.tolist, each.instances)) for each in self._inspected]
        return make_fingerprint(labels, [each.digest for each in self._inspected])

    def check_training(self, model: Predictor) -> Iterator[str]:
        """Raises if the model cannot learn these labels. Yields a warning for any left out."""
        annotations = self.annotations()
        most = max((rows.count for rows in annotations), default=0)
        if most > MAX_OBJECTS:
            raise InputError(
                f"a scene holds at most {MAX_OBJECTS} objects, and an image has {most}"
            )
        used = sorted({self.classes[i] for rows in annotations for i in rows.labels.tolist()})
        unknown = [name for name in used if spelling(name, model.classes) not in model.classes]
        if unknown and model.classes:
            raise InputError(
                f"unknown label {unknown[0]!r}: the model's classes are "
                f"{', '.join(model.classes)}. To learn all of the data's, pass "
                f"--classes {shlex.join(used)}"
            )
        yield from ()

    def postprocess(self, index: int, prediction: Prediction) -> Prediction:
        """Drops the objects that the benchmark does not accept, before scoring or saving."""
        return prediction

    def writers(self, model: Predictor) -> Mapping[str, Writer]:
        """The `result_files` that this model's predictions can fill."""
        return self.result_files

    def evaluator(self, model: Predictor, options: EvaluationOptions) -> Evaluator:
        """How a model is scored. By default, by AP, and by its renders if it is a `Renderer`."""
        return SceneEvaluator(*scene_arguments(self, model, options))

    def check_options(self, options: EvaluationOptions) -> None:
        """Refuses any option that is set and is not among `evaluation_options`.

        The package's `evaluator` methods call it, so that none ignores an option silently.
        """
        for name, value in options._asdict().items():
            if name not in self.evaluation_options and value:
                flag = "--" + name.replace("_", "-")
                raise InputError(f"the scoring of {self.name} does not take {flag}: leave it out")

    @cached_property
    @preserving_random_state()
    def _inspected(self) -> list[_Inspected]:
        """Up to 100 samples' objects, class names, and digests of their images and cameras."""
        rows = []
        for index in evenly_spaced(len(self), INSPECTED_SAMPLES):
            seed_everything(index)  # in case the data set augments at random
            sample = self[index]
            require_type("an item of a data set", sample, Sample)
            pixels = as_image(sample.image).cpu().numpy().tobytes()
            digest = hashlib.sha256(pixels + repr(sample.camera).encode()).digest()
            rows.append(_Inspected(sample.instances, tuple(sample.classes), digest))
        return rows


def split_name(root: str | Path, split: str) -> str:
    """The `name` of a split on disk, such as "kitti/train"."""
    return f"{Path(root).resolve().name}/{split}"


def count_labels(labels: Sequence[Tensor], classes: Sequence[str]) -> str:
    """How often each class occurs among these labels, the commonest first: "12 Car, 3 Van"."""
    counts = Counter(classes[i] for each in labels for i in each.tolist())
    return ", ".join(f"{count} {name}" for name, count in counts.most_common()) or "no objects"


def scene_arguments(
    dataset: DetectionDataset, model: Predictor, options: EvaluationOptions
) -> SceneArguments:
    """The arguments of a `SceneEvaluator`, with a renderer only if pictures are to be scored."""
    dataset.check_options(options._replace(classes=(), iou=None))
    overlaps = options.classes, options.iou
    if not (options.render and isinstance(model, Renderer)):
        return SceneArguments(model, None, None, {}, *overlaps)
    return SceneArguments(model, model, _mean_image(dataset), options.inference, *overlaps)


def _mean_image(dataset: DetectionDataset) -> Tensor | None:
    count = min(len(dataset), MAX_MEAN_IMAGES)
    if count < MIN_MEAN_IMAGES:
        return None
    total = sum(box_filtered(dataset.read(index).image) for index in range(count))
    return torch.as_tensor(total / count)

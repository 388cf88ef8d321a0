"""The base class of data sets, whose defaults suit any set of images with 3D boxes."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.utils.data import Dataset

from diffpillars.datasets.fingerprint import evenly_spaced, make_fingerprint
from diffpillars.errors import InputError, require_type, with_value
from diffpillars.images import as_image
from diffpillars.metrics.evaluator import Evaluator
from diffpillars.metrics.images import box_filtered
from diffpillars.metrics.scenes import SceneArguments, SceneEvaluator
from diffpillars.runtime.seeding import preserving_random_state, seed_everything
from diffpillars.structures import Instances, Prediction, Predictor, Renderer, Sample
from diffpillars.structures.meshes import Mesh
from diffpillars.structures.scene import MAX_OBJECTS, spelling
from diffpillars.viz.notebook import samples_png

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


def _slicing(getitem: Any) -> Any:
    """Lets a data set's `__getitem__`, which takes an index, take a slice too."""

    @wraps(getitem)
    def item_or_subset(self: "DetectionDataset", index: Any) -> Any:
        if isinstance(index, slice):
            return DatasetSubset(self, range(len(self))[index])
        return getitem(self, index)

    return item_or_subset


class DetectionDataset(Dataset[Sample]):
    """A torch `Dataset` of `Sample`s. A subclass must write `__len__` and `__getitem__`.

    It can be sliced, and its other members have defaults. To be opened by its folder, it also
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

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        owner = next(kind for kind in cls.__mro__ if "__getitem__" in vars(kind))
        if owner is cls or not (owner is Dataset or issubclass(owner, DetectionDataset)):
            cls.__getitem__ = _slicing(cls.__getitem__)  # type: ignore[method-assign]

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} needs a __len__ method")

    def __repr__(self) -> str:
        return f"<{self.name}: {len(self):,} samples of {', '.join(self.classes) or 'no class'}>"

    def _repr_png_(self) -> bytes | None:
        """A notebook shows its first samples."""
        return samples_png([self.read(i) for i in range(min(len(self), 3))]) if len(self) else None

    @classmethod
    def recognizes(cls, root: Path, split: str) -> bool:
        """Whether the folder has this data set's layout."""
        return False

    @classmethod
    def splits(cls, root: Path) -> list[str]:
        """The splits that the folder has in this layout, for the error about one that it lacks."""
        return []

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
                f"{with_value('--classes', used)}"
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


class DatasetSubset(DetectionDataset):
    """Some samples of a data set. They keep its file names, its checks and its scoring rules."""

    def __init__(self, whole: DetectionDataset, indices: Sequence[int]) -> None:
        self.whole = whole
        self.indices = [range(len(whole))[i] for i in indices]  # checked, and counted from 0
        self.name = whole.name
        self.classes = whole.classes
        self.is_static = whole.is_static

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Sample:
        return self.whole[self.indices[index]]

    @property
    def templates(self) -> Mesh | None:
        return self.whole.templates

    def source(self, index: int) -> Path:
        return self.whole.source(self.indices[index])

    def read(self, index: int) -> Sample:
        return self.whole.read(self.indices[index])

    def annotations(self) -> list[Instances]:
        every = self.whole.annotations()  # which may be only those of a few samples
        return [every[i] for i in self.indices] if len(every) == len(self.whole) else every

    def source_files(self) -> list[Path]:
        return self.whole.source_files()

    def fingerprint(self) -> str:
        labels, _, images = self.whole.fingerprint().partition(" ")
        return make_fingerprint((labels, self.indices), images)

    def check_training(self, model: Predictor) -> Iterator[str]:
        return self.whole.check_training(model)

    def postprocess(self, index: int, prediction: Prediction) -> Prediction:
        return self.whole.postprocess(self.indices[index], prediction)

    def writers(self, model: Predictor) -> Mapping[str, Writer]:
        return self.whole.writers(model)

    def evaluator(self, model: Predictor, options: EvaluationOptions) -> Evaluator:
        indices = [self.indices[i] for i in options.indices]
        return self.whole.evaluator(model, options._replace(indices=indices))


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

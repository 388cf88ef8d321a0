"""What the models that only find boxes have in common."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, Self, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

import dp_kernels
from diffpillars.datasets.base import DetectionDataset
from diffpillars.datasets.fingerprint import evenly_spaced
from diffpillars.errors import InputError, require_range
from diffpillars.images import Size
from diffpillars.models.base import Model
from diffpillars.models.detection import DetectionMixin
from diffpillars.models.setup import RunSetup
from diffpillars.nn.backbones import STRIDE
from diffpillars.runtime.constants import constant
from diffpillars.structures import Batch, Instances
from diffpillars.structures.scene import MAX_OBJECTS, spelling
from diffpillars.transforms import Stretch, Transform

SIDE_STEP = 32  # the coarsest stride
CHECKED_IMAGES = 50  # read before training, to count the objects that get no target
MAX_BASELINE = 0.1  # metres. KITTI's colour camera is 6 cm from its reference camera


def symmetries(
    classes: Sequence[str], known: Sequence[str], symmetry: Sequence[int]
) -> tuple[int, ...]:
    """Each class's order of symmetry: that of the `known` class of its name, or else 1."""
    by_name = dict(zip(known, symmetry, strict=True))
    return tuple(by_name.get(spelling(name, known), 1) for name in classes)


def indices_to_check(dataset: DetectionDataset, images: Sequence[Instances]) -> Sequence[int]:
    """The samples that a detector's `check_labels` reads whole."""
    return evenly_spaced(len(dataset), min(CHECKED_IMAGES, max(len(images), 1)))


@dataclass(frozen=True, kw_only=True)
class DetectorConfig:
    """The options that every `Detector` has."""

    release_conventions: ClassVar[Mapping[str, Any]] = {}
    """The fields in which the authors' release differs from the defaults, with its values."""

    image_size: tuple[int, int]
    """The width and height of the network's input."""
    classes: tuple[str, ...]
    symmetry: tuple[int, ...]
    """Each class's order of rotational symmetry: 1 for a car, 4 for a cube, 0 if it is round."""
    sizes: tuple[tuple[float, float, float], ...]
    """Per class, the mean dx, dy and dz of its boxes."""
    min_score: float
    """Boxes that score less are dropped."""
    max_objects: int = MAX_OBJECTS
    """Keep only this many of the best boxes. By default, as many as a scene can hold."""
    depth_from: Literal["data", "boxes"] = "data"
    """What supervises the depth of pixels: depth maps or LiDAR, or else the true boxes' faces."""

    def __post_init__(self) -> None:
        if any(side % SIDE_STEP or not 32 <= side <= 4096 for side in self.image_size):
            raise InputError(
                f"image_size needs multiples of {SIDE_STEP} from 32 to 4096, got {self.image_size}"
            )
        if not self.classes or len(set(self.classes)) < len(self.classes):
            raise InputError(f"classes must be one or more distinct names, got {self.classes}")
        self.require_per_class("symmetry", "sizes")
        if min(self.symmetry) < 0:
            raise InputError(f"symmetry must not be negative, got {self.symmetry}")
        if not all(0 < side < math.inf for size in self.sizes for side in size):
            raise InputError(f"sizes must be positive, got {self.sizes}")
        require_range(self, 0, 1, "min_score")
        require_range(self, 1, MAX_OBJECTS, "max_objects")

    def with_classes(self, boxes: Mapping[str, Tensor]) -> Self:
        """The config for other classes. Each one's true boxes ``[N, 7]`` set its usual size."""
        return replace(self, classes=tuple(boxes), **self._per_class_fields(boxes))

    def _per_class_fields(self, boxes: Mapping[str, Tensor]) -> dict[str, Any]:
        """The fields that have an entry for each class, given each one's true boxes."""
        means = (class_boxes[:, 3:6].mean(dim=0).tolist() for class_boxes in boxes.values())
        return {
            "symmetry": symmetries(list(boxes), self.classes, self.symmetry),
            "sizes": tuple(tuple(round(side, 3) for side in size) for size in means),
        }

    def input_transform(self) -> Transform:
        """How images are fitted to the network."""
        width, height = self.image_size
        return Stretch(width=width, height=height)

    def with_published(self, published: bool) -> Self:
        """The config with all the conventions of the authors' release, or with none."""
        if not self.release_conventions:
            raise InputError(f"{type(self).__name__} has no release's conventions to switch")
        if published:
            return replace(self, **self.release_conventions)
        return replace(self, **{name: self._default(name) for name in self.release_conventions})

    @property
    def follows_release(self) -> bool:
        """Whether the config has any of the release's conventions."""
        conventions = self.release_conventions.items()
        return any(getattr(self, name) == value for name, value in conventions)

    def continuing(self, earlier: Self) -> Self:
        """The config with whatever earlier weights need, if a run goes on from them."""
        return self

    def with_conventions_of(self, other: Self, *limits: str) -> Self:
        """The config with another's values of the fields in `release_conventions`.

        `limits` names further fields, such as "max_objects". If the other follows a release, each
        of them is copied too, unless this config has changed it from its default.
        """
        names = list(self.release_conventions)
        if other.follows_release:
            names += [name for name in limits if getattr(self, name) == self._default(name)]
        return replace(self, **{name: getattr(other, name) for name in names})

    def _default(self, name: str) -> Any:
        return next(field.default for field in fields(self) if field.name == name)

    def class_pairs(self, other: "DetectorConfig") -> dict[int, int]:
        """Maps the index of each class that the other config has too to its index there."""
        pairs = {}
        for index, own_name in enumerate(self.classes):
            name = spelling(own_name, other.classes)
            if name in other.classes:
                pairs[index] = other.classes.index(name)
        return pairs

    def taking_from(self, other: Self, *per_class: str) -> Self:
        """The config with the other's values of these fields for each class that both have."""
        pairs = self.class_pairs(other)
        changes: dict[str, Any] = {}
        for name in per_class:
            values = list(getattr(self, name))
            for own_index, other_index in pairs.items():
                values[own_index] = getattr(other, name)[other_index]
            changes[name] = tuple(values)
        return replace(self, **changes)

    def require_per_class(self, *names: str) -> None:
        """Raises unless each of these fields has an entry for each class."""
        for name in names:
            values = getattr(self, name)
            if len(values) != len(self.classes):
                raise InputError(f"{name} needs an entry for each of {self.classes}, got {values}")

    def per_class(self, name: str, labels: Tensor) -> Tensor:
        """Looks up a per-class field for each label, as float32. Padding gets the last class."""
        return constant(tuple(getattr(self, name)), labels.device)[labels]

    def true_depth(self, batch: Batch) -> Tensor:
        """The mean of the known depths about each feature cell, or 0, as ``[B, H/4, W/4]``."""
        if self.depth_from == "boxes":
            boxes = batch.instances.boxes
            features = boxes.new_zeros(*boxes.shape[:2], 1)
            background = boxes.new_zeros(len(boxes), 1)
            depth = dp_kernels.rasterize_pillars(
                boxes, features, background, batch.projections, Size.of(batch.images)
            ).depth
        elif batch.depth is None:
            raise InputError('this batch has no depth, which depth_from = "data" needs')
        else:
            depth = batch.depth
        known = torch.stack([depth, (depth > 0).float()], dim=1)
        sums, counts = F.avg_pool2d(known, STRIDE + 1, STRIDE, STRIDE // 2).unbind(1)
        return sums / counts.clamp(min=1e-6)


Config = TypeVar("Config", bound=DetectorConfig)


class Detector(DetectionMixin, Model[Config]):
    """A model with a `DetectorConfig`. Its `predict` should not wait for the device."""

    @cached_property
    def input_transform(self) -> Transform:
        return self.config.input_transform()

    @property
    def symmetry(self) -> tuple[int, ...]:
        return self.config.symmetry

    @property
    def generated_data(self) -> str:
        return "clevr"

    def fit_config(self, setup: RunSetup) -> Config:
        config = self._config_for_data(setup)
        if setup.earlier is None:
            return config
        inherited = config.continuing(setup.earlier)
        setup.report_inherited(config, inherited)
        return inherited

    def _config_for_data(self, setup: RunSetup) -> Config:
        return setup.with_classes(self.config)

    def check_labels(self, images: Sequence[Instances], dataset: DetectionDataset) -> Iterator[str]:
        return check_max_objects(images, self.config.max_objects, "max-objects")


def check_max_objects(images: Sequence[Instances], limit: int, option: str) -> Iterator[str]:
    """Yields a warning if an image has more objects than the `limit` of ``--model.<option>``."""
    most = max((rows.count for rows in images), default=0)
    if most > limit:
        yield f"an image holds {most} objects, and only {limit} are kept: see --model.{option}"

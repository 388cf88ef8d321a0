"""What the models that only find boxes have in common."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

import dp_kernels
from diffpillars.data.samples import Objects, Views
from diffpillars.devices import constant
from diffpillars.errors import InputError, require_range
from diffpillars.geometry import Camera, Scene, SceneObject
from diffpillars.geometry.scene import MAX_OBJECTS, spelling
from diffpillars.images import as_image
from diffpillars.models.base import Model, check_max_objects, inference
from diffpillars.nn.backbones import STRIDE

SIDE_STEP = 32  # the coarsest stride


def symmetries(
    classes: Sequence[str], known: Sequence[str], symmetry: Sequence[int]
) -> tuple[int, ...]:
    """For each class, the `symmetry` of the `known` class of its name, or else 1."""
    by_name = dict(zip(known, symmetry, strict=True))
    return tuple(by_name.get(spelling(name, known), 1) for name in classes)


@dataclass(frozen=True, kw_only=True)
class DetectorConfig:
    image_size: tuple[int, int]
    """Width and height. Every image is stretched to this, and its camera with it."""
    classes: tuple[str, ...]
    symmetry: tuple[int, ...]
    """Per class, how many headings look alike: 1 for a car, 4 for a cube, 0 for a round shape."""
    sizes: tuple[tuple[float, float, float], ...]
    """Per class, a usual box's dx, dy and dz."""
    min_score: float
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
        """For other classes, given each one's true boxes ``[N, 7]``, which set its usual size."""
        return replace(self, classes=(*boxes,), **self._per_class_fields(boxes))

    def _per_class_fields(self, boxes: Mapping[str, Tensor]) -> dict[str, Any]:
        means = (each[:, 3:6].mean(dim=0).tolist() for each in boxes.values())
        return {
            "symmetry": symmetries([*boxes], self.classes, self.symmetry),
            "sizes": tuple(tuple(round(side, 3) for side in size) for size in means),
        }

    def require_per_class(self, *names: str) -> None:
        for name in names:
            if len(values := getattr(self, name)) != len(self.classes):
                raise InputError(f"{name} needs an entry for each of {self.classes}, got {values}")

    def of_class(self, name: str, labels: Tensor) -> Tensor:
        """A field's entry for each label, as float32. Padding gets the last class's."""
        return constant(tuple(getattr(self, name)), labels.device)[labels]

    def true_depth(self, views: Views) -> Tensor:
        """``[B, H/4, W/4]``: the mean of the known depths about each feature cell, or 0."""
        if self.depth_from == "boxes":
            boxes, (height, width) = views.boxes, views.images.shape[2:]
            blank = boxes.new_zeros(*boxes.shape[:2], 1), boxes.new_zeros(len(boxes), 1)
            depth = dp_kernels.rasterize_pillars(
                boxes, *blank, views.projections, (height, width)
            ).depth
        elif not (depth := views.depth).numel():
            raise InputError('these views have no depth, which depth_from = "data" needs')
        known = torch.stack([depth, (depth > 0).float()], dim=1)
        sums, counts = F.avg_pool2d(known, STRIDE + 1, STRIDE, STRIDE // 2).unbind(1)
        return sums / counts.clamp(min=1e-6)


Config = TypeVar("Config", bound=DetectorConfig)


class Detector(Model[Config]):
    @property
    def classes(self) -> tuple[str, ...]:
        return self.config.classes

    def input_size(self, size: tuple[int, int]) -> tuple[int, int]:
        return self.config.image_size[::-1]

    @abstractmethod
    def predict(self, images: Tensor, projections: Tensor) -> Objects:
        """The objects in a batch of `inputs`. Nothing waits for the device."""

    def predict_eagerly(self, images: Tensor, projections: Tensor) -> Objects:
        """The objects of `predict`. A model may wait for the device here, to pad them less."""
        return self.predict(images, projections)

    def check_images(self, images: Sequence[Sequence[SceneObject]]) -> list[str | None]:
        limit = check_max_objects(images, self.config.max_objects, "max-objects")
        return [*super().check_images(images), limit]

    @inference
    def reconstruct(
        self, image: Tensor | Image.Image | str | Path, camera: Camera | None = None
    ) -> Scene:
        if camera is None:
            raise InputError(f"{type(self).__name__} needs the image's camera")
        found = self.predict_eagerly(*self.inputs([as_image(image)], [camera]))
        rows = zip(*(field[0].tolist() for field in found), strict=True)
        items = [SceneObject(self.classes[k], score, box) for box, k, score in rows if k >= 0]
        items.sort(key=lambda item: -item.score)
        return Scene(camera, (), tuple(items), self.fingerprint)

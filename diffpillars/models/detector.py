"""What the models that only find boxes have in common."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

import dp_kernels
from diffpillars.data.samples import Objects, Views
from diffpillars.devices import constant
from diffpillars.errors import InputError, require_range
from diffpillars.geometry import Camera, Scene, SceneObject
from diffpillars.geometry.scene import MAX_OBJECTS
from diffpillars.images import as_image
from diffpillars.models.base import Model
from diffpillars.nn.backbones import STRIDE

SIDE_STEP = 32  # the coarsest stride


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
    max_objects: int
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

    @torch.no_grad()
    def reconstruct(
        self, image: Tensor | Image.Image | str | Path, camera: Camera | None = None
    ) -> Scene:
        if camera is None:
            raise InputError(f"{type(self).__name__} needs the image's camera")
        found = self.predict(*self.inputs([as_image(image)], [camera]))
        rows = zip(*(field[0].tolist() for field in found), strict=True)
        items = [SceneObject(self.classes[k], score, box) for box, k, score in rows if k >= 0]
        items.sort(key=lambda item: -item.score)
        return Scene(camera, (), tuple(items), self.fingerprint)

"""One labelled image, as every data set gives it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from diffpillars.errors import InputError, require_type
from diffpillars.images import Size, as_image, resize
from diffpillars.structures.camera import Camera, Vector
from diffpillars.structures.instances import Instances
from diffpillars.structures.scene import Scene


@dataclass(frozen=True, eq=False)
class Sample:
    """An image with its camera and its true objects."""

    image: Tensor  # [3, H, W], sRGB in [0, 1]. A NumPy image is converted
    camera: Camera
    instances: Instances
    classes: tuple[str, ...]  # the names that `instances.labels` index
    depth: Tensor | None = None  # [H, W] along the optical axis, and 0 where it is not known
    lamps: tuple[Vector, ...] = ()  # the lights' positions, if they are known
    keypoint_flip: tuple[int, ...] = ()  # the index of each keypoint's mirror image
    edit: "Sample | None" = None
    """A second image for a renderer to learn from. It shows the first objects or all of them, in
    the same order, after they or the camera have moved."""
    extras: Mapping[str, Tensor] = field(default_factory=dict)
    """Further tensors by name, which reach a model's losses as `Batch.extras`. Flips, crops and
    resizing leave them as they are."""

    def __repr__(self) -> str:
        size = f"{self.camera.width} x {self.camera.height}"
        return f"<Sample of {size} pixels, with {self.instances.count} objects>"

    def __post_init__(self) -> None:
        if isinstance(self.image, np.ndarray):
            object.__setattr__(self, "image", as_image(self.image))
        for name, kind in (("image", Tensor), ("camera", Camera), ("instances", Instances)):
            require_type(f"a sample's {name}", getattr(self, name), kind)
        self._check_pixels()
        self.camera.check_image(self.image)
        self.camera.check_pose()
        boxes, labels, _ = self.instances
        require_type("a sample's boxes", boxes, Tensor)
        require_type("a sample's labels", labels, Tensor)
        if labels.dim() != 1 or boxes.shape != (len(labels), 7) or labels.is_floating_point():
            raise InputError(
                f"a sample needs boxes [N, 7] and integer labels [N], got {list(boxes.shape)} and "
                f"{labels.dtype} of {list(labels.shape)}"
            )
        if not boxes.isfinite().all():
            raise InputError(f"a sample's boxes must be finite, got {boxes.tolist()}")
        if self.depth is not None:
            require_type("a sample's depth", self.depth, Tensor)
            if self.depth.shape != self.camera.size:
                raise InputError(
                    f"a sample's depth must have its image's shape, {list(self.camera.size)}, "
                    f"got {list(self.depth.shape)}"
                )
        if isinstance(self.classes, str) or not {*labels.tolist()} <= {*range(len(self.classes))}:
            raise InputError(
                f"a sample's labels must index its tuple of classes, got {labels.tolist()} for "
                f"{self.classes!r}"
            )
        require_type("a sample's extras", self.extras, Mapping)
        for name, value in self.extras.items():
            require_type(f"a sample's extra {name!r}", value, Tensor)

    def _check_pixels(self) -> None:
        if not self.image.is_floating_point() or self.image.shape[:-2] != (3,):
            raise InputError(
                f"a sample's image must be a float tensor [3, H, W], got {self.image.dtype} of "
                f"{list(self.image.shape)}"
            )

    @classmethod
    def from_scene(
        cls, image: Tensor, scene: Scene, classes: Sequence[str] = (), **fields: Any
    ) -> Self:
        """The image with the scene as its labels. `classes` defaults to those of the scene."""
        classes = tuple(classes or dict.fromkeys(scene.labels))
        instances = Instances.from_scene(scene, classes)
        return cls(image, scene.camera, instances, classes, lamps=scene.lamps, **fields)

    @cached_property
    def scene(self) -> Scene:
        """The camera and the true boxes, with their class names."""
        return Scene(self.camera, (), self.instances.scene_objects(self.classes), lamps=self.lamps)

    def resized(self, size: Size) -> Self:
        """The sample stretched to (height, width), with its camera, depth and 2D labels."""
        camera = self.camera
        depth = self.depth
        if camera.size == size:
            return self
        if depth is not None:  # averaging would blur edges, and mix depths with unknown pixels
            depth = F.interpolate(depth[None, None], size, mode="nearest-exact")[0, 0]
        return replace(
            self,
            image=resize(self.image, size),
            camera=camera.with_size(size),
            instances=self.instances.resized(camera.size, size),
            depth=depth,
        )

"""What a model finds in one image."""

from dataclasses import replace
from typing import NamedTuple, Self

from torch import Tensor

from diffpillars.structures.instances import Instances
from diffpillars.structures.scene import Scene


class Prediction(NamedTuple):
    """One image's objects, by falling score, in two forms that list them in the same order."""

    scene: Scene
    instances: Instances  # on the CPU, without padding, and in the pixels of the original image
    faces: Tensor | None = None  # [F, 3]: the triangles of `instances.vertices`, if it has any

    def select(self, kept: Tensor) -> Self:
        """Only the objects that the mask `kept` marks."""
        objects = [self.scene.objects[i] for i in kept.nonzero().flatten().tolist()]
        scene = replace(self.scene, objects=tuple(objects))
        return self._replace(scene=scene, instances=self.instances.select(kept))

    def with_boxes(self, boxes: Tensor) -> Self:
        """The same objects with these boxes ``[N, 7]``, in both forms."""
        pairs = zip(self.scene.objects, boxes.tolist(), strict=True)
        scene = replace(self.scene, objects=tuple(replace(item, box=box) for item, box in pairs))
        return self._replace(scene=scene, instances=replace(self.instances, boxes=boxes))

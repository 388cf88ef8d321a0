"""The base class of transforms, and the one that only stretches an image."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor, nn

from diffpillars.images import Size, resize
from diffpillars.structures import Batch, Camera, Prediction, Sample, collate


class Framed(NamedTuple):
    """A batch as a network reads it. A pixel p of an image lies at scale·p + shift in it."""

    images: Tensor
    projections: Tensor
    extras: Mapping[str, Tensor] = {}  # the same as the transform's `collate` gives its batches
    scale: Tensor | None = None  # float64 (u, v), or None if no pixel has moved
    shift: Tensor | None = None

    def restore(self, boxes_2d: Tensor) -> Tensor:
        """2D boxes ``[..., 4]`` of the network's input, in the pixels of the given images."""
        if self.scale is None or self.shift is None:
            return boxes_2d
        return ((boxes_2d - self.shift.repeat(2)) / self.scale.repeat(2)).float()


class Transform:
    """Fits an image and its camera to a network, and restores what the network finds.

    This base class keeps each image's size, and stretches a training batch to its first image's.
    Most subclasses override `size` alone.

    In training, `collate` does all the work. In inference, `fit` and `restore` run on the host,
    around the model's `predict`. A `predict` may call `frame`, which is then exported with it.
    """

    any_size: bool = False
    """Whether `collate` and the model's `predict` take images of any sizes. Training then does not
    stretch a crop first, and an exported model has a variable height and width."""

    def size(self, camera: Camera) -> Size:
        """The size to which the host stretches this camera's image."""
        return camera.size

    def collate(self, samples: Sequence[Sample], classes: Sequence[str]) -> Batch:
        """Stacks samples as the network reads them, with labels that index `classes`."""
        return collate(samples, classes, self.size)

    def fit(self, image: Tensor, camera: Camera) -> tuple[Tensor, Camera]:
        """The image that `predict` is given, and the camera of that image."""
        size = self.size(camera)
        return resize(image, size), camera.with_size(size)

    def exported_fit(self) -> nn.Module | None:
        """A module that does the work of `fit` at the start of an exported graph, or None.

        It takes images and projections, and returns them fitted. With None, the graph gives its
        inputs to `predict` as they are.
        """
        return None

    def frame(self, images: Tensor, projections: Tensor) -> Framed:
        """The part of the fitting that runs on the device, on a batch."""
        return Framed(images, projections)

    def restore(self, prediction: Prediction, camera: Camera) -> Prediction:
        """A prediction for the image that `fit` gave, as one for the original with this camera."""
        instances = prediction.instances.resized(prediction.scene.camera.size, camera.size)
        scene = replace(prediction.scene, camera=camera)
        return prediction._replace(scene=scene, instances=instances)


@dataclass(frozen=True, kw_only=True)
class Stretch(Transform):
    """Stretches every image to one size."""

    width: int
    height: int

    def size(self, camera: Camera) -> Size:
        return Size(self.height, self.width)

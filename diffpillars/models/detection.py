"""The methods of a model that finds objects, which all rest on its `predict`."""

import inspect
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from diffpillars.datasets.base import Writer
from diffpillars.errors import InputError, UnexplainedImage, require_type
from diffpillars.images import ImageLike, Size, as_image, resize, save_image
from diffpillars.models.inference import inference
from diffpillars.models.protocols import CameraEstimator, SceneChecker
from diffpillars.structures import Camera, Instances, MeshPredictor, Prediction, Sample, Scene
from diffpillars.structures.camera import LEVEL_CAMERAS
from diffpillars.transforms import Transform

CPU_BATCH_PIXELS = 2**18
GPU_BATCH_PIXELS = 2**21
MAX_BATCH_SIZE = 64


class _Fitted(NamedTuple):
    """An image that waits for its batch."""

    position: int  # among the given images
    original: Camera
    image: Tensor
    camera: Camera


class DetectionMixin:
    """A mixin for a `Model` that finds objects. The model needs `classes` and `predict`."""

    if TYPE_CHECKING:  # `Model` has these
        fingerprint: str | None
        weights_path: Path | None

        @cached_property
        def classes(self) -> tuple[str, ...]: ...
        @cached_property
        def input_transform(self) -> Transform: ...
        @property
        def device(self) -> torch.device: ...

    def predict(self, images: Tensor, projections: Tensor) -> Instances:
        """The padded objects in images ``[B, 3, H, W]`` with projections ``[B, 3, 4]``."""
        raise InputError(f"{type(self).__name__} finds no objects: it has no `predict` method")

    def reconstruct(self, image: ImageLike, camera: Camera | None = None, **options: Any) -> Scene:
        """The scene in an image, with its objects by falling score.

        Raises:
            UnexplainedImage: if the model can tell that it has failed, unless `force` is True.
        """
        return self.reconstruct_batch([image], [camera], **options)[0]

    def reconstruct_batch(
        self,
        images: Sequence[ImageLike] | Tensor,
        cameras: Sequence[Camera | None] | Camera | None = None,
        *,
        force: bool = False,
        **options: Any,
    ) -> list[Scene]:
        """A scene for each image. `cameras` is one for each image, one for all, or None."""
        scenes = [found.scene for found in self.predict_images(images, cameras, **options)]
        if force or not isinstance(self, SceneChecker):
            return scenes
        for index, (image, scene) in enumerate(zip(images, scenes, strict=True)):
            try:
                self.check_explained(image, scene)
            except UnexplainedImage as error:
                if len(scenes) == 1:
                    raise
                raise UnexplainedImage(f"Image {index}: {error.reason}") from error
        return scenes

    @inference
    def predict_images(
        self,
        images: Sequence[ImageLike] | Tensor,
        cameras: Sequence[Camera | None] | Camera | None = None,
        *,
        min_score: float | None = None,
        **options: Any,
    ) -> list[Prediction]:
        """A scene and its `Instances` for each image. It does not check the scenes.

        Only boxes that score above `min_score` are kept. It replaces the model's own cut if
        `predict` has an argument of that name, as it has in the package's models.
        """
        cut = score_cut(min_score)
        if cut and "min_score" in inspect.signature(self.predict).parameters:
            options |= cut
        is_stack = isinstance(images, Tensor | np.ndarray) and images.ndim == 4
        if isinstance(images, ImageLike) and not is_stack:
            raise InputError("images must be a list, or a tensor [B, 3, H, W]: got a single image")
        if not isinstance(cameras, Sequence):
            cameras = [cameras] * len(images)
        if len(cameras) != len(images):
            raise InputError(f"there are {len(images)} images, but {len(cameras)} cameras")

        waiting: dict[Size, list[_Fitted]] = defaultdict(list)
        found: dict[int, Prediction] = {}
        for index, (image, camera) in enumerate(zip(map(as_image, images), cameras, strict=True)):
            if camera is None:
                camera = camera_for(self, image)
            fitted = _Fitted(index, camera, *self._fit(image, camera))
            size = fitted.camera.size
            waiting[size].append(fitted)
            if len(waiting[size]) >= inference_batch_size(size, self.device):
                found |= self._run(waiting.pop(size), options)
        for batch in waiting.values():
            found |= self._run(batch, options)
        predictions = [found[index] for index in range(len(images))]
        if min_score is None:
            return predictions
        return [each.select(each.instances.scores > min_score) for each in predictions]

    def inputs(self, images: Sequence[Tensor], cameras: Sequence[Camera]) -> tuple[Tensor, Tensor]:
        """The arguments of `predict`, on the model's device and at the first image's input size."""
        fitted = [self._fit(*pair) for pair in zip(images, cameras, strict=True)]
        size = fitted[0][1].size
        pixels = [resize(image, size) for image, _ in fitted]
        return self._stack(pixels, [camera.with_size(size) for _, camera in fitted])

    def default_camera(self, size: Size) -> Camera:
        """The camera that the model assumes for an image that comes without one."""
        raise InputError(
            f"this model needs the image's camera: give it as --camera. {LEVEL_CAMERAS}"
        )

    def draw(self, sample: Sample, prediction: Prediction) -> Tensor:
        """A picture ``[3, H, W]`` of the predicted boxes, in the image and from above."""
        from diffpillars.viz.boxes import boxes_figure  # matplotlib is slow to import

        return boxes_figure(sample, prediction.scene, self.classes)

    def visualize(self, sample: Sample) -> Tensor | None:
        """A picture of the model's work on a sample, for the training log, or None."""
        return self.draw(sample, *self.predict_images([sample.image], sample.camera))

    def writers(self, pictures: bool) -> Mapping[str, Writer]:
        """The files that `detect` writes for this model, besides the data set's result files."""

        def write(sample: Sample, prediction: Prediction, path: Path) -> None:
            save_image(self.draw(sample, prediction), path)

        return {"pictures/{}.png": write} if pictures else {}

    def _fit(self, image: Tensor, camera: Camera) -> tuple[Tensor, Camera]:
        require_type("camera", camera, Camera)
        camera.check_image(image)
        camera.check_pose()
        return self.input_transform.fit(image, camera)

    def _stack(self, images: Sequence[Tensor], cameras: Sequence[Camera]) -> tuple[Tensor, Tensor]:
        projections = torch.stack([camera.projection() for camera in cameras])
        return torch.stack([*images]).to(self.device), projections.to(self.device)

    def _run(self, batch: Sequence[_Fitted], options: Mapping[str, Any]) -> dict[int, Prediction]:
        """The restored predictions for images of one size, by their positions."""
        cameras = [each.camera for each in batch]
        images, projections = self._stack([each.image for each in batch], cameras)
        predictions = self._predictions(images, projections, cameras, **options)
        return {
            each.position: self.input_transform.restore(prediction, each.original)
            for each, prediction in zip(batch, predictions, strict=True)
        }

    def _predictions(
        self, images: Tensor, projections: Tensor, cameras: Sequence[Camera], **options: Any
    ) -> list[Prediction]:
        """Each fitted image's prediction. A model overrides this to find more than `predict`."""
        return self._unbatched(self.predict(images, projections, **options), cameras)

    def _unbatched(self, found: Instances, cameras: Sequence[Camera]) -> list[Prediction]:
        """Splits a padded batch into each image's prediction, on the CPU and by falling score."""
        found = as_instances(found).map(Tensor.cpu)
        if found.labels.dim() != 2 or (found.labels >= len(self.classes)).any():
            raise InputError(
                f"`predict` must return labels [B, N] that index the model's classes, "
                f"{self.classes}, got {found.labels.unique().tolist()} in the shape "
                f"{list(found.labels.shape)}"
            )
        faces = self.templates.faces if isinstance(self, MeshPredictor) else None
        predictions = []
        for b, camera in enumerate(cameras):
            order = found.scores[b].argsort(descending=True, stable=True)
            rows = found.select(b, order[found.labels[b, order] >= 0])
            scene = Scene(camera, (), rows.scene_objects(self.classes), self.fingerprint)
            predictions.append(Prediction(scene, rows, faces))
        return predictions


def as_instances(found: object) -> Instances:
    """What a `predict` has returned, which may be a tuple of boxes, labels and scores."""
    if isinstance(found, tuple):
        found = Instances(*found)
    require_type("what `predict` returns for a batch", found, Instances)
    return cast(Instances, found)


def score_cut(min_score: float | None) -> dict[str, float]:
    """The keyword of `predict_images` for this cut, if there is one."""
    if min_score is None:
        return {}
    if not (isinstance(min_score, Real) and 0 <= min_score <= 1):
        raise InputError(f"--min-score must be between 0 and 1, got {min_score!r}")
    return {"min_score": float(min_score)}


def camera_for(model: DetectionMixin, image: Tensor) -> Camera:
    """The camera of an image that comes without one: the model's estimate, or else its default."""
    if isinstance(model, CameraEstimator):
        return model.camera_for(image)
    return model.default_camera(Size.of(image))


def inference_batch_size(size: Size, device: torch.device) -> int:
    """How many fitted images of this size run together, so that memory stays bounded."""
    pixels = CPU_BATCH_PIXELS if device.type == "cpu" else GPU_BATCH_PIXELS
    return min(max(pixels // math.prod(size), 1), MAX_BATCH_SIZE)

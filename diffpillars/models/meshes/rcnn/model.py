"""The base class of the models that find each car's pose and mesh with a Keypoint R-CNN."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from diffpillars.datasets.apollo.dataset import apollo_camera
from diffpillars.datasets.apollo.evaluation import RESULT_FILES
from diffpillars.datasets.base import DetectionDataset, Writer
from diffpillars.datasets.catalog import as_dataset
from diffpillars.errors import InputError
from diffpillars.images import ImageLike, Size, save_image
from diffpillars.models.base import Model
from diffpillars.models.detection import DetectionMixin
from diffpillars.models.meshes.rcnn.config import MeshDetectorConfig
from diffpillars.models.meshes.rcnn.heads import MeshHeads
from diffpillars.models.meshes.rcnn.rcnn import Detections2D, KeypointRcnn
from diffpillars.models.setup import RunSetup
from diffpillars.runtime.console import log
from diffpillars.structures import (
    Batch,
    Camera,
    Instances,
    MeshPredictor,
    Prediction,
    Sample,
    meshes,
)
from diffpillars.structures.boxes_2d import nms
from diffpillars.structures.meshes import Mesh
from diffpillars.viz.meshes import from_above, overlay

Config = TypeVar("Config", bound=MeshDetectorConfig)


class MeshDetector(DetectionMixin, Model[Config]):
    """A detector of poses and meshes. A subclass gives its heads, `losses_3d` and `estimate`.

    Call `prepare` before training it in a loop of your own, so that it has its templates.
    """

    title: ClassVar[str]
    """The model's name in messages."""
    keypoint_weight: ClassVar[float] = 1.0
    channels_last = True
    saves_float16 = True
    infers_in_float32 = False
    classes = ("car",)
    inference_fields = "max_objects", "rcnn.candidates", "rcnn.proposals"

    def __init__(self, config: Config, heads: Callable[[Config], MeshHeads]) -> None:
        super().__init__(config)
        self.rcnn = KeypointRcnn(config)
        self.heads = heads(config)
        self._has_templates = False  # as last seen: looking waits for the device

    def losses_3d(
        self, found: Detections2D, true: Instances, projections: Tensor
    ) -> dict[str, Tensor]:
        """The weighted terms of the 3D heads. `true` holds the true car of each detection."""
        raise NotImplementedError

    def estimate(self, found: Detections2D, projections: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Poses ``[B, N, 6]``, meshes ``[B, N, V, 3]``, and a factor on each score ``[B, N]``."""
        raise NotImplementedError

    def suppress(self, cars: Instances) -> Tensor:
        """The indices of one image's cars that NMS keeps, by falling score. -1 is padding."""
        config = self.config
        boxes = cars.boxes_2d[None]
        scores = cars.scores[None]
        return nms(boxes, scores, config.nms_iou, config.max_objects)[0]

    @property
    def templates(self) -> Mesh:
        return Mesh(self.heads.templates.cpu(), self.heads.faces.cpu())

    @property
    def generated_data(self) -> str | None:
        return None if self.config.rcnn.imagenet else "streets"  # which suit the small preset only

    def fit_config(self, setup: RunSetup) -> Config:
        """Fits the data's templates, keypoints and busiest image. A random backbone is unfrozen."""
        config = super().fit_config(setup)
        dataset = setup.dataset
        most = max((cars.count for cars in dataset.annotations()), default=0)
        fitted = config.with_room_for(most)
        if fitted != config:
            log(
                f"An image holds {most} cars, so the model will keep {fitted.rcnn.proposals[1]} "
                f"proposals, {fitted.rcnn.candidates} candidates and {fitted.max_objects} cars."
            )
        backbone = fitted.rcnn.backbone
        if not setup.is_pretrained:
            backbone = replace(backbone, frozen=False)
        templates, keypoints = self._labels_of(dataset)
        rcnn = replace(fitted.rcnn, backbone=backbone)
        return replace(fitted, rcnn=rcnn, templates=templates.counts, keypoints=keypoints)

    def prepare(self, dataset: Any) -> None:
        dataset = as_dataset(dataset, "train")
        templates, keypoints = self._labels_of(dataset)
        if keypoints != self.config.keypoints:
            raise InputError(f"the data needs a model whose `keypoints` is {keypoints}")
        super().prepare(dataset)
        if not self.templates.matches(templates):
            self.heads.set_templates(templates)
        self._has_templates = True

    def check_labels(self, images: Sequence[Instances], dataset: DetectionDataset) -> Iterator[str]:
        most = max((cars.count for cars in images), default=0)
        if self.config.with_room_for(most) != self.config:
            yield f"An image holds {most} cars: build it from `config.with_room_for({most})`."

    def load_imagenet(self) -> None:
        if self.config.rcnn.imagenet:
            self.config.rcnn.backbone.load_imagenet(self.rcnn.backbone)

    def warm_start(self, source: Model[Any]) -> list[str]:
        """Copies the weights, apart from the data's buffers and a shape head of other templates."""
        own = {name: t.clone() for name, t in self.heads.state_dict().items()}
        is_alike = isinstance(source, MeshPredictor) and source.templates.matches(self.templates)
        missing = super().warm_start(source)
        shape = [] if is_alike else [name for name in own if name.startswith("shape.")]
        buffers = [name for name, _ in self.heads.named_buffers(recurse=False)]
        self.heads.load_state_dict({name: own[name] for name in buffers + shape}, strict=False)
        fresh = missing + [f"heads.{name}" for name in shape]
        return list(dict.fromkeys(fresh))

    def networks(self) -> list[nn.Module]:
        return [self.rcnn.backbone, self.rcnn.pyramid]

    def losses(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        learns_keypoints, learns_3d = self.loss_phase(progress)
        if batch.instances.poses is None or batch.instances.keypoints is None:
            raise InputError(
                f"{self.title} learns from cars with poses and keypoints, and these have none"
            )
        self._has_templates = self._has_templates or bool(self.heads.faces.any())
        if not self._has_templates:
            raise InputError(
                f"{self.title} has no template meshes yet: call model.prepare(dataset) first"
            )
        found, true, terms = self.rcnn.losses(batch.images, batch.instances)
        # A term that does not count yet gets a weight of 0, so that every parameter has a gradient.
        keypoint_weight = self.keypoint_weight if learns_keypoints else 0.0
        weight_3d = 1.0 if learns_3d else 0.0
        terms["keypoints"] = terms["keypoints"] * keypoint_weight
        terms_3d = self.losses_3d(found, true, batch.projections)
        return terms | {name: term * weight_3d for name, term in terms_3d.items()}

    def loss_phase(self, progress: float) -> tuple[bool, bool]:
        return progress >= self.config.keypoints_from, progress >= self.config.solids_from

    def predict(
        self, images: Tensor, projections: Tensor, *, min_score: float | None = None
    ) -> Instances:
        """The cars, with their poses, meshes and keypoints. This waits for the device."""
        found, cars = self._candidates(images, projections, min_score)
        cars = cars.gather(self._nms(cars, found.counts))
        if self.config.rcnn.classify:
            return cars
        nearest = torch.cdist(cars.vertices.flatten(2), self.heads.templates.flatten(1)).argmin(-1)
        return replace(cars, ids=nearest.where(cars.labels >= 0, -1))

    def predict_images(self, *arguments: Any, **options: Any) -> list[Prediction]:
        """A scene and its cars for each image, with the cars' areas."""
        predictions = super().predict_images(*arguments, **options)
        return [self._with_areas(prediction) for prediction in predictions]

    def default_camera(self, size: Size) -> Camera:
        focal = self.config.default_focal
        return replace(Camera.level(focal, size), nominal=True) if focal else apollo_camera(size)

    def find_cars(self, image: ImageLike, camera: Camera | None = None) -> Instances:
        """One image's cars by falling score, on the CPU and in the image's own pixels."""
        return self.predict_images([image], [camera])[0].instances

    def visualize(self, sample: Sample) -> Tensor:
        return overlay(sample, *self.predict_images([sample.image], sample.camera))

    def writers(self, pictures: bool) -> Mapping[str, Writer]:
        """ApolloCar3D's result files and two pictures of the meshes, for images from anywhere."""

        def write_overlay(sample: Sample, prediction: Prediction, path: Path) -> None:
            save_image(overlay(sample, prediction), path)

        def write_from_above(sample: Sample, prediction: Prediction, path: Path) -> None:
            save_image(from_above(sample, prediction), path)

        own = {"overlays/{}.png": write_overlay, "above/{}.png": write_from_above}
        return {**RESULT_FILES, **own, **super().writers(pictures)}

    def _candidates(
        self, images: Tensor, projections: Tensor, min_score: float | None = None
    ) -> tuple[Detections2D, Instances]:
        """The 2D detections, and the car that the 3D heads make of each, before the final NMS."""
        found, ids, probabilities = self.rcnn(images, min_score)
        poses, vertices, certainty = self.estimate(found, projections)
        cars = Instances(
            meshes.upright_boxes(vertices, poses, projections),
            torch.zeros_like(ids),
            probabilities * certainty,
            boxes_2d=found.boxes_2d,
            poses=poses,
            ids=ids,
            vertices=vertices,
            keypoints=found.keypoints,
        )
        return found, cars

    def _with_areas(self, prediction: Prediction) -> Prediction:
        """Adds each car's area, which is its number of visible pixels in the original image."""
        cars = prediction.instances
        faces = self.heads.faces.cpu()
        with torch.autocast("cpu", enabled=False):
            mesh = meshes.merge_meshes(meshes.apply_poses(cars.vertices, cars.poses), faces)
        face = meshes.rasterize(prediction.scene.camera, mesh).face
        areas = torch.bincount(face[face >= 0] // len(faces), minlength=cars.count).float()
        return prediction._replace(instances=replace(cars, areas=areas))

    def _nms(self, cars: Instances, counts: Tensor) -> Tensor:
        """The indices ``[B, M]`` of the cars that are kept, padded with -1."""
        kept = []
        for image, count in enumerate(counts.tolist()):
            index = self.suppress(cars.select(image, slice(count)))
            kept.append(index[index >= 0][: self.config.max_objects])
        return pad_sequence(kept, batch_first=True, padding_value=-1)

    def _labels_of(self, dataset: DetectionDataset) -> tuple[Mesh, int]:
        """The data's templates, and its number of keypoints."""
        if dataset.templates is None or (keypoints := dataset[0].instances.keypoints) is None:
            raise InputError(
                f"{self.title} needs cars with poses, keypoints and template meshes, as in "
                f"ApolloCar3D's or Pascal3D+'s layout, and {dataset.name} has no "
                f"{'templates' if dataset.templates is None else 'keypoints'}"
            )
        return dataset.templates, keypoints.shape[1]

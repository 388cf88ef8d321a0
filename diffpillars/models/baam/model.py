"""The whole model: a Keypoint R-CNN, the 3D heads, and NMS on the ground plane."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import dp_kernels
from diffpillars.console import log
from diffpillars.datasets.apollo.dataset import apollo_camera
from diffpillars.datasets.apollo.evaluation import RESULT_FILES
from diffpillars.datasets.base import DetectionDataset, Writer
from diffpillars.datasets.catalog import as_dataset
from diffpillars.errors import InputError
from diffpillars.images import ImageLike, save_image
from diffpillars.models.baam import rpn
from diffpillars.models.baam.config import BaamConfig
from diffpillars.models.baam.heads import Heads
from diffpillars.models.baam.rcnn import Detections2D, KeypointRcnn
from diffpillars.models.base import Model
from diffpillars.structures import Batch, Camera, Instances, Prediction, Sample, meshes
from diffpillars.structures.meshes import Mesh
from diffpillars.viz.meshes import from_above, overlay

# BAAM weighs the mesh by 3 and the rotated mesh by 0.1, on templates that are 2.85 times too small.
LOSS_WEIGHTS_3D = {"translation": 0.5, "rotation": 1.0, "mesh": 3 / 2.85, "rotated": 0.1 / 2.85}
LOSS_WEIGHTS_3D |= {"translated": 0.01, "posed": 0.01}
KEYPOINT_WEIGHT = 0.1


class Baam(Model[BaamConfig]):
    """Call `prepare` before training it in a loop of your own, so that it has its templates."""

    schema = BaamConfig
    channels_last = saves_float16 = True
    classes = ("car",)
    inference_fields = "max_objects", "rcnn.candidates", "rcnn.proposals"
    version_1_names = {  # noqa: RUF012
        "proposer": "rpn",
        "points": "keypoints",
        "trust": "keypoint_gate",
        "placing": "translation_features",
        "turning": "rotation_features",
        "shares": "fusion_weights",
    }

    def __init__(self, config: BaamConfig) -> None:
        super().__init__(config)
        self.rcnn, self.heads = KeypointRcnn(config), Heads(config)
        self._has_templates = False  # as last seen: looking waits for the device

    @property
    def templates(self) -> Mesh:
        return Mesh(self.heads.templates.cpu(), self.heads.faces.cpu())

    @property
    def generated_data(self) -> str | None:
        return None if self.config.rcnn.imagenet else "streets"  # which suit the small preset only

    def fit_config(
        self, dataset: DetectionDataset, classes: Sequence[str], imagenet: bool
    ) -> BaamConfig:
        """Makes room for the image with the most cars, and unfreezes a random backbone."""
        config = super().fit_config(dataset, classes, imagenet)
        most = max((cars.count for cars in dataset.annotations()), default=0)
        if (fitted := config.with_room_for(most)) != config:
            log(
                f"An image holds {most} cars, so the model will keep {fitted.rcnn.proposals[1]} "
                f"proposals, {fitted.rcnn.candidates} candidates and {fitted.max_objects} cars."
            )
        backbone = replace(fitted.rcnn.backbone, frozen=fitted.rcnn.backbone.frozen and imagenet)
        return replace(fitted, rcnn=replace(fitted.rcnn, backbone=backbone))

    def prepare(self, dataset: Any) -> None:
        dataset = as_dataset(dataset, "train")
        if dataset.templates is None:
            raise InputError(
                f"BAAM needs cars with poses, keypoints and template meshes, as in ApolloCar3D's "
                f"layout, and {dataset.name} has no templates"
            )
        super().prepare(dataset)
        if not self.templates.matches(dataset.templates):
            self.heads.set_templates(dataset.templates)
        self._has_templates = True

    def check_labels(self, images: Sequence[Instances], dataset: DetectionDataset) -> Iterator[str]:
        most = max((cars.count for cars in images), default=0)
        if self.config.with_room_for(most) != self.config:
            yield f"An image holds {most} cars: build it from `config.with_room_for({most})`."

    def load_imagenet(self) -> None:
        if self.config.rcnn.imagenet:
            self.config.rcnn.backbone.load_imagenet(self.rcnn.backbone)

    def load_matching(self, source: Model[Any]) -> list[str]:
        """It keeps its own templates, and its own shape head if the source's templates differ."""
        own = {name: t.clone() for name, t in self.heads.state_dict().items()}
        is_alike = source.templates is not None and source.templates.matches(self.templates)
        missing = super().load_matching(source)
        shape = [] if is_alike else [name for name in own if name.startswith("shape.")]
        self.heads.load_state_dict(
            {x: own[x] for x in ("templates", "faces", *shape)}, strict=False
        )
        return [*dict.fromkeys([*missing, *(f"heads.{name}" for name in shape)])]

    def networks(self) -> list[nn.Module]:
        return [self.rcnn.backbone, self.rcnn.pyramid]

    def losses(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        config = self.config
        if batch.instances.poses is None or batch.instances.keypoints is None:
            raise InputError("BAAM learns from cars with poses and keypoints, and these have none")
        self._has_templates = self._has_templates or bool(self.heads.faces.any())
        if not self._has_templates:
            raise InputError("BAAM has no template meshes yet: call model.prepare(dataset) first")
        found, true, terms = self.rcnn.losses(batch.images, batch.instances)
        terms["keypoints"] = (
            terms["keypoints"] * KEYPOINT_WEIGHT * (progress >= config.keypoints_from)
        )
        terms_3d = self.heads.losses(self.heads(found, batch.projections), true, found.exists)
        counts = progress >= config.solids_from
        return terms | {name: terms_3d[name] * (w * counts) for name, w in LOSS_WEIGHTS_3D.items()}

    def loss_phase(self, progress: float) -> tuple[bool, bool]:
        return progress >= self.config.keypoints_from, progress >= self.config.solids_from

    def predict(self, images: Tensor, projections: Tensor) -> Instances:
        """The cars, with their poses, meshes and keypoints. This waits for the device."""
        found, ids, probabilities = self.rcnn(images)
        poses, log_variance, vertices = self.heads(found, projections)
        scores = probabilities * (-(log_variance / 2).exp()).exp()
        cars = Instances(
            meshes.upright_boxes(vertices, poses, projections),
            torch.zeros_like(ids),
            scores,
            boxes_2d=found.boxes_2d,
            poses=poses,
            ids=ids,
            vertices=vertices,
            keypoints=found.keypoints,
        )
        cars = cars.gather(self._nms(found, poses, scores))
        if self.config.rcnn.classify:
            return cars
        nearest = torch.cdist(cars.vertices.flatten(2), self.heads.templates.flatten(1)).argmin(-1)
        return replace(cars, ids=nearest.where(cars.labels >= 0, -1))

    def default_camera(self, size: tuple[int, int]) -> Camera:
        return apollo_camera(size)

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

    def _predictions(
        self, images: Sequence[Tensor], cameras: Sequence[Camera], **options: Any
    ) -> list[Prediction]:
        """Adds each car's area, which is its number of visible pixels in the original image."""
        predictions, faces = [], self.heads.faces.cpu()
        for scene, cars, _ in super()._predictions(images, cameras, **options):
            with torch.autocast("cpu", enabled=False):
                mesh = meshes.merge_meshes(meshes.apply_poses(cars.vertices, cars.poses), faces)
            face = meshes.rasterize(scene.camera, mesh).face
            areas = torch.bincount(face[face >= 0] // len(faces), minlength=cars.count).float()
            predictions.append(Prediction(scene, replace(cars, areas=areas), faces))
        return predictions

    def _nms(self, found: Detections2D, poses: Tensor, scores: Tensor) -> Tensor:
        """``[B, M]``: the indices of the cars that are kept, padded with -1."""
        config, kept = self.config, []
        for b, count in enumerate(found.counts.tolist()):
            own = scores[b, :count]
            if config.nms == "3d":
                index = dp_kernels.nms_center(poses[b, :count, 3::2], own, config.nms_window)
            else:
                boxes = found.boxes_2d[b, None, :count]
                (index,) = rpn.nms(boxes, own[None], config.nms_iou, config.max_objects)
            kept.append(index[index >= 0][: config.max_objects])
        return pad_sequence(kept, batch_first=True, padding_value=-1)

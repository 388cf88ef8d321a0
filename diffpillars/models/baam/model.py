"""The whole model."""

from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn

import dp_kernels
from diffpillars.data.samples import Batch
from diffpillars.errors import InputError
from diffpillars.geometry import Camera, Scene
from diffpillars.geometry.cars import Cars, Mesh, as_scene, merged, posed, seen_by
from diffpillars.images import as_image
from diffpillars.models.baam import proposals
from diffpillars.models.baam.config import BaamConfig
from diffpillars.models.baam.heads import Heads, Solids
from diffpillars.models.baam.rcnn import KeypointRcnn, Sightings
from diffpillars.models.base import Model, inference

# BAAM weighs the mesh by 3 and the rotated mesh by 0.1, on templates that are 2.85 times too small.
SOLID_WEIGHTS = {"translation": 0.5, "rotation": 1.0, "mesh": 3 / 2.85, "rotated": 0.1 / 2.85}
SOLID_WEIGHTS |= {"translated": 0.01, "posed": 0.01}
KEYPOINT_WEIGHT = 0.1


class Baam(Model[BaamConfig]):
    schema = BaamConfig

    def __init__(self, config: BaamConfig) -> None:
        super().__init__(config)
        self.rcnn, self.heads = KeypointRcnn(config), Heads(config)

    @property
    def classes(self) -> tuple[str, ...]:
        return ("car",)

    @property
    def templates(self) -> Mesh:
        """Those of its training data. Its meshes have their faces."""
        return Mesh(self.heads.templates.cpu(), self.heads.faces.cpu())

    def input_size(self, size: tuple[int, int]) -> tuple[int, int]:
        return self.config.image_size[::-1]

    def networks(self) -> list[nn.Module]:
        return [self.rcnn.backbone, self.rcnn.pyramid]

    def load_imagenet(self) -> None:
        if self.config.rcnn.imagenet:
            self.config.rcnn.backbone.load_imagenet(self.rcnn.backbone)

    def losses(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        config, views = self.config, batch.inputs
        if views.cars is None:
            raise InputError("BAAM learns from cars with poses and keypoints, and these have none")
        seen, true, terms = self.rcnn.learn(views.images, views.cars)
        terms["keypoints"] = (
            terms["keypoints"] * KEYPOINT_WEIGHT * (progress >= config.keypoints_from)
        )
        solid = self.heads.losses(self.heads(seen, views.projections), true, seen.exists)
        counts = progress >= config.solids_from
        return terms | {name: solid[name] * (w * counts) for name, w in SOLID_WEIGHTS.items()}

    def loss_phase(self, progress: float) -> tuple[bool, bool]:
        return progress >= self.config.keypoints_from, progress >= self.config.solids_from

    @inference
    def find_cars(self, image: Tensor | Image.Image | str | Path, camera: Camera | None) -> Cars:
        """By falling score, on the CPU, in the image's own pixels. Areas count what is in view."""
        if camera is None:
            raise InputError("BAAM needs the image's camera")
        images, projections = self.inputs([as_image(image)], [camera])
        seen, ids, chances = self.rcnn(images)
        found = self.heads(seen, projections)
        scores = chances * (-(found.log_variance / 2).exp()).exp()
        kept = self._survivors(seen, found, scores)
        vertices, ids = found.vertices[0, kept], ids[0, kept]
        if not self.config.rcnn.classify:
            ids = torch.cdist(vertices.flatten(1), self.heads.templates.flatten(1)).argmin(dim=1)

        poses, faces = found.poses[0, kept], self.heads.faces
        face = seen_by(camera, merged(posed(vertices, poses), faces)).face
        areas = torch.bincount(face[face >= 0] // len(faces), minlength=len(kept)).float()
        rest = seen.outlines[0, kept], seen.keypoints[0, kept], vertices
        cars = Cars(*(x.cpu() for x in (poses, ids, scores[0, kept], areas, *rest)))
        return cars.resized(images.shape[2:], camera.size)._replace(areas=cars.areas)

    def reconstruct(
        self, image: Tensor | Image.Image | str | Path, camera: Camera | None = None
    ) -> Scene:
        """The upright boxes about the meshes of `find_cars`."""
        cars = self.find_cars(image, camera)
        assert camera is not None
        return as_scene(cars, camera, self.fingerprint)

    def _survivors(self, seen: Sightings, found: Solids, scores: Tensor) -> Tensor:
        config, count = self.config, int(seen.counts[0])
        if config.nms == "3d":
            centers = found.poses[0, :count, 3::2]
            kept = dp_kernels.nms_center(centers, scores[0, :count], config.nms_window)
            return kept[: config.max_objects]
        kept = proposals.nms(
            seen.outlines[:, :count], scores[:, :count], config.nms_iou, config.max_objects
        )
        return kept[kept >= 0]

"""The whole model: a Keypoint R-CNN, the 3D heads, and NMS on the ground plane."""

from torch import Tensor

import dp_kernels
from diffpillars.images import ImageLike, as_image
from diffpillars.models.inference import inference
from diffpillars.models.meshes.baam.config import BaamConfig
from diffpillars.models.meshes.baam.heads import Heads
from diffpillars.models.meshes.rcnn.model import MeshDetector
from diffpillars.models.meshes.rcnn.rcnn import Detections2D
from diffpillars.structures import Camera, Instances

# BAAM weighs the mesh by 3 and the rotated mesh by 0.1, on templates that are 2.85 times too small.
LOSS_WEIGHTS_3D = {
    "translation": 0.5,
    "rotation": 1.0,
    "mesh": 3 / 2.85,
    "rotated": 0.1 / 2.85,
    "translated": 0.01,
    "posed": 0.01,
}


class Baam(MeshDetector[BaamConfig]):
    """BAAM, with bi-contextual attention for the poses and attention-guided meshes."""

    schema = BaamConfig
    title = "BAAM"
    keypoint_weight = 0.1
    heads: Heads

    def __init__(self, config: BaamConfig) -> None:
        super().__init__(config, Heads)

    def losses_3d(
        self, found: Detections2D, true: Instances, projections: Tensor
    ) -> dict[str, Tensor]:
        terms = self.heads.losses(self.heads(found, projections), true, found.exists)
        return {name: terms[name] * weight for name, weight in LOSS_WEIGHTS_3D.items()}

    def estimate(self, found: Detections2D, projections: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The poses, the meshes, and a factor on each score that falls as its depth gets unsure."""
        poses, log_variance, vertices = self.heads(found, projections)
        return poses, vertices, (-(log_variance / 2).exp()).exp()

    @inference
    def relations(self, image: ImageLike, camera: Camera) -> Tensor:
        """BCA's scores ``[n, n]`` between the cars of `find_cars`, as a mean over its heads.

        A row sums to less than 1 if it also attends to candidates that NMS has dropped.
        """
        images, projections = self.inputs([as_image(image)], [camera])
        found, cars = self._candidates(images, projections)
        kept = self._nms(cars, found.counts)[0]
        scores = self.heads.relations(found, projections)[0]
        return scores[kept][:, kept].cpu()

    def suppress(self, cars: Instances) -> Tensor:
        if self.config.nms == "2d":
            return super().suppress(cars)
        x_and_z = cars.poses[:, 3::2]
        return dp_kernels.nms_center(x_and_z, cars.scores, self.config.nms_window)

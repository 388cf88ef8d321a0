"""The base class of the 3D heads, and the inputs and the loss that all of them have."""

import torch
from torch import Tensor, nn

from diffpillars.errors import InputError
from diffpillars.models.meshes.rcnn.config import MeshDetectorConfig
from diffpillars.models.meshes.rcnn.rcnn import Detections2D
from diffpillars.models.meshes.rcnn.shapes import ShapeHead
from diffpillars.structures import geometry
from diffpillars.structures.boxes_2d import center_and_size
from diffpillars.structures.meshes import Mesh


class MeshHeads(nn.Module):
    """The base of the 3D heads. It holds the templates, and a subclass's `shape` makes meshes."""

    templates: Tensor
    faces: Tensor
    shape: ShapeHead

    def __init__(self, config: MeshDetectorConfig) -> None:
        super().__init__()
        count, vertices, faces = config.templates
        self.register_buffer("templates", torch.zeros(count, vertices, 3))
        self.register_buffer("faces", torch.zeros(faces, 3, dtype=torch.int64))

    def set_templates(self, templates: Mesh) -> None:
        """Copies the data set's templates into buffers, so that weights files carry them."""
        if templates.counts != Mesh(self.templates, self.faces).counts:
            raise InputError(f"the data needs a model whose `templates` is {templates.counts}")
        self.templates.copy_(templates.vertices)
        self.faces.copy_(templates.faces)
        self.shape.set_templates(templates.vertices.flatten(1))


def normalized_geometry(found: Detections2D, projections: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The detections on the plane at depth 1, which makes them independent of the intrinsics.

    Returns the boxes' centres and sizes ``[B, N, 4]``, the keypoints ``[B, N, K, 2]``, and their
    confidences ``[B, N, K, 1]``. A keypoint with no confidence is at (0, 0).
    """
    focal, principal = geometry.intrinsics(projections)
    center, size = center_and_size(found.boxes_2d)
    boxes = torch.cat([(center - principal) / focal, size / focal], dim=-1)
    points, confidence = found.keypoints.split([2, 1], dim=-1)
    points = ((points - principal[:, None]) / focal[:, None]).where(confidence > 0, 0)
    return boxes, points, confidence


def rotation_loss(angles: Tensor, true: Tensor) -> Tensor:
    """The L1 distance between Euler angles ``[..., 3]``, each taken the short way round."""
    return geometry.wrapped(angles - true).abs().sum(dim=-1)

"""The whole model: a Keypoint R-CNN, the fused features' heads, and 2D NMS."""

from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from diffpillars.datasets.catalog import as_dataset
from diffpillars.datasets.landmarks import landmarks_of
from diffpillars.models.meshes.gsnet.config import GsnetConfig
from diffpillars.models.meshes.gsnet.heads import Heads
from diffpillars.models.meshes.gsnet.losses import hybrid_losses
from diffpillars.models.meshes.rcnn.model import MeshDetector
from diffpillars.models.meshes.rcnn.rcnn import Detections2D
from diffpillars.runtime.console import log
from diffpillars.structures import Instances


class Gsnet(MeshDetector[GsnetConfig]):
    """GSNet, whose losses also keep the meshes consistent with keypoints and with the ground."""

    schema = GsnetConfig
    title = "GSNet"
    heads: Heads

    def __init__(self, config: GsnetConfig) -> None:
        super().__init__(config, Heads)

    def prepare(self, dataset: Any) -> None:
        """Takes the templates, and the landmarks that the consistency and wheels' terms need."""
        dataset = as_dataset(dataset, "train")
        super().prepare(dataset)
        self.heads.set_landmarks(landmarks_of(dataset))
        if unknown := int((self.heads.landmarks < 0).all(dim=0).sum()):
            log(f"{unknown} keypoints have no landmark, so the consistency term leaves them out.")

    def losses_3d(
        self, found: Detections2D, true: Instances, projections: Tensor
    ) -> dict[str, Tensor]:
        outputs = self.heads(found, projections)
        terms = hybrid_losses(self.heads, outputs, true, found.exists, projections)
        return {name: terms[name] * weight for name, weight in asdict(self.config.losses).items()}

    def estimate(self, found: Detections2D, projections: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The poses, the meshes, and factors of 1: a score is the box head's probability alone."""
        poses, vertices, _ = self.heads(found, projections)
        return poses, vertices, torch.ones_like(poses[..., 0])

"""The 3D heads and their losses: from boxes, keypoints and features to poses and meshes."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from diffpillars.models.meshes.baam.config import BaamConfig
from diffpillars.models.meshes.baam.shapes import feature_mlp, mlp, shape_head
from diffpillars.models.meshes.rcnn.heads import MeshHeads, normalized_geometry, rotation_loss
from diffpillars.models.meshes.rcnn.rcnn import Detections2D
from diffpillars.nn.bca import BCA, WIDTH, GlobalTokens
from diffpillars.nn.layers import conv_gn_gelu
from diffpillars.nn.losses import laplace_nll, masked_mean
from diffpillars.runtime.precision import no_autocast
from diffpillars.structures import Instances
from diffpillars.structures.meshes import rotation_matrices

APPEARANCE = 128
BOX = 128
POINTS = 300
FEATURES = APPEARANCE + BOX + POINTS


class PoseAndShape(NamedTuple):
    poses: Tensor  # [B, N, 6]
    log_variance: Tensor  # [B, N]: of the depth
    vertices: Tensor  # [B, N, V, 3]


class Heads(MeshHeads):
    """BAAM's 3D heads, which read each car's appearance, box and keypoints."""

    def __init__(self, config: BaamConfig) -> None:
        super().__init__(config)
        channels = config.rcnn.width
        keypoints = config.keypoints
        self.appearance = nn.Sequential(
            *conv_gn_gelu(channels, WIDTH, stride=2),
            *conv_gn_gelu(WIDTH, WIDTH, stride=2),
            nn.Conv2d(WIDTH, APPEARANCE, 3, 2, 1),
            nn.Flatten(),
        )
        self.box = mlp(4, BOX, BOX)
        self.keypoints = mlp(2 * keypoints, POINTS, POINTS)
        self.keypoint_gate = mlp(keypoints, POINTS, POINTS)
        self.tokens = GlobalTokens(channels)
        self.bca = BCA()
        self.translation_features = feature_mlp(FEATURES)
        self.translation = nn.Linear(WIDTH, 4)
        self.rotation_features = feature_mlp(FEATURES) if config.rotation_from == "object" else None
        self.rotation = nn.Linear(WIDTH, 3)
        self.shape = shape_head(FEATURES, config)
        for layer in (self.translation, self.rotation):
            nn.init.xavier_normal_(layer.weight)

    def object_features(self, found: Detections2D, projections: Tensor) -> Tensor:
        """Each car's appearance, box and keypoints as one vector, ``[B·N, FEATURES]``."""
        boxes, points, confidence = normalized_geometry(found, projections)
        boxes = boxes.flatten(0, 1)
        points = points.flatten(0, 1)
        confidence = confidence.flatten(0, 1)
        appearance = self.appearance(found.roi_features.flatten(0, 1))
        with no_autocast(boxes.device):
            gate = self.keypoint_gate(confidence.flatten(1)).sigmoid()
            parts = (
                appearance.float(),
                self.box(boxes),
                self.keypoints(points.flatten(1)) * gate,
            )
            return torch.cat(parts, dim=1)

    def relations(self, found: Detections2D, projections: Tensor) -> Tensor:
        """The share ``[B, N, N]`` of detection i's relation-aware attention that goes to j."""
        x = self.object_features(found, projections)
        with no_autocast(x.device):
            objects = self.translation_features(x).unflatten(0, found.boxes_2d.shape[:2])
            return self.bca.relations(objects, found.counts)

    def forward(self, found: Detections2D, projections: Tensor) -> PoseAndShape:
        x = self.object_features(found, projections)
        tokens = self.tokens(found.coarse)
        with no_autocast(x.device):
            slots = found.boxes_2d.shape[:2]
            context = self.bca(
                self.translation_features(x).unflatten(0, slots), found.counts, tokens.float()
            )
            translation = self.translation(context)
            angles = self.rotation(
                self.rotation_features(x).unflatten(0, slots) if self.rotation_features else context
            )
            vertices = self.shape(x, self.templates.flatten(1)).view(*slots, -1, 3)
        return PoseAndShape(
            torch.cat([angles, translation[..., :3]], dim=-1), translation[..., 3], vertices
        )

    def losses(self, found: PoseAndShape, true: Instances, exists: Tensor) -> dict[str, Tensor]:
        """The unweighted terms. Unlike in BAAM's release, posed meshes also train the rotation."""
        shift = found.poses[..., 3:] - true.poses[..., 3:]
        mesh = self.templates[true.ids]
        with no_autocast(mesh.device):
            rotated = found.vertices @ rotation_matrices(found.poses[..., :3]).mT
            rotated = rotated - mesh @ rotation_matrices(true.poses[..., :3]).mT
        unposed = found.vertices - mesh
        offsets = {
            "mesh": unposed,
            "rotated": rotated,
            "translated": unposed + shift[:, :, None],
            "posed": rotated + shift[:, :, None],
        }
        terms = {name: (x.square().sum(dim=-1) + 1e-12).sqrt() for name, x in offsets.items()}
        depth = laplace_nll(shift[..., 2], found.log_variance)
        terms["translation"] = (2 * shift[..., :2].abs().sum(dim=-1) + depth) / 3
        terms["rotation"] = rotation_loss(found.poses[..., :3], true.poses[..., :3])
        return {name: masked_mean(term, exists) for name, term in terms.items()}

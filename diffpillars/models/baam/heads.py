"""The 3D heads and their losses: from boxes, keypoints and features to poses and meshes."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from diffpillars.datasets.apollo.labels import KEYPOINTS
from diffpillars.devices import no_autocast
from diffpillars.errors import InputError
from diffpillars.models.baam.config import BaamConfig
from diffpillars.models.baam.rcnn import Detections2D
from diffpillars.models.baam.rpn import center_and_size
from diffpillars.models.baam.shapes import feature_mlp, mlp, shape_head
from diffpillars.nn.bca import BCA, WIDTH, GlobalTokens
from diffpillars.nn.losses import laplace_nll, masked_mean
from diffpillars.structures import Instances, geometry
from diffpillars.structures.meshes import Mesh, rotation_matrices

APPEARANCE, BOX, POINTS = 128, 128, 300
FEATURES = APPEARANCE + BOX + POINTS


class PoseAndShape(NamedTuple):
    poses: Tensor  # [B, N, 6]
    log_variance: Tensor  # [B, N]: of the depth
    vertices: Tensor  # [B, N, V, 3]


class Heads(nn.Module):
    templates: Tensor
    faces: Tensor

    def __init__(self, config: BaamConfig) -> None:
        super().__init__()
        self.config, channels = config, config.rcnn.width
        count, vertices, faces = config.templates
        self.register_buffer("templates", torch.zeros(count, vertices, 3))
        self.register_buffer("faces", torch.zeros(faces, 3, dtype=torch.int64))
        hidden = (
            (nn.Conv2d(inputs, WIDTH, 3, 2, 1), nn.GroupNorm(16, WIDTH), nn.GELU())
            for inputs in (channels, WIDTH)
        )
        self.appearance = nn.Sequential(
            *(layer for triple in hidden for layer in triple),
            nn.Conv2d(WIDTH, APPEARANCE, 3, 2, 1),
            nn.Flatten(),
        )
        self.box, self.keypoints = mlp(4, BOX, BOX), mlp(2 * KEYPOINTS, POINTS, POINTS)
        self.keypoint_gate = mlp(KEYPOINTS, POINTS, POINTS)
        self.tokens, self.bca = GlobalTokens(channels), BCA()
        self.translation_features, self.translation = feature_mlp(FEATURES), nn.Linear(WIDTH, 4)
        self.rotation_features = feature_mlp(FEATURES) if config.rotation_from == "object" else None
        self.rotation, self.shape = nn.Linear(WIDTH, 3), shape_head(FEATURES, config)
        for layer in (self.translation, self.rotation):
            nn.init.xavier_normal_(layer.weight)

    def set_templates(self, templates: Mesh) -> None:
        """Copies the data set's templates into buffers, so that weights files carry them."""
        sizes = *templates.vertices.shape[:2], len(templates.faces)
        if sizes != self.config.templates:
            raise InputError(
                f"the data's templates need --model.templates {' '.join(map(str, sizes))}"
            )
        self.templates.copy_(templates.vertices)
        self.faces.copy_(templates.faces)
        self.shape.set_templates(templates.vertices.flatten(1))

    def forward(self, found: Detections2D, projections: Tensor) -> PoseAndShape:
        (focal, principal), (center, size) = (
            geometry.intrinsics(projections),
            center_and_size(found.boxes_2d),
        )
        boxes = torch.cat([(center - principal) / focal, size / focal], dim=-1).flatten(0, 1)
        points, confidence = found.keypoints.split([2, 1], dim=-1)
        points = ((points - principal[:, None]) / focal[:, None]).where(confidence > 0, 0)
        appearance, tokens = (
            self.appearance(found.roi_features.flatten(0, 1)),
            self.tokens(found.coarse),
        )

        with no_autocast(boxes.device):
            gate = self.keypoint_gate(confidence.reshape(len(boxes), -1)).sigmoid()
            parts = (
                appearance.float(),
                self.box(boxes),
                self.keypoints(points.reshape(len(boxes), -1)) * gate,
            )
            x, slots = torch.cat(parts, dim=1), found.boxes_2d.shape[:2]
            context = self.bca(
                self.translation_features(x).unflatten(0, slots), found.counts, tokens.float()
            )
            place = self.translation(context)
            angles = self.rotation(
                self.rotation_features(x).unflatten(0, slots) if self.rotation_features else context
            )
            vertices = self.shape(x, self.templates.flatten(1)).view(*slots, -1, 3)
        return PoseAndShape(torch.cat([angles, place[..., :3]], dim=-1), place[..., 3], vertices)

    def losses(self, found: PoseAndShape, true: Instances, exists: Tensor) -> dict[str, Tensor]:
        """The unweighted terms. Unlike in BAAM's release, posed meshes also train the rotation."""
        turn, shift = (found.poses - true.poses).split(3, dim=-1)
        mesh = self.templates[true.ids]
        with no_autocast(mesh.device):
            turned = found.vertices @ rotation_matrices(found.poses[..., :3]).mT
            turned = turned - mesh @ rotation_matrices(true.poses[..., :3]).mT
        offsets = {"mesh": found.vertices - mesh, "rotated": turned}
        offsets |= {
            "translated": offsets["mesh"] + shift[:, :, None],
            "posed": turned + shift[:, :, None],
        }
        terms = {name: (x.square().sum(dim=-1) + 1e-12).sqrt() for name, x in offsets.items()}
        depth = laplace_nll(shift[..., 2], found.log_variance)
        terms["translation"] = (2 * shift[..., :2].abs().sum(dim=-1) + depth) / 3
        terms["rotation"] = geometry.wrapped(turn).abs().sum(dim=-1)
        return {name: masked_mean(term, exists) for name, term in terms.items()}

"""The 3D heads and their losses: from boxes, keypoints and features to poses and meshes."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from diffpillars.devices import full_precision
from diffpillars.errors import InputError
from diffpillars.geometry import frames
from diffpillars.geometry.cars import KEYPOINTS, Cars, Mesh, rotations
from diffpillars.models.baam.config import BaamConfig
from diffpillars.models.baam.proposals import centered
from diffpillars.models.baam.rcnn import Sightings
from diffpillars.models.baam.shapes import mlp, projection, shape_head
from diffpillars.nn.bca import BCA, WIDTH, GlobalTokens
from diffpillars.nn.losses import laplace, mean_over

APPEARANCE, BOX, POINTS = 128, 128, 300
FEATURES = APPEARANCE + BOX + POINTS


class Solids(NamedTuple):
    poses: Tensor  # [B, N, 6]
    log_variance: Tensor  # [B, N]: of the depth
    vertices: Tensor  # [B, N, V, 3]


class Heads(nn.Module):
    templates: Tensor
    faces: Tensor

    def __init__(self, config: BaamConfig) -> None:
        super().__init__()
        self.config, channels, (count, vertices, faces) = (
            config,
            config.rcnn.width,
            config.templates,
        )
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
        self.box, self.points = mlp(4, BOX, BOX), mlp(2 * KEYPOINTS, POINTS, POINTS)
        self.trust = mlp(KEYPOINTS, POINTS, POINTS)
        self.tokens, self.bca = GlobalTokens(channels), BCA()
        self.placing, self.translation = projection(FEATURES), nn.Linear(WIDTH, 4)
        self.turning = projection(FEATURES) if config.rotation_from == "object" else None
        self.rotation, self.shape = nn.Linear(WIDTH, 3), shape_head(FEATURES, config)
        for layer in (self.translation, self.rotation):
            nn.init.xavier_normal_(layer.weight)

    def adopt(self, templates: Mesh) -> None:
        """Takes the data's templates, which its weights then carry."""
        sizes = *templates.vertices.shape[:2], len(templates.faces)
        if sizes != self.config.templates:
            raise InputError(
                f"the data's templates need --model.templates {' '.join(map(str, sizes))}"
            )
        self.templates.copy_(templates.vertices)
        self.faces.copy_(templates.faces)
        self.shape.adopt(templates.vertices.flatten(1))

    def forward(self, seen: Sightings, projections: Tensor) -> Solids:
        (focal, principal), (center, size) = frames.lens(projections), centered(seen.outlines)
        boxes = torch.cat([(center - principal) / focal, size / focal], dim=-1).flatten(0, 1)
        points, confidence = seen.keypoints.split([2, 1], dim=-1)
        points = ((points - principal[:, None]) / focal[:, None]).where(confidence > 0, 0)
        appearance, tokens = self.appearance(seen.windows.flatten(0, 1)), self.tokens(seen.coarse)

        with full_precision(boxes.device):
            gate = self.trust(confidence.reshape(len(boxes), -1)).sigmoid()
            parts = (
                appearance.float(),
                self.box(boxes),
                self.points(points.reshape(len(boxes), -1)) * gate,
            )
            x, slots = torch.cat(parts, dim=1), seen.outlines.shape[:2]
            context = self.bca(self.placing(x).unflatten(0, slots), seen.counts, tokens.float())
            place = self.translation(context)
            angles = self.rotation(self.turning(x).unflatten(0, slots) if self.turning else context)
            vertices = self.shape(x, self.templates.flatten(1)).view(*slots, -1, 3)
        return Solids(torch.cat([angles, place[..., :3]], dim=-1), place[..., 3], vertices)

    def losses(self, found: Solids, true: Cars, exists: Tensor) -> dict[str, Tensor]:
        """Unweighted. Unlike BAAM's release, the rotated and posed meshes train the rotation."""
        turn, shift = (found.poses - true.poses).split(3, dim=-1)
        mesh = self.templates[true.ids]
        with full_precision(mesh.device):
            turned = found.vertices @ rotations(found.poses[..., :3]).mT
            turned = turned - mesh @ rotations(true.poses[..., :3]).mT
        offsets = {"mesh": found.vertices - mesh, "rotated": turned}
        offsets |= {
            "translated": offsets["mesh"] + shift[:, :, None],
            "posed": turned + shift[:, :, None],
        }
        terms = {name: (x.square().sum(dim=-1) + 1e-12).sqrt() for name, x in offsets.items()}
        depth = laplace(shift[..., 2], found.log_variance)
        terms["translation"] = (2 * shift[..., :2].abs().sum(dim=-1) + depth) / 3
        terms["rotation"] = ((turn + math.pi).remainder(math.tau) - math.pi).abs().sum(dim=-1)
        return {name: mean_over(term, exists) for name, term in terms.items()}

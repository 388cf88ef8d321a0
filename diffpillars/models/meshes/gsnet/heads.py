"""GSNet's four features of a car, and the linear heads that read them."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from diffpillars.datasets.landmarks import Landmarks
from diffpillars.models.meshes.gsnet.config import GsnetConfig
from diffpillars.models.meshes.rcnn.heads import MeshHeads, normalized_geometry
from diffpillars.models.meshes.rcnn.rcnn import Detections2D
from diffpillars.models.meshes.rcnn.shapes import GROUP_SIZES, Bases
from diffpillars.nn.layers import he_sequential
from diffpillars.runtime.precision import no_autocast

HIDDEN = 256
APPEARANCE = 128
BOX = 100
POINTS = 300


class HeadOutputs(NamedTuple):
    poses: Tensor  # [B, N, 6]
    vertices: Tensor  # [B, N, V, 3]
    subtypes: Tensor  # [B, N, T]: a logit for each car model, which only the loss reads


def _with_relus(*layers: nn.Conv2d | nn.Linear) -> nn.Sequential:
    """These layers, with He's initialisation and a ReLU between each two."""
    return he_sequential(layers, nn.ReLU)


def _output(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=1e-3)
    nn.init.zeros_(layer.bias)
    return layer


class Heads(MeshHeads):
    """GSNet's 3D heads, which read each car's appearance, heatmaps, box and keypoints."""

    landmarks: Tensor  # [T, K]: each keypoint's vertex on each template, or -1
    wheels: Tensor  # [T, 4]: each wheel's vertex, or -1

    def __init__(self, config: GsnetConfig) -> None:
        super().__init__(config)
        templates, vertices, _ = config.templates
        keypoints = config.keypoints
        self.register_buffer("landmarks", torch.full((templates, keypoints), -1))
        self.register_buffer("wheels", torch.full((templates, 4), -1))

        widths = pairwise((config.rcnn.width, HIDDEN, HIDDEN, APPEARANCE))
        self.appearance = _with_relus(*(nn.Conv2d(a, b, 3, 2, 1) for a, b in widths))
        self.heatmaps = _with_relus(*(nn.Conv2d(keypoints, keypoints, 5, 3, 1) for _ in range(3)))
        # This one runs in float32. In bfloat16, PyTorch 2.14's CPU kernel leaves part of its
        # weight's gradient unwritten if the input is a single cell.
        self.heatmaps_out = nn.Conv2d(keypoints, keypoints, 3, 2, 1)
        self.box = _with_relus(nn.Linear(4, BOX), nn.Linear(BOX, BOX))
        self.keypoints = _with_relus(nn.Linear(3 * keypoints, POINTS), nn.Linear(POINTS, POINTS))

        self.translation = _output(APPEARANCE + BOX + POINTS, 3)
        self.rotation = _output(APPEARANCE + keypoints + POINTS, 3)
        coefficients = _output(APPEARANCE + keypoints, sum(GROUP_SIZES) + len(GROUP_SIZES))
        self.shape = Bases(coefficients, 3 * vertices, GROUP_SIZES)
        self.subtype = _output(APPEARANCE + keypoints, templates)

    def set_landmarks(self, landmarks: Landmarks) -> None:
        self.landmarks.copy_(landmarks.vertices)
        self.wheels[:] = self.landmarks[:, landmarks.wheels] if landmarks.wheels else -1

    def forward(self, found: Detections2D, projections: Tensor) -> HeadOutputs:
        boxes, points, confidence = normalized_geometry(found, projections)
        appearance = self.appearance(found.roi_features.flatten(0, 1)).relu().flatten(1)
        heatmaps = self.heatmaps(found.heatmaps.flatten(0, 1)).relu()

        with no_autocast(boxes.device):
            heatmaps = self.heatmaps_out(heatmaps.float()).mean(dim=(2, 3))  # usually of one cell
            box = self.box(boxes.flatten(0, 1))
            keypoints = self.keypoints(torch.cat([points, confidence], -1).flatten(2).flatten(0, 1))
            local = torch.cat([appearance.float(), heatmaps], dim=1)
            angles = self.rotation(torch.cat([local, keypoints], dim=1))
            translation = self.translation(torch.cat([appearance.float(), box, keypoints], dim=1))
            vertices = self.shape(local, self.templates.flatten(1)).unflatten(1, (-1, 3))
            poses = torch.cat([angles, translation], dim=1)
            subtypes = self.subtype(local)
        slots = boxes.shape[:2]
        return HeadOutputs(
            poses.unflatten(0, slots), vertices.unflatten(0, slots), subtypes.unflatten(0, slots)
        )

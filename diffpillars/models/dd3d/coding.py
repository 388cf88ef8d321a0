"""DD3D's 3D boxes, in the four groups of values that its loss keeps apart."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from diffpillars.devices import constant
from diffpillars.models.dd3d.config import DD3DConfig
from diffpillars.models.dd3d.network import CODE_WIDTHS
from diffpillars.models.dense import corner_offsets
from diffpillars.structures import geometry
from dp_kernels.convert import oriented_to_matrix, to_oriented

MIN_DEPTH, MIN_SIDE = 0.1, 0.01  # metres
DEPTH_UNIT = 500  # depth is predicted in units of 1 / (this · √(1/fx² + 1/fy²)) metres
IDENTITY = (1, 0, 0), (0, 1, 0), (0, 0, 1)


class BoxGroups(NamedTuple):
    """Boxes as tensors ``[B, N, ...]``, along the world's axes and about the camera's position."""

    center: Tensor  # the ray through the centre, to depth 1
    depth: Tensor
    size: Tensor
    rotation: Tensor  # a matrix whose columns are the box's axes. It need not be upright

    @property
    def yaw(self) -> Tensor:
        return torch.atan2(self.rotation[..., 1, 0], self.rotation[..., 0, 0])

    def corners(self) -> Tensor:
        """``[B, N, 8, 3]``."""
        center = self.center * self.depth[..., None]
        return center[..., None, :] + corner_offsets(self.size) @ self.rotation.mT

    def boxes(self, projections: Tensor) -> Tensor:
        """``[B, N, 7]`` in the world. Pitch and roll are dropped."""
        center = geometry.extrinsics(projections)[1].float() + self.center * self.depth[..., None]
        return torch.cat([center, self.size, self.yaw[..., None]], dim=-1)


def depth_units(focals: Tensor) -> Tensor:
    """How many of the depth head's units make a metre, at these focal lengths ``[..., 2]``."""
    return DEPTH_UNIT * (1 / focals).norm(dim=-1)


def encode(boxes: Tensor, projections: Tensor) -> BoxGroups:
    """The groups of boxes ``[B, N, 7]``."""
    depth = geometry.project_points(boxes[..., :3], projections)[..., 2].clamp(min=geometry.NEAR)
    center = (boxes[..., :3] - geometry.extrinsics(projections)[1].float()) / depth[..., None]
    return BoxGroups(center, depth, *oriented_to_matrix(to_oriented(boxes))[1:])


def decode(
    codes: Tensor, points: Tensor, labels: Tensor, projections: Tensor, config: DD3DConfig
) -> tuple[BoxGroups, Tensor]:
    """The boxes that `codes` ``[B, N, 11]`` at these pixels stand for, and their confidence logits.

    A round class's box has the world's axes.
    """
    quaternion, offset, depth, size, confidence = codes.split(CODE_WIDTHS, dim=-1)
    pixels, focal = points + offset, geometry.intrinsics(projections)[0]
    _, rays = geometry.rays_through(pixels, projections)
    depth = depth[..., 0] / depth_units(focal)
    if config.ground is not None:
        depth = depth + config.ground_depth(pixels, projections, labels)
    size = ((1 + size.tanh()) * config.per_class("sizes", labels)).clamp(min=MIN_SIDE)
    rotation = _ray_frames(rays, projections) @ oriented_to_matrix(F.pad(quaternion, (6, 0)))[2]
    is_round = (config.per_class("symmetry", labels) == 0)[..., None, None]
    rotation = torch.where(is_round, constant(IDENTITY, codes.device), rotation)
    groups = BoxGroups(rays, depth.clamp(MIN_DEPTH, config.max_depth), size, rotation)
    return groups, confidence[..., 0]


def _ray_frames(rays: Tensor, projections: Tensor) -> Tensor:
    """``[B, N, 3, 3]``, whose columns point along each ray, to its left, and up in the image."""
    forward, down = F.normalize(rays, dim=-1), geometry.extrinsics(projections)[0][:, None, 1]
    left = F.normalize(torch.linalg.cross(forward, down.float().expand_as(forward)), dim=-1)
    return torch.stack([forward, left, torch.linalg.cross(forward, left)], dim=-1)

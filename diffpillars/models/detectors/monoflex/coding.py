"""Decodes the heads' outputs as boxes. Nothing here assumes a level camera."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from diffpillars.models.detector import MAX_BASELINE
from diffpillars.models.detectors.monoflex.config import MonoFlexConfig
from diffpillars.models.detectors.monoflex.heads import BINS, KEYPOINTS, HeadOutputs
from diffpillars.nn.backbones import STRIDE
from diffpillars.runtime.constants import constant
from diffpillars.structures import geometry
from diffpillars.structures.geometry import KITTI_FOCAL, KITTI_FOCALS

BIN_WIDTH = math.tau / BINS
BIN_CENTERS = tuple(BIN_WIDTH * i for i in range(BINS))
MIN_DEPTH = 0.1  # metres
MIN_HEIGHT = 1e-3  # pixels, of a vertical line
MAX_LOG = 10  # outputs that are logarithms are clamped to this, on both sides of 0
GROUND_DEPTH_GAIN = 0.1  # objects stand within a few percent of where their class would


class Depths(NamedTuple):
    """Four depths ``[B, N, 4]``: the direct one, the centre line's, and the two diagonals'."""

    values: Tensor
    log_sigmas: Tensor

    def fused(self, ensemble: str = "soft") -> tuple[Tensor, Tensor]:
        """One depth and its σ, each ``[B, N]``."""
        sigmas = self.log_sigmas.exp()
        if ensemble == "hard":
            sigma, surest = sigmas.min(dim=-1)
            return self.values.gather(-1, surest[..., None])[..., 0], sigma
        weights = (-self.log_sigmas).softmax(dim=-1)
        return (weights * self.values).sum(dim=-1), (weights * sigmas).sum(dim=-1)


def zooms(projections: Tensor, config: MonoFlexConfig) -> Tensor:
    """The factor ``[B, 1]`` by which things look larger than in a KITTI frame.

    The release does not tell KITTI's cameras apart, so with `release_coding` they count as one.
    """
    focal = geometry.intrinsics(projections)[0][..., 1]
    if config.release_coding:
        is_kitti = (focal > KITTI_FOCALS[0]) & (focal < KITTI_FOCALS[1])
        focal = focal.masked_fill(is_kitti, KITTI_FOCAL)
    return focal / KITTI_FOCAL


def facing_yaw(centers: Tensor, projections: Tensor, config: MonoFlexConfig) -> Tensor:
    """The yaw ``[B, N]`` at which a box's observation angle α is 0. α is this minus the yaw.

    The release measures α from KITTI's reference camera, which is the world's origin.
    """
    eye = geometry.extrinsics(projections)[1].float()
    if config.release_coding:
        eye = eye * (eye.norm(dim=-1, keepdim=True) > MAX_BASELINE)
    x, y, _ = (centers - eye).unbind(-1)
    return torch.atan2(y, x) - math.pi / 2


def line_ends(per_keypoint: Tensor) -> tuple[Tensor, Tensor]:
    """The bottoms and the tops ``[..., 5]`` of the four vertical edges and of the centre line."""
    corners, centers = per_keypoint.split([8, 2], dim=-1)
    ends = torch.cat([corners.unflatten(-1, (2, 4)), centers[..., None]], dim=-1)
    return ends[..., 0, :], ends[..., 1, :]


def line_groups(per_line: Tensor) -> Tensor:
    """The means ``[..., 3]`` of the five lines' values: the centre line's, and each diagonal's."""
    return torch.cat([per_line[..., 4:], (per_line[..., :2] + per_line[..., 2:4]) / 2], dim=-1)


def split_heading(heading: Tensor) -> tuple[Tensor, Tensor]:
    """The bins' logits and their (sine, cosine), each ``[B, N, 4, 2]``."""
    logits, pairs = heading.unflatten(-1, (2, BINS, 2)).unbind(-3)
    return logits, pairs


def decode(
    out: HeadOutputs,
    cells: Tensor,
    labels: Tensor,
    projections: Tensor,
    config: MonoFlexConfig,
    ensemble: str = "soft",
) -> tuple[Tensor, Depths]:
    """The boxes ``[B, N, 7]``, and the depths that they fuse. A round object's yaw is 0."""
    pixels = (cells + out.offset) * STRIDE
    sizes = config.per_class("sizes", labels) * out.size.clamp(-MAX_LOG, MAX_LOG).exp()
    log_depth = -out.depth[..., 0].clamp(-MAX_LOG, MAX_LOG)
    if config.ground is None:
        direct = log_depth.exp() * zooms(projections, config)
    else:
        direct = (GROUND_DEPTH_GAIN * log_depth).exp()
        direct = direct * config.ground_depth(pixels, projections, labels)
    rows = (cells[..., 1:] + out.keypoints.unflatten(-1, (KEYPOINTS, 2))[..., 1]) * STRIDE
    values = torch.cat([direct[..., None], _keypoint_depths(rows, sizes, projections)], dim=-1)
    log_sigmas = torch.cat([out.depth_log_sigma, out.keypoint_log_sigma], dim=-1)
    depths = Depths(values.clamp(MIN_DEPTH, config.max_depth), log_sigmas.clamp(-MAX_LOG, MAX_LOG))

    eye, rays = geometry.rays_through(pixels, projections)
    depth, _ = depths.fused(ensemble)
    centers = eye + rays * depth[..., None]
    logits, pairs = split_heading(out.heading)
    best = (logits[..., 1] - logits[..., 0]).argmax(dim=-1, keepdim=True)
    angles = torch.atan2(*pairs.unbind(-1)) + constant(BIN_CENTERS, pairs.device)
    symmetry = config.per_class("symmetry", labels)
    alpha = angles.gather(-1, best)[..., 0] / symmetry.clamp(min=1)
    yaw = geometry.wrapped(facing_yaw(centers, projections, config) - alpha).where(symmetry > 0, 0)
    return torch.cat([centers, sizes, yaw[..., None]], dim=-1), depths


def _keypoint_depths(rows: Tensor, sizes: Tensor, projections: Tensor) -> Tensor:
    """The depths ``[B, N, 3]`` of the groups of lines, from the keypoints' rows in pixels.

    The middle of a vertical line of height h, whose ends are in the rows b and t, has the depth
    h·(P₃₃·(b + t)/2 − P₂₃) / (b − t). For a level camera, that is f·h / (b − t).
    """
    bottom, top = line_ends(rows)
    p23, p33 = projections[:, None, 1:, 2].float().split(1, dim=-1)
    focal = p33 * (bottom + top) / 2 - p23
    return line_groups(sizes[..., 2:] * focal / (bottom - top).clamp(min=MIN_HEIGHT))

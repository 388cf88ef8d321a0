"""GSNet's hybrid loss: regression, geometrical consistency, and the two coplanarity terms."""

import torch
from torch import Tensor
from torch.nn import functional as F

from diffpillars.models.meshes.gsnet.heads import HeadOutputs, Heads
from diffpillars.models.meshes.rcnn.heads import rotation_loss
from diffpillars.nn.gather import gather_padded
from diffpillars.nn.losses import masked_mean
from diffpillars.runtime.precision import no_autocast
from diffpillars.structures import Instances, geometry
from diffpillars.structures.meshes import apply_poses

MIN_DEPTH = 1.0  # metres. A landmark that is nearer is projected as if it were this far
MIN_THICKNESS = 0.1  # a triangle's height over its longest side. Thinner ones define no plane


def hybrid_losses(
    heads: Heads, found: HeadOutputs, true: Instances, exists: Tensor, projections: Tensor
) -> dict[str, Tensor]:
    """The unweighted terms, by the names of `LossWeights`. `exists` ``[B, N]`` marks the cars."""
    ids = true.ids.clamp(min=0)
    landmarks = heads.landmarks[ids]
    wheels = heads.wheels[ids]
    with no_autocast(ids.device):
        posed = apply_poses(gather_padded(found.vertices, landmarks), found.poses)
        centers = apply_poses(found.vertices.mean(dim=2, keepdim=True), found.poses)[:, :, 0]
    terms = {
        "translation": (found.poses[..., 3:] - true.poses[..., 3:]).abs().sum(dim=-1),
        "rotation": rotation_loss(found.poses[..., :3], true.poses[..., :3]),
        "mesh": (found.vertices - heads.templates[ids]).square().sum(dim=-1),
        "subtype": F.cross_entropy(found.subtypes.mT, ids, reduction="none"),
    }
    is_seen = exists[..., None] & (true.keypoints[..., 2] > 0) & (landmarks >= 0)
    four = draw_four_cars(true.poses, exists)
    return {name: masked_mean(term, exists) for name, term in terms.items()} | {
        "consistency": masked_mean(_pixel_errors(posed, true.keypoints, projections), is_seen),
        "coplanar_cars": _coplanarity(gather_padded(centers, four), (four >= 0).all(dim=-1)),
        "coplanar_wheels": _coplanarity(
            gather_padded(found.vertices, wheels), exists & (wheels >= 0).all(dim=-1)
        ),
    }


def draw_four_cars(true_poses: Tensor, exists: Tensor) -> Tensor:
    """The indices ``[B, 4]`` of random detections of four different cars, padded with -1.

    Several detections usually share a true car, and are then known by its pose ``[B, N, 6]``.
    """
    keys = torch.rand_like(exists, dtype=torch.float32).where(exists, -1)
    is_same = (true_poses[:, :, None] == true_poses[:, None]).all(dim=-1)
    chosen = keys[:, None].where(is_same, -1).argmax(dim=-1)  # among the detections of each car
    is_chosen = chosen == torch.arange(keys.shape[1], device=keys.device)
    best, index = F.pad(keys.where(is_chosen, -1), (0, 4), value=-1).topk(4)
    return index.where(best >= 0, -1)


def _pixel_errors(points: Tensor, keypoints: Tensor, projections: Tensor) -> Tensor:
    """The L1 distances from the images of camera-frame points ``[B, N, K, 3]`` to keypoints."""
    focal, principal = geometry.intrinsics(projections)
    focal = focal[:, None]
    pixels = principal[:, None] + focal * points[..., :2] / points[..., 2:].clamp(min=MIN_DEPTH)
    return (pixels - keypoints[..., :2]).abs().sum(dim=-1)


def _coplanarity(points: Tensor, counted: Tensor) -> Tensor:
    """The mean distance of the last of four points ``[..., 4, 3]`` from the others' plane."""
    a, b, c, d = points.unbind(-2)
    normal = torch.linalg.cross(b - a, c - a)
    longest_squared = torch.stack([b - a, c - a, c - b]).square().sum(dim=-1).amax(dim=0)
    is_plane = normal.norm(dim=-1) > MIN_THICKNESS * longest_squared
    distance = (F.normalize(normal, dim=-1) * (d - a)).sum(dim=-1).abs()
    return masked_mean(distance, counted & is_plane)

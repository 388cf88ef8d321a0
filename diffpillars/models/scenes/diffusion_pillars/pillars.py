"""The renderer's input: each object's box, filled with its features, as a camera sees it."""

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional as F

import dp_kernels
from diffpillars.images import Size
from diffpillars.runtime.constants import constant
from diffpillars.structures import Instances
from diffpillars.structures.geometry import pixel_rays, rotate_z

GEOMETRY_CHANNELS = 9
WORLD_UNITS = (6.0, 6.0, 1.0)  # the lengths at which the world coordinates begin to saturate


def object_features(objects: Instances, appearance: Tensor, classes: int) -> Tensor:
    """``[B, N, C]``: each object's score in its class's channel, then its appearance."""
    scores = F.one_hot(objects.labels.clamp(0), classes) * objects.scores[..., None]
    return torch.cat([scores, appearance], dim=-1)


def draw_pillars(
    objects: Instances,
    appearance: Tensor,
    background: Tensor,
    projections: Tensor,
    size: Size,
    classes: int,
    with_geometry: bool,
) -> Tensor:
    """``[B, C, H, W]``: each pixel's class score and appearance, then its geometry if asked."""
    features = object_features(objects, appearance, classes)
    raster = dp_kernels.rasterize_pillars(
        objects.boxes, features, F.pad(background, (classes, 0)), projections, size
    )
    if not with_geometry:
        return raster.image
    image = rearrange(raster.image, "b c h w -> b h w c")
    geometry = _geometry(raster, objects.boxes, projections)
    return rearrange(torch.cat([image, geometry], dim=-1), "b h w c -> b c h w")


def _geometry(raster: dp_kernels.Raster, boxes: Tensor, projections: Tensor) -> Tensor:
    """The hit point in its box's frame and in the world, and the ray in the box's frame.

    A ray that misses every box hits the ground, or the horizon, and stays in the world's frame.
    """
    eye, rays = pixel_rays(projections, Size.of(raster.mask))
    hit = raster.mask[..., None] >= 0
    to_ground = eye[..., 2:].abs() / (-rays[..., 2:]).clamp(min=1e-3)
    points = eye + rays * raster.depth[..., None].where(hit, to_ground)

    samples = rearrange(torch.arange(len(boxes), device=boxes.device), "b -> b 1 1")
    box = F.pad(boxes, (0, 0, 1, 0))[samples, raster.mask + 1]
    in_box = (rotate_z(points - box[..., :3], -box[..., 6]) / box[..., 3:6] * 2).where(hit, 0)
    on_ground = F.pad(points[..., :2], (0, 1))
    in_world = points.where(hit, on_ground) / constant(WORLD_UNITS, points.device)
    directions = rotate_z(F.normalize(rays, dim=-1), -box[..., 6])
    return torch.cat([in_box, 2 * (in_world / 2).tanh(), directions], dim=-1)

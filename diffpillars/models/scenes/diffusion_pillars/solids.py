"""A G-buffer as the renderer's input: each box holds its class's solid, lit by the scene's lamps.

It has geometry and direct light only. The renderer adds colour, material and bounced light.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

import dp_kernels
from diffpillars.errors import InputError
from diffpillars.images import Size
from diffpillars.models.scenes.diffusion_pillars.pillars import WORLD_UNITS, object_features
from diffpillars.nn.layers import in_strips
from diffpillars.runtime.constants import constant
from diffpillars.structures import Instances
from diffpillars.structures.camera import Vector
from diffpillars.structures.geometry import pixel_rays

MIRRORED_FEATURES = 12  # how many features of the reflected object each pixel gets
GEOMETRY_PLANES = 18  # the channels of `_geometry` that belong to no lamp
SHININESS = 8.0, 200.0  # of a broad and of a narrow highlight


@dataclass(frozen=True)
class SolidsConfig:
    bevels: tuple[float, ...] = ()
    """Per class, the edges' radius as a share of the half size. Without any, pillars are boxes."""
    cylinders: tuple[str, ...] = ()
    """The classes that are upright cylinders. The others are boxes, or spheres at a bevel of 1."""
    lamps: tuple[Vector, ...] = ()
    """Where each lamp usually stands. The model learns how far it has moved in each image."""
    lamp_sides: tuple[float, ...] = ()
    """The side of each square lamp."""
    backdrop: tuple[float, float, float] = (0.0, 0.0, 0.0)
    """The heading, start and radius of the curve from floor to wall. A radius of 0 is no wall."""

    def __post_init__(self) -> None:
        if not all(0 <= bevel <= 1 for bevel in self.bevels):
            raise InputError(f"bevels must be between 0 and 1, got {self.bevels}")
        if len(self.lamps) != len(self.lamp_sides):
            raise InputError(f"each of {len(self.lamps)} lamps needs a side, got {self.lamp_sides}")
        if not all(0 < math.hypot(*lamp) < math.inf for lamp in self.lamps):
            raise InputError(f"lamps face the origin, so must stand elsewhere, got {self.lamps}")

    def channels(self, features: int) -> int:
        """The G-buffer's channels, if an object has this many class and appearance features."""
        lit = (2 + len(SHININESS)) * len(self.lamps)
        return features + min(features, MIRRORED_FEATURES) + GEOMETRY_PLANES + lit

    def hides(self, point: Vector) -> bool:
        """Whether the point lies under the ground, or behind the backdrop."""
        x, y, z = point
        heading, start, radius = self.backdrop
        if z < 0:
            return True
        past_start = x * math.cos(heading) + y * math.sin(heading) - start
        if radius == 0 or past_start <= 0:
            return False
        return math.hypot(past_start, min(z - radius, 0)) > radius

    def usual_lamps(self, device: torch.device) -> Tensor:
        return constant(tuple(map(tuple, self.lamps)), device).view(-1, 3)

    def lamps_or_usual(self, lamps: Tensor) -> Tensor:
        """The lamps' positions ``[B, L, 3]``, or their usual places if none are given."""
        usual = self.usual_lamps(lamps.device)
        if lamps.shape[1] == 0 or len(usual) == 0:
            return usual.expand(len(lamps), -1, -1)
        if lamps.shape[1] != len(usual):
            raise InputError(f"the model knows {len(usual)} lamps, got {lamps.shape[1]}")
        return lamps

    def require_visible(self, boxes: Tensor) -> None:
        """Raises if the ground or the backdrop would hide any of these boxes ``[N, 7]``."""
        hidden = [center for center in boxes[:, :3].tolist() if self.hides(center)]
        if hidden:
            raise InputError(
                f"{len(hidden)} boxes lie below z = 0 or behind --model.solids.backdrop, where the "
                "renderer cannot see them: move the backdrop, or use clevr-tiny, which assumes "
                "no ground"
            )


def draw_solids(
    objects: Instances,
    appearance: Tensor,
    background: Tensor,
    lamps: Tensor,
    projections: Tensor,
    size: Size,
    classes: tuple[str, ...],
    config: SolidsConfig,
    dtype: torch.dtype,
) -> Tensor:
    """``[B, C, H, W]``: each pixel's class score and appearance first. `lamps` is ``[B, L, 3]``."""
    device = lamps.device
    labels = objects.labels.clamp(0)
    is_round = constant(tuple(name in config.cylinders for name in classes), device, torch.bool)
    bevels = constant(tuple(config.bevels), device)[labels] * objects.boxes[..., 3:6].amin(-1) / 2
    sides = constant(tuple(config.lamp_sides), device).expand(len(lamps), -1)
    power = math.pi * config.usual_lamps(device).square().sum(-1, True)  # 1 arrives at the origin
    seen, mirrored = dp_kernels.trace_surfaces(
        dp_kernels.Shapes(objects.boxes, is_round[labels], bevels),
        dp_kernels.Lamps(lamps, sides, power.expand_as(lamps)),
        dp_kernels.Ground(1.0, *config.backdrop),
        projections,
        size,
    )

    # The rows are those of the mask: the sky, the ground, then the objects.
    floor = F.pad(background, (len(classes), 0))[:, None]
    features = object_features(objects, appearance, len(classes))
    table = torch.cat([torch.zeros_like(floor), floor, features], dim=1)
    first_rows = 2 + table.shape[1] * torch.arange(len(table), device=device)[:, None, None]
    table = table.flatten(0, 1)
    table = table if table.requires_grad else table.to(dtype)  # gradients add up in float32
    _, rays = pixel_rays(projections, size)

    def strip(rows: slice) -> Tensor:
        own = _rows(seen, rows)
        other = _rows(mirrored, rows)
        geometry = _geometry(own, other, lamps, rays[:, rows].movedim(-1, 1).contiguous())
        parts = [
            F.embedding(own.mask + first_rows, table).to(dtype),
            F.embedding(other.mask + first_rows, table[:, :MIRRORED_FEATURES]).to(dtype),
            geometry.to(dtype).movedim(1, -1).contiguous(),
        ]
        return torch.cat(parts, dim=-1)

    return in_strips(strip, seen.mask).movedim(-1, 1)


def _rows(surfaces: dp_kernels.Surfaces, rows: slice) -> dp_kernels.Surfaces:
    return dp_kernels.Surfaces(*(field[..., rows, :] for field in surfaces))


def _geometry(
    seen: dp_kernels.Surfaces, mirrored: dp_kernels.Surfaces, lamps: Tensor, rays: Tensor
) -> Tensor:
    """``[B, C, H, W]``: each pixel's position, normal, rays, reflection and light."""
    rays = rays * _dot(rays, rays).rsqrt()
    facing = -_dot(rays, seen.normal)
    reflected = rays + 2 * facing * seen.normal

    def per_lamp(vectors: Tensor) -> Tensor:
        return torch.einsum("blc,bchw->blhw", lamps, vectors)

    squared = lamps.square().sum(-1)[..., None, None] - 2 * per_lamp(seen.point)
    distances = (squared + _dot(seen.point, seen.point)).clamp(min=1e-6).sqrt()
    off_mirror = (per_lamp(reflected) - _dot(reflected, seen.point)) / distances - 1
    highlights = [3 * seen.irradiance * (k * off_mirror).clamp(-30, 0).exp() for k in SHININESS]

    gap = mirrored.point - seen.point
    mirrors_sky = mirrored.mask[:, None] == -2
    mirrors_ground = mirrored.mask[:, None] == -1
    mirrors_object = mirrored.mask[:, None] >= 0
    mirrored_nearness = (1 / (1 + _dot(gap, gap))).masked_fill(mirrors_sky, 0)
    ground_nearness = (-4 * seen.point[:, 2:].abs()).clamp(min=-30).exp()
    in_world = seen.point / constant(WORLD_UNITS, lamps.device)[:, None, None]
    planes = [2 * (in_world / 2).tanh(), seen.normal, rays, reflected, facing]
    planes += [mirrored_nearness, mirrors_ground, mirrors_object, mirrored.normal[:, 2:]]
    planes += [ground_nearness]
    light = [seen.irradiance, mirrored.irradiance, *highlights]
    return torch.cat([*planes, *light], dim=1).clamp_(max=8)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(dim=1, keepdim=True)

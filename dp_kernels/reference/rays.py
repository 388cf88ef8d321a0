"""Ray casting in a scene of analytic shapes. Rays are ``[B, R, 3]``, with unit directions."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import cross
from torch.nn import functional as F

from dp_kernels.structures import Ground, Lamps, Shapes

GROUND = -1
SKY = -2
EPSILON = 2e-4  # shapes are enlarged by this fraction of their radius, so sharp edges have normals


class Hits(NamedTuple):
    distance: Tensor  # [B, R]: infinite for the sky
    surface: Tensor  # [B, R]: the index of a shape, or GROUND or SKY
    point: Tensor  # zero for the sky
    normal: Tensor

    @property
    def offset_point(self) -> Tensor:
        """The hit points moved slightly off their surfaces, where further rays start."""
        return self.point + 1e-4 * self.normal


def dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(dim=-1, keepdim=True)


def unit(vectors: Tensor) -> Tensor:
    return F.normalize(vectors, dim=-1, eps=1e-30)


def tangent_of(normal: Tensor) -> Tensor:
    """Returns a unit vector perpendicular to `normal`: horizontal, unless that is near vertical."""
    x, y, z = normal.unbind(-1)
    level = torch.stack([-y, x, 0 * x], dim=-1)
    other = torch.stack([0 * x, -z, y], dim=-1)
    return unit(level.where(z.abs()[..., None] < 0.999, other))


def camera_rays(projection: Tensor, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the origins and directions of rays through `pixels` ``[B, R, 2]``.

    The third result ``[B, R]`` is the distance along each ray per unit of depth.
    """
    inverse = torch.linalg.inv(projection[..., :3].double())
    steps = F.pad(pixels, (0, 1), value=1) @ inverse.mT
    eye = -(inverse @ projection[..., 3:].double()).mT
    return eye.expand_as(steps), unit(steps), steps.norm(dim=-1)


def _rotated(vectors: Tensor, yaw: Tensor) -> Tensor:
    x, y, z = vectors.unbind(-1)
    rotated = x * yaw.cos() - y * yaw.sin(), x * yaw.sin() + y * yaw.cos(), z
    return torch.stack(torch.broadcast_tensors(*rotated), dim=-1)


def _shape_hits(shapes: Shapes, origin: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the distance ``[B, R, N]`` to each shape along each ray, and the normal there.

    A shape is the set of points within its bevel of an inner box or cylinder, its core.
    The distance to a convex shape is convex along a ray, so Newton's method finds the first root.
    """
    boxes = shapes.boxes.double()[:, None]
    is_round = shapes.cylinder[:, None, :, None]
    half = boxes[..., 3:6] / 2
    yaw = boxes[..., 6]
    bevel = shapes.bevel.double()[:, None, :, None].clamp(min=0).minimum(half.amin(-1, True))
    core = half - bevel
    radius = core[..., ::2].norm(dim=-1, keepdim=True).where(is_round, core.norm(2, -1, True))
    epsilon = EPSILON * (radius + bevel)
    start = _rotated(origin[:, :, None] - boxes[..., :3], -yaw)
    along = _rotated(direction[:, :, None], -yaw)

    def from_core(points: Tensor) -> Tensor:
        square = points - points.clamp(-core, core)
        flat = points[..., :2] * (1 - core[..., :1] / points[..., :2].norm(2, -1, True)).clamp(0)
        return torch.cat([flat, square[..., 2:]], dim=-1).where(is_round, square)

    t = torch.zeros_like(start[..., :1])
    for _ in range(24):
        away = from_core(start + t * along)
        gap = away.norm(2, -1, True) - bevel - epsilon
        slope = dot(unit(away), along)
        t = (t - gap / slope).where((slope < 0) & (gap > 0), t)
    exists = (half > 0).all(dim=-1) & boxes.isfinite().all(dim=-1)
    is_hit = exists & ((gap < epsilon) & (slope < 0))[..., 0]
    return t[..., 0].where(is_hit, torch.inf), _rotated(unit(away), yaw)


def _ground_hits(ground: Ground, origin: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the distances ``[B, R, 1]`` and normals of the ground, which is one-sided."""
    _, heading, start, radius = ground
    behind, up = origin.new_tensor([[math.cos(heading), math.sin(heading), 0], [0, 0, 1]])
    h = dot(origin, behind) - start
    z = origin[..., 2:] - radius
    dh = dot(direction, behind)
    dz = direction[..., 2:]
    down = -origin[..., 2:] / dz
    on_plane = (dz < 0) & (origin[..., 2:] > 0) & ((h + down * dh <= 0) | (radius == 0))
    a = dh * dh + dz * dz
    b = h * dh + z * dz
    far = ((b * b - a * (h * h + z * z - radius**2)).sqrt() - b) / a
    on_curve = (far > 0) & (h + far * dh >= 0) & (z + far * dz <= 0) & (radius > 0)
    inward = -unit(behind * (h + far * dh) + up * (z + far * dz))
    return down.where(on_plane, far.where(on_curve, torch.inf)), up.where(on_plane, inward)


def cast(
    shapes: Shapes, ground: Ground | None, origin: Tensor, direction: Tensor, left: Tensor | None
) -> Hits:
    """Returns each ray's nearest hit. It ignores the shape `left` ``[B, R]`` that it leaves."""
    distances, normals = _shape_hits(shapes, origin, direction)
    if left is not None:
        own = left[..., None] == torch.arange(distances.shape[2], device=left.device)
        distances = distances.masked_fill(own, torch.inf)
    sky = torch.full_like(origin[..., :1], torch.inf), torch.zeros_like(origin)
    floor = sky if ground is None else _ground_hits(ground, origin, direction)
    distance, row = torch.cat([sky[0], floor[0], distances], dim=2).min(dim=2)
    normals = torch.cat([sky[1][:, :, None], floor[1][:, :, None], normals], dim=2)
    normal = normals.take_along_dim(row[..., None, None], dim=2)[:, :, 0]
    point = (origin + distance[..., None] * direction).where(row[..., None] > 0, 0)
    return Hits(distance, row + SKY, point, normal)


class Lamp(NamedTuple):
    """One lamp of each scene. The vectors are ``[B, 1, 3]``, and `side` is ``[B, 1, 1]``."""

    position: Tensor
    side: Tensor
    intensity: Tensor
    u: Tensor
    v: Tensor
    normal: Tensor

    @classmethod
    def each_of(cls, lamps: Lamps) -> list["Lamp"]:
        position = lamps.position.double()
        normal = -unit(position)
        u = tangent_of(normal)
        fields = position, lamps.side.double()[..., None], lamps.power.double() / math.pi
        frame = u, cross(normal, u), normal
        return [cls(*(x[:, i, None] for x in fields + frame)) for i in range(position.shape[1])]

    def light(
        self, shapes: Shapes, hits: Hits, a: Tensor | float, b: Tensor | float
    ) -> tuple[Tensor, Tensor]:
        """Returns directions to the lamp's point (a, b), and the fraction of light that arrives."""
        offset = (
            self.position
            + self.side * ((a - 0.5) * self.u + (b - 0.5) * self.v)
            - hits.offset_point
        )
        distance = offset.norm(dim=-1, keepdim=True)
        towards = unit(offset)
        is_clear = (
            cast(shapes, None, hits.offset_point, towards, hits.surface).distance[..., None]
            > distance
        )
        at_lamp = -dot(self.normal, towards)
        arrives = is_clear & (dot(hits.normal, towards) > 0) & (at_lamp > 0)
        return towards, (at_lamp / distance**2).where(arrives, 0)

    def radiance(self, origin: Tensor, direction: Tensor, limit: Tensor) -> Tensor:
        """Returns the radiance that rays receive from the lamp, if they hit it before `limit`."""
        facing = dot(direction, self.normal)
        t = dot(self.position - origin, self.normal) / facing
        point = origin + t * direction - self.position
        across = 2 * dot(point, self.u).abs().maximum(dot(point, self.v).abs())
        is_hit = (facing < 0) & (t > 0) & (t < limit[..., None]) & (across < self.side)
        return (self.intensity / self.side**2).where(is_hit, 0)

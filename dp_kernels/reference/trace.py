"""The two tracers in float64, with every path of every pixel at once.

The path tracer uses the same random numbers as the kernel, so their pictures agree pixel by pixel.
The exception is a path that grazes an edge, which may go another way in the kernel's float32.
"""

import math

import torch
from torch import Tensor
from torch.linalg import cross
from torch.nn import functional as F

from dp_kernels.reference.rays import SKY, Hits, Lamp, camera_rays, cast, dot, tangent_of, unit
from dp_kernels.structures import Ground, Lamps, Materials, Raster, Shapes, Surfaces

# A path's first seven random numbers each advance by one of these steps from one path of a pixel to
# the next. Two choose the place in the pixel, two the point on the lamps, and three the first
# scattering.
STEPS = 0.7548777, 0.5698403, 0.2928932, 0.6339746, 0.4142136, 0.6180340, 0.1339746
# Limits on the light that is added at once, against fireflies.
REFLECTION_CAP = 4.0
SCATTERED_CAP = 0.5


def _pixels(projection: Tensor, size: tuple[int, int]) -> Tensor:
    """Returns the (u, v) of every pixel, as ``[B, H·W, 2]``."""
    height, width = size
    rows = torch.arange(height, device=projection.device).double()
    columns = torch.arange(width, device=projection.device).double()
    return torch.cartesian_prod(rows, columns).flip(1).expand(len(projection), -1, -1)


def _planes(values: Tensor, size: tuple[int, int]) -> Tensor:
    return values.float().mT.unflatten(2, size)


def trace_surfaces(
    shapes: Shapes,
    lamps: Lamps,
    ground: Ground,
    projection: Tensor,
    size: tuple[int, int],
    *,
    samples: int = 8,
) -> tuple[Surfaces, Surfaces]:
    def surfaces(hits: Hits) -> Surfaces:
        irradiance = hits.point.new_zeros(*hits.surface.shape, lamps.side.shape[1])
        for lamp, total in zip(Lamp.each_of(lamps), irradiance.split(1, dim=2), strict=False):
            for k in range(samples):  # a Fibonacci lattice
                place = (k + 0.5) / samples, (0.5 + (k - (samples - 1) / 2) * 0.618034) % 1
                towards, share = lamp.light(shapes, hits, *place)
                total += share * dot(hits.normal, towards) * lamp.intensity.mean(-1, True) / samples
        fields = (_planes(x, size) for x in (hits.point, hits.normal, irradiance))
        return Surfaces._make((*fields, hits.surface.unflatten(1, size)))

    origin, direction, _ = camera_rays(projection, _pixels(projection, size))
    seen = cast(shapes, ground, origin, direction, None)
    reflected = direction - 2 * dot(direction, seen.normal) * seen.normal
    far = cast(shapes, ground, seen.offset_point, reflected, seen.surface)
    mirrors = seen.surface >= 0
    vectors = (x.where(mirrors[..., None], 0) for x in (far.point, far.normal))
    return surfaces(seen), surfaces(Hits(far.distance, far.surface.where(mirrors, SKY), *vectors))


def _mix(z: Tensor) -> Tensor:
    """SplitMix64's output function, on int64 values that stand for unsigned ones."""

    def xorshift(z: Tensor, bits: int) -> Tensor:
        unsigned_mask = (1 << (64 - bits)) - 1
        return z ^ ((z >> bits) & unsigned_mask)

    z = xorshift(z + (0x9E3779B97F4A7C15 - 2**64), 30) * (0xBF58476D1CE4E5B9 - 2**64)
    return xorshift(xorshift(z, 27) * (0x94D049BB133111EB - 2**64), 31)


def _uniform(bits: Tensor, which: int) -> Tensor:
    return ((bits >> (21 * which)) & 0x1FFFFF).double() / 2**21


def _capped(light: Tensor, cap: Tensor) -> Tensor:
    return light * (cap / light.amax(dim=-1, keepdim=True)).clamp(max=1)


class _Surface:
    """The material at each ray's hit, in a frame with z along the normal and x horizontal."""

    def __init__(
        self, hits: Hits, direction: Tensor, shapes: Shapes, materials: Materials, albedo: float
    ) -> None:
        def at_hits(values: Tensor | None, ground: float) -> Tensor:
            values = torch.full_like(shapes.bevel, ground) if values is None else values
            rows = F.pad(torch.atleast_3d(values.double()), (0, 0, 2, 0), value=ground)
            return rows.take_along_dim(hits.surface[..., None] - SKY, dim=1)

        white = at_hits(materials.sheen, 0) * (1 + dot(hits.normal, direction)) ** 3
        self.diffuse = at_hits(materials.diffuse, albedo) * (1 - white) + white
        self.rough = at_hits(materials.rough, 0)
        self.sharp = at_hits(materials.sharp, 0)
        self.alphas = at_hits(materials.alpha, 1)
        self.stretch = at_hits(materials.stretch, 1)

        x, y, _ = (hits.offset_point - at_hits(shapes.boxes[..., :3], 0)).unbind(-1)
        around = torch.stack([-y, x, 0 * x], dim=-1)
        across = cross(
            hits.normal, around.where(hits.surface[..., None] >= 0, x.new_tensor([1, 0, 0]))
        )
        v = unit(across).where(
            dot(across, across) > 1e-12, cross(hits.normal, tangent_of(hits.normal))
        )
        self.frame = torch.stack([cross(v, hits.normal), v, hits.normal], dim=-2)
        self.view = self.local(-direction)

    def local(self, directions: Tensor) -> Tensor:
        return (self.frame @ directions[..., None])[..., 0]

    def _ggx(self, alpha: Tensor) -> Tensor:
        """The factors by which a GGX lobe of this roughness stretches x, y and z."""
        return torch.cat([alpha * self.stretch, alpha / self.stretch, torch.ones_like(alpha)], -1)

    def _shadowing(self, ggx: Tensor, light: Tensor) -> Tensor:
        """Returns Smith's shadowing term, divided by four times the cosine of the view."""
        view, lamp = (d[..., 2:].abs() + (ggx * d).norm(2, -1, True) for d in (self.view, light))
        return light[..., 2:] / (view * lamp)

    def reflectance(self, towards: Tensor) -> Tensor:
        """Returns the BRDF of the diffuse and rough lobes, times the cosine of the light."""
        light = self.local(towards)
        ggx = self._ggx(self.alphas[..., :1])
        half = unit(self.view + light)
        density = 1 / (math.pi * ggx.prod(-1, True) * dot(half / ggx, half / ggx) ** 2)
        rough = (density * self._shadowing(ggx, light)).nan_to_num().clamp(min=0)
        return self.diffuse * light[..., 2:] / math.pi + self.rough * rough

    def scatter(self, lobe: Tensor, u1: Tensor, u2: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Samples new directions from three uniform numbers.

        Returns the directions, their weights, and whether each came from the sharp lobe.
        """
        matte, broad, mirror = (x.amax(-1, True) for x in (self.diffuse, self.rough, self.sharp))
        total = matte + broad + mirror
        angle = (u2 - 0.5) * math.tau
        is_diffuse = lobe * total < matte
        is_sharp = (mirror > 0) & (lobe * total >= matte + broad)
        color = self.diffuse.where(is_diffuse, self.sharp.where(is_sharp, self.rough))
        spread = torch.cat([u1.sqrt() * angle.cos(), u1.sqrt() * angle.sin(), (1 - u1).sqrt()], -1)
        ggx = self._ggx(self.alphas[..., 1:].where(is_sharp, self.alphas[..., :1]))
        half = unit(ggx * spread)
        reflected = 2 * dot(self.view, half) * half - self.view
        kept = 4 * self._shadowing(ggx, reflected) * dot(self.view, half) / half[..., 2:]
        light = spread.where(is_diffuse, reflected)
        gain = kept.where(~is_diffuse, 1) * total
        weight = (color * gain / color.amax(-1, True)).where((light[..., 2:] > 0) & (gain > 0), 0)
        return (self.frame.mT @ light[..., None])[..., 0], weight, is_sharp


def trace_scenes(
    shapes: Shapes,
    materials: Materials,
    lamps: Lamps,
    ground: Ground,
    projection: Tensor,
    size: tuple[int, int],
    seeds: Tensor,
    *,
    samples: int = 16,
    bounces: int = 3,
) -> Raster:
    pixels = _pixels(projection, size)
    origin, direction, per_depth = camera_rays(projection, pixels)
    centers = cast(shapes, ground, origin, direction, None)
    depth = (centers.distance / per_depth).where(centers.surface != SKY, 0)

    ray = torch.arange(pixels.shape[1] * samples, device=seeds.device)
    path = (ray % max(samples, 1))[:, None]
    pixel = ray // max(samples, 1)
    keys = _mix(_mix(seeds.long())[:, None] + pixel)[..., None]
    first = _uniform(_mix(keys - 1 - torch.arange(len(STEPS), device=seeds.device)), 0)
    draws = (first + (path + 1) * first.new_tensor(STEPS)) % 1
    origin, direction, _ = camera_rays(projection, pixels[:, pixel] + draws[..., :2] - 0.5)

    light = torch.zeros_like(origin)
    weight = torch.ones_like(origin)
    cap = torch.full_like(first[..., :1], torch.inf)
    left = None
    is_mirrored = torch.zeros_like(keys, dtype=torch.bool)
    for bounce in range(bounces + 1):
        hits = cast(shapes, ground, origin, direction, left)
        surface = _Surface(hits, direction, shapes, materials, ground.albedo)
        direct = torch.zeros_like(light)
        for lamp in Lamp.each_of(lamps):
            reflection = lamp.radiance(origin, direction, hits.distance) * is_mirrored
            light += _capped(weight * reflection, cap.clamp(max=REFLECTION_CAP))
            towards, share = lamp.light(shapes, hits, draws[..., 2:3], draws[..., 3:4])
            direct += (surface.reflectance(towards) * lamp.intensity * share).where(share > 0, 0)
        light += _capped(weight * direct, cap)

        if bounce == 0:
            uniforms = list(draws[..., 4:].split(1, -1))
        else:
            bits = _mix(keys + (bounce << 32) + path)
            uniforms = [_uniform(bits, which) for which in range(3)]
        direction, gain, is_mirrored = surface.scatter(*uniforms)
        weight = (weight * gain).where(hits.surface[..., None] != SKY, 0)
        origin = hits.offset_point
        left = hits.surface
        cap = cap.where(is_mirrored, SCATTERED_CAP)

    image = light.unflatten(1, (pixels.shape[1], samples)).sum(dim=2) / max(samples, 1)
    mask = centers.surface.clamp(min=-1).unflatten(1, size)
    return Raster(_planes(image, size), depth.float().unflatten(1, size), mask)

"""CLEVR's materials, lamps and ground, and the path tracing of its scenes.

Bevelled shapes stand under three square lamps and a sun, and a path has three bounces. Rubber is
Lambertian with a white sheen at its rim, and metal is two GGX lobes, brushed around the upright
axis. Bright, rare paths are capped, which dims glints and caustics.

Bevels and lamps are as CLEVR's generator defines them. The backdrop, the sun and the materials were
fitted by least squares to 50 official images, together with those images' lamp positions.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import dp_kernels
from diffpillars.datasets.clevr.records import ObjectRecord
from diffpillars.images import Size
from diffpillars.runtime.constants import constant
from diffpillars.runtime.devices import upload
from diffpillars.structures import Camera

COLORS = {  # divided by 255, these are linear albedos
    "gray": (87, 87, 87),
    "red": (173, 35, 35),
    "blue": (42, 75, 215),
    "green": (29, 105, 20),
    "brown": (129, 74, 25),
    "purple": (129, 38, 192),
    "cyan": (41, 208, 208),
    "yellow": (255, 238, 51),
}
BEVELS = {"cube": 0.176, "sphere": 1.0, "cylinder": 0.046}  # as shares of the half size


class Material(NamedTuple):
    """The fields of `dp_kernels.Materials`. The first three scale the object's colour."""

    diffuse: float
    rough: float
    sharp: float
    alpha: tuple[float, float]
    sheen: float
    stretch: float


# These, the sun's irradiance and the backdrop are fitted to the first 50 official sample images.
MATERIALS = {
    "rubber": Material(0.947, 0.0, 0.0, (0.2, 0.01), sheen=0.115, stretch=1.0),
    "metal": Material(0.0, 0.42, 0.56, (0.187, 0.01), sheen=0.0, stretch=0.755),
}
GROUND = dp_kernels.Ground(0.8, backdrop_heading=2.7, backdrop_start=4.25, backdrop_radius=18.3)

# The sun is a fourth lamp, so far away that its rays are parallel: it is 11° wide.
_SUN_DISTANCE = 1000.0
LAMP_POSITIONS = (
    (6.4467, -2.9052, 4.2584),
    (-1.1685, 2.6460, 5.8157),
    (-4.6711, -4.0136, 3.0112),
    (0.4145 * _SUN_DISTANCE, -0.1946 * _SUN_DISTANCE, 0.889 * _SUN_DISTANCE),
)
LAMP_SIDES = (0.5, 1.0, 0.5, 0.17 * _SUN_DISTANCE)
LAMP_POWERS = (78.5, 39.3, 23.6, 0.466 * math.pi * _SUN_DISTANCE**2)
LAMP_COLORS = ((1, 0.932, 0.817), (1, 1, 1), (0.762, 0.818, 1), (1, 1, 1))

# The most paths of a picture in one call of the tracer, which hears no signal: 2 s of a core.
MAX_PATHS = 2**25


class TraceInput(NamedTuple):
    """Everything that decides one traced picture."""

    objects: Sequence[ObjectRecord]
    camera: Camera
    seed: int = 0
    lamp_positions: Sequence[Sequence[float]] = LAMP_POSITIONS


def srgb(linear: Tensor) -> Tensor:
    linear = linear.clamp(0, 1)
    return torch.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


def _row(item: ObjectRecord) -> list[float]:
    """An object's 22 numbers in a `TraceBatch`, which `trace_packed` splits again."""
    color = [channel / 255 for channel in COLORS[item.color]]
    material = MATERIALS[item.material]
    weights = material.diffuse, material.rough, material.sharp
    lobes = [weight * channel for weight in weights for channel in color]
    bevel = BEVELS[item.shape] * item.center[2]
    return [
        *item.labelled_box().box,
        1.0 if item.shape == "cylinder" else 0.0,
        bevel,
        *lobes,
        *material.alpha,
        material.sheen,
        material.stretch,
    ]


class TraceBatch(NamedTuple):
    """Several `TraceInput`s as tensors."""

    objects: Tensor  # [B, N, 22], padded with zeros
    lamp_positions: Tensor  # [B, L, 3]
    projections: Tensor  # [B, 3, 4]
    seeds: Tensor  # [B]


def pack(scenes: Sequence[TraceInput]) -> TraceBatch:
    rows = [torch.tensor([_row(item) for item in scene.objects]).view(-1, 22) for scene in scenes]
    return TraceBatch(
        pad_sequence(rows, batch_first=True),
        torch.tensor([scene.lamp_positions for scene in scenes], dtype=torch.float32),
        torch.stack([scene.camera.projection() for scene in scenes]).double(),
        torch.tensor([scene.seed for scene in scenes]),
    )


def trace(
    scenes: Sequence[TraceInput], samples: int, device: torch.device | str = "cpu"
) -> dp_kernels.Raster:
    """The sRGB images, depths and masks of scenes whose cameras have one size."""
    packed = TraceBatch(*(upload(field, torch.device(device)) for field in pack(scenes)))
    return trace_packed(packed, scenes[0].camera.size, samples)


def trace_packed(scenes: TraceBatch, size: Size, samples: int) -> dp_kernels.Raster:
    """The sRGB images, depths and masks of packed scenes, on their device and at this size."""
    device = scenes.objects.device
    count = len(scenes.objects)
    boxes, cylinder, bevel, diffuse, rough, sharp, alpha, finish = scenes.objects.split(
        [7, 1, 1, 3, 3, 3, 2, 2], dim=-1
    )
    power = constant(LAMP_POWERS, device)[:, None] * constant(LAMP_COLORS, device)
    sides = constant(LAMP_SIDES, device).expand(count, -1)
    trace_pass = partial(
        dp_kernels.trace_scenes,
        dp_kernels.Shapes(boxes, cylinder[..., 0].bool(), bevel[..., 0]),
        dp_kernels.Materials(diffuse, rough, sharp, alpha, finish[..., 0], finish[..., 1]),
        dp_kernels.Lamps(scenes.lamp_positions, sides, power.expand(count, -1, -1)),
        GROUND,
        scenes.projections,
        size,
    )
    most = max(MAX_PATHS // (size.height * size.width), 1)
    done = min(samples, most)
    raster = trace_pass(scenes.seeds, samples=done)
    while done < samples:
        more = min(samples - done, most)
        image = trace_pass(scenes.seeds ^ done, samples=more).image
        done += more
        raster.image.lerp_(image, more / done)
    return raster._replace(image=srgb(raster.image))

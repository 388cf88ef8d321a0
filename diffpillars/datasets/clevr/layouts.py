"""Random objects, layouts and edits by CLEVR's rules."""

import math
import random
from collections.abc import Sequence

import torch
from msgspec.structs import replace

from diffpillars.datasets.clevr.records import OFFICIAL_SIZE, ObjectRecord, SceneRecord
from diffpillars.datasets.clevr.tracing import BEVELS, COLORS, MATERIALS, TraceInput, trace
from diffpillars.structures import Camera

HALF_SIZES = {"small": 0.35, "large": 0.7}
CONTINUOUS_HALF_SIZES = 0.3, 0.75
CLEVR_COUNTS = (3, 10)
MAX_COUNT = 15
MAX_ZOOM = 2.5  # at this zoom, a picture 192 wide has the detail of an official one
DIRECTIONS = {
    "right": (0.6563113, 0.7544903, 0.0),
    "left": (-0.6563113, -0.7544903, 0.0),
    "behind": (-0.7544903, 0.6563113, 0.0),
    "front": (0.7544903, -0.6563113, 0.0),
}
MIN_GAP = 0.25
MIN_MARGIN = 0.4
MIN_VISIBLE_SHARE = 200 / math.prod(OFFICIAL_SIZE)


def offset_along(direction: str, item: ObjectRecord, origin: ObjectRecord) -> float:
    x, y, _ = DIRECTIONS[direction]
    return (item.center[0] - origin.center[0]) * x + (item.center[1] - origin.center[1]) * y


def _clear_of(item: ObjectRecord, other: ObjectRecord, margin: float) -> bool:
    gap = math.dist(item.center[:2], other.center[:2]) - item.center[2] - other.center[2]
    return gap >= MIN_GAP and all(
        abs(offset_along(direction, item, other)) >= margin for direction in ("right", "behind")
    )


def random_layout(objects: Sequence[ObjectRecord], rng: random.Random) -> list[ObjectRecord]:
    """The objects in new random places. After 50 failures to place one, all start again.

    Over ten objects cannot keep CLEVR's margins, so they are placed without, and spread wider.
    """
    is_crowded = len(objects) > CLEVR_COUNTS[1]
    margin = 0 if is_crowded else MIN_MARGIN
    reach = 3.3 if is_crowded else 3
    placed: list[ObjectRecord] = []
    while len(placed) < len(objects):
        item = objects[len(placed)]
        for _ in range(50):
            center = rng.uniform(-reach, reach), rng.uniform(-reach, reach), item.center[2]
            moved = replace(item, center=center, rotation=rng.uniform(0, 360))
            if all(_clear_of(moved, other, margin) for other in placed):
                placed.append(moved)
                break
        else:
            placed = []
    return placed


def all_visible(objects: Sequence[ObjectRecord], camera: Camera) -> bool:
    mask = trace([TraceInput(objects, camera.resized(120, 80))], samples=0).mask.flatten()
    pixels = torch.bincount(mask + 1, minlength=len(objects) + 1)[1:]
    return bool((pixels >= MIN_VISIBLE_SHARE * len(mask)).all())


def random_object(rng: random.Random, is_continuous: bool) -> ObjectRecord:
    if is_continuous:
        half = rng.uniform(*CONTINUOUS_HALF_SIZES)
    else:
        half = rng.choice(list(HALF_SIZES.values()))
    size = min(HALF_SIZES, key=lambda name: abs(HALF_SIZES[name] - half))
    shape = rng.choice(list(BEVELS))
    material = rng.choice(list(MATERIALS))
    color = rng.choice(list(COLORS))
    return ObjectRecord(shape, size, material, color, (0, 0, half), 0)  # type: ignore[arg-type]


def jittered(point: Sequence[float], reach: float, rng: random.Random) -> list[float]:
    return [value + rng.uniform(-reach, reach) for value in point]


def _close_up(camera: Camera, objects: Sequence[ObjectRecord], rng: random.Random) -> Camera:
    """A camera zoomed into a random part of the picture, which usually holds an object."""
    zoom = min(rng.uniform(1.3, 3.3), MAX_ZOOM)
    width = camera.width / zoom
    height = camera.height / zoom
    u = rng.uniform(0, camera.width)
    v = rng.uniform(0, camera.height)
    if objects and rng.random() < 0.85:
        u, v, _ = camera.project(torch.tensor(rng.choice(objects).center)).tolist()
    left = min(max(u - rng.uniform(0.2, 0.8) * width, 0), camera.width - width)
    top = min(max(v - rng.uniform(0.2, 0.8) * height, 0), camera.height - height)
    return camera.zoomed(zoom, left, top)


def random_edit(shot: TraceInput, rng: random.Random) -> TraceInput:
    """A random mix of an orbit, a new layout, removed objects and a close-up."""
    objects = shot.objects
    camera = shot.camera
    if rng.random() < 0.7:
        degrees = rng.uniform(-180, 180) if rng.random() < 0.3 else rng.gauss(0, 30)
        camera = camera.orbit(degrees, rng.triangular(-12, 25, 0))
    if camera is shot.camera or rng.random() < 0.5:
        objects = random_layout(objects, rng)
    seed = rng.getrandbits(63)
    if objects and rng.random() < 0.25:
        objects = objects[: rng.randrange(len(objects))]
    if rng.random() < 0.55:
        camera = _close_up(camera, objects, rng)
    return shot._replace(objects=objects, camera=camera, seed=seed)


def make_record(filename: str, shot: TraceInput) -> SceneRecord:
    centers = torch.tensor([item.center for item in shot.objects], dtype=torch.float64).view(-1, 3)
    objects = [
        replace(item, pixel_coords=(round(u + 0.5), round(v + 0.5), w))
        for item, (u, v, w) in zip(shot.objects, shot.camera.project(centers).tolist(), strict=True)
    ]
    return SceneRecord(
        filename, objects, shot.camera, tuple((x, y, z) for x, y, z in shot.lamp_positions)
    )

"""Random scenes by CLEVR's rules, each decided by the seed, the split and its index alone."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from msgspec.structs import replace

from diffpillars.data.clevr import NOMINAL_EYE, OFFICIAL_SIZE, ObjectRecord, SceneRecord, camera_at
from diffpillars.data.clevr_look import BEVELS, COLORS, LAMP_POSITIONS, MATERIALS, Shot, trace
from diffpillars.data.samples import Sample, View
from diffpillars.errors import InputError, require_range
from diffpillars.geometry import Camera

HALF_SIZES = {"small": 0.35, "large": 0.7}
CONTINUOUS_HALF_SIZES = 0.3, 0.75
CLEVR_COUNTS, MAX_COUNT = (3, 10), 15
MAX_ZOOM = 2.5  # at which a picture 192 wide has the detail of an official one
DIRECTIONS = {
    "right": (0.6563113, 0.7544903, 0.0),
    "left": (-0.6563113, -0.7544903, 0.0),
    "behind": (-0.7544903, 0.6563113, 0.0),
    "front": (0.7544903, -0.6563113, 0.0),
}
MIN_GAP, MIN_MARGIN = 0.25, 0.4
MIN_VISIBLE_SHARE = 200 / math.prod(OFFICIAL_SIZE)


def offset_along(direction: str, item: ObjectRecord, origin: ObjectRecord) -> float:
    x, y, _ = DIRECTIONS[direction]
    return (item.center[0] - origin.center[0]) * x + (item.center[1] - origin.center[1]) * y


def _clear_of(item: ObjectRecord, other: ObjectRecord, margin: float) -> bool:
    gap = math.dist(item.center[:2], other.center[:2]) - item.center[2] - other.center[2]
    return gap >= MIN_GAP and all(
        abs(offset_along(direction, item, other)) >= margin for direction in ("right", "behind")
    )


def arranged(objects: Sequence[ObjectRecord], rng: random.Random) -> list[ObjectRecord]:
    """The objects in new places. After 50 failures to place one, all start again.

    More objects than CLEVR has could not keep its margins, so they drop them, and spread wider.
    """
    margin, reach = (MIN_MARGIN, 3) if len(objects) <= CLEVR_COUNTS[1] else (0, 3.3)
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


def _all_visible(objects: Sequence[ObjectRecord], camera: Camera) -> bool:
    mask = trace([Shot(objects, camera.resized(120, 80))], samples=0).mask.flatten()
    pixels = torch.bincount(mask + 1, minlength=len(objects) + 1)[1:]
    return bool((pixels >= MIN_VISIBLE_SHARE * len(mask)).all())


def _random_object(rng: random.Random, is_continuous: bool) -> ObjectRecord:
    half = (
        rng.uniform(*CONTINUOUS_HALF_SIZES) if is_continuous else rng.choice([*HALF_SIZES.values()])
    )
    size = min(HALF_SIZES, key=lambda name: abs(HALF_SIZES[name] - half))
    shape, material, color = (rng.choice(list(table)) for table in (BEVELS, MATERIALS, COLORS))
    return ObjectRecord(shape, size, material, color, (0, 0, half), 0)  # type: ignore[arg-type]


def _jittered(point: Sequence[float], reach: float, rng: random.Random) -> list[float]:
    return [value + rng.uniform(-reach, reach) for value in point]


def _close_up(camera: Camera, objects: Sequence[ObjectRecord], rng: random.Random) -> Camera:
    """A part of the camera's picture, enlarged. Most hold an object."""
    zoom = min(rng.uniform(1.3, 3.3), MAX_ZOOM)
    width, height = camera.width / zoom, camera.height / zoom
    u, v = rng.uniform(0, camera.width), rng.uniform(0, camera.height)
    if objects and rng.random() < 0.85:
        u, v, _ = camera.project(torch.tensor(rng.choice(objects).center)).tolist()
    left = min(max(u - rng.uniform(0.2, 0.8) * width, 0), camera.width - width)
    top = min(max(v - rng.uniform(0.2, 0.8) * height, 0), camera.height - height)
    return camera.zoomed(zoom, left, top)


def _edited(shot: Shot, rng: random.Random) -> Shot:
    """The edits that users ask for: orbits, mostly modest, objects moved or removed, and detail."""
    objects, camera = shot.objects, shot.camera
    if rng.random() < 0.7:
        degrees = rng.uniform(-180, 180) if rng.random() < 0.3 else rng.gauss(0, 30)
        camera = camera.orbit(degrees, rng.triangular(-12, 25, 0))
    if camera is shot.camera or rng.random() < 0.5:
        objects = arranged(objects, rng)
    seed = rng.getrandbits(63)
    if objects and rng.random() < 0.25:
        objects = objects[: rng.randrange(len(objects))]
    if rng.random() < 0.55:
        camera = _close_up(camera, objects, rng)
    return shot._replace(objects=objects, camera=camera, seed=seed)


def _record(filename: str, shot: Shot) -> SceneRecord:
    centers = torch.tensor([item.center for item in shot.objects], dtype=torch.float64).view(-1, 3)
    objects = [
        replace(item, pixel_coords=(round(u + 0.5), round(v + 0.5), w))
        for item, (u, v, w) in zip(shot.objects, shot.camera.project(centers).tolist(), strict=True)
    ]
    return SceneRecord(
        filename, objects, shot.camera, tuple((x, y, z) for x, y, z in shot.lamp_positions)
    )


@dataclass(frozen=True)
class SyntheticClevr:
    """A data source that traces each scene when it is asked for."""

    count: int
    split: str = "train"
    seed: int = 0
    size: tuple[int, int] = OFFICIAL_SIZE  # width, height
    samples: int = 16
    edits: bool = False
    device: torch.device | str = "cpu"
    objects: tuple[int, int] = CLEVR_COUNTS  # the fewest and the most in a scene
    continuous: float = 0.0  # the share of scenes whose objects have any size, not one of two

    def __post_init__(self) -> None:
        for name in ("count", "samples"):
            if getattr(self, name) < 1:
                raise InputError(f"{name} must be at least 1, got {getattr(self, name)}")
        if not 0 <= self.objects[0] <= self.objects[1] <= MAX_COUNT:
            raise InputError(f"objects must be a range within 0 to {MAX_COUNT}, got {self.objects}")
        require_range(self, 0, 1, "continuous")

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Sample:
        sample, shots = self.untraced(index)
        raster = trace(shots, self.samples, self.device)
        views = [
            View(raster.image[i], view.truth, raster.depth[i])
            for i, view in enumerate((sample.view, sample.edit))
            if view
        ]
        return Sample(sample.name, *views)

    def untraced(self, index: int) -> tuple[Sample, list[Shot]]:
        """A sample whose images have no channels yet, and what to trace for them."""
        record, shots = self.describe(index)
        views = [
            View(torch.empty(0, *shot.camera.size), part.truth(shot.camera))
            for part, shot in zip((record, record.edit), shots, strict=False)
            if part
        ]
        return Sample(record.image_filename.removesuffix(".png"), *views), shots

    def describe(self, index: int) -> tuple[SceneRecord, list[Shot]]:
        """A scene's record, and what to trace: the scene, then its edit if it has one."""
        if not 0 <= index < self.count:
            raise IndexError(f"there is no scene {index} among {self.count}")
        rng = random.Random(f"{self.seed}/{self.split}/{index}")
        camera = camera_at(_jittered(NOMINAL_EYE, 0.5, rng), *self.size)
        lamps = [_jittered(position, 1, rng) for position in LAMP_POSITIONS[:-1]]
        count = rng.randint(*self.objects)
        is_continuous = self.continuous > 0 and rng.random() < self.continuous
        while True:
            objects = arranged([_random_object(rng, is_continuous) for _ in range(count)], rng)
            # Visibility is judged in the official frame, so layouts do not depend on the size.
            if _all_visible(objects, camera_at(camera.position, *OFFICIAL_SIZE)):
                break

        shots = [Shot(objects, camera, rng.getrandbits(63), [*lamps, LAMP_POSITIONS[-1]])]
        record = _record(f"CLEVR_{self.split}_{index:06d}.png", shots[0])
        if self.edits:
            shots.append(_edited(shots[0], rng))
            record.edit = _record(record.image_filename, shots[1])
        return record, shots

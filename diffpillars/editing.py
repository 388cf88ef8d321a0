"""Edits that involve several objects or scenes. Each returns a new scene, decided by its seed."""

import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

import dp_kernels
from diffpillars.errors import InputError
from diffpillars.geometry import Scene, SceneObject
from diffpillars.geometry.scene import MAX_OBJECTS

REACH = 3.0  # CLEVR's objects stand within this distance of the origin, in x and in y
GAP = 0.1  # between footprints
TRIES = 1024


def move_all(scene: Scene, dx: float = 0.0, dy: float = 0.0) -> Scene:
    for index in range(len(scene.objects)):
        scene = scene.move(index, dx, dy)
    return scene


def scatter(
    scene: Scene, distance: float, indices: Iterable[int] | None = None, *, seed: int = 0
) -> Scene:
    """Moves these objects, or all, by random offsets of at most `distance`.

    None lands on another, or further out than CLEVR's objects or than itself. One that has no room
    stays where it is.
    """
    if not 0 <= distance < math.inf:
        raise InputError(f"the distance must be finite and at least 0, got {distance}")
    generator = _generator(seed)
    for index in range(len(scene.objects)) if indices is None else indices:
        others, item = scene.remove(index), scene.objects[index]
        share, turn = torch.rand(2, TRIES, generator=generator)
        center = torch.tensor(item.box[:2])
        longest = min(distance, 3 * max(REACH, float(center.norm())))
        offsets = torch.view_as_real(torch.polar(longest * share.sqrt(), math.tau * turn))
        offsets = offsets[((center + offsets).abs() <= center.abs().clamp(min=REACH)).all(dim=1)]
        if len(free := offsets[_has_room(others, item, center + offsets)]):
            scene = scene.move(index, *free[0].tolist())
    return scene


def borrow(scene: Scene, donor: Scene, index: int, *, seed: int = 0) -> Scene:
    """Adds an object of another scene: where it stood there, or else in a random free place."""
    _require_same_weights(scene, donor)
    return _placed(scene, donor.object(index), _generator(seed), stays=True)


def populate(scene: Scene, count: int, donors: Sequence[Scene] = (), *, seed: int = 0) -> Scene:
    """`count` objects: the scene's first ones, then random ones of the donors, or its own."""
    if not 0 <= count <= MAX_OBJECTS:
        raise InputError(f"the count must be between 0 and {MAX_OBJECTS}, got {count}")
    for donor in donors:
        _require_same_weights(scene, donor)
    pool = [item for donor in donors or [scene] for item in donor.objects]
    missing = count - len(scene.objects)
    if missing > 0 and not pool:
        raise InputError("there is no object to copy")
    random.Random(seed).shuffle(pool)
    scene, generator = replace(scene, objects=scene.objects[:count]), _generator(seed)
    for i in range(missing):
        scene = _placed(scene, pool[i % len(pool)], generator, stays=False)
    return scene


def between(start: Scene, end: Scene, share: float) -> Scene:
    """`end`, with each box this share of the way from its place in `start`."""
    if start.labels != end.labels:
        raise InputError(
            f"the scenes must hold the same objects, got {start.labels} and {end.labels}"
        )
    objects = [
        replace(b, box=[(1 - share) * x + share * y for x, y in zip(a.box, b.box, strict=True)])  # type: ignore[arg-type]
        for a, b in zip(start.objects, end.objects, strict=True)
    ]
    return replace(end, objects=tuple(objects))


def _generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed % 2**64)


def _require_same_weights(scene: Scene, donor: Scene) -> None:
    if scene.weights and donor.weights and scene.weights != donor.weights:
        raise InputError(
            f"appearances by weights {donor.weights} mean nothing in a scene by {scene.weights}: "
            "pass both scenes through model.adopt, or detect again"
        )


def _has_room(scene: Scene, item: SceneObject, places: Tensor) -> Tensor:
    """Whether the object would stand clear of the scene's at each place ``[N, 2]``."""
    boxes = torch.tensor(item.box).repeat(len(places), 1)
    boxes[:, :2] = places
    boxes[:, 3:5] += 2 * GAP
    return (dp_kernels.box_iou_bev(boxes, scene.boxes) == 0).all(dim=1)


def _placed(scene: Scene, item: SceneObject, generator: torch.Generator, stays: bool) -> Scene:
    """Tries the object's own place if it `stays`, then CLEVR's area, then twice as far out."""
    reaches = REACH * torch.linspace(0, 2, TRIES).clamp(min=1)[:, None]
    places = reaches * (2 * torch.rand(TRIES, 2, generator=generator) - 1)
    if stays and _has_room(scene, item, torch.tensor([item.box[:2]])):
        return scene.add(item)
    if not len(free := places[_has_room(scene, item, places)]):
        raise InputError(f"there is no room for a {item.label} beside {len(scene.objects)} objects")
    x, y = free[0].tolist()
    return scene.add(replace(item, box=(x, y, *item.box[2:])))

"""Edits that involve several objects or scenes. Each returns a new scene, and takes a seed."""

import math
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

import dp_kernels
from diffpillars.errors import InputError, error_context
from diffpillars.structures import Scene, SceneObject
from diffpillars.structures.scene import MAX_OBJECTS

REACH = 3.0  # CLEVR's objects stand within this distance of the origin, in x and in y
GAP = 0.1  # between footprints
TRIES = 1024  # the number of random places among which a free one is sought


def move_all(scene: Scene, dx: float = 0.0, dy: float = 0.0) -> Scene:
    """Moves every object by the same offset along the ground."""
    for index in range(len(scene.objects)):
        scene = scene.move(index, dx, dy)
    return scene


def scatter(
    scene: Scene, distance: float, indices: Iterable[int] | None = None, *, seed: int = 0
) -> Scene:
    """Moves these objects, or all, by random offsets of at most `distance`.

    No object lands on another, or moves further out than `REACH`. An object that has no room stays
    where it is.
    """
    if not 0 <= distance < math.inf:
        raise InputError(f"the distance must be finite and at least 0, got {distance}")
    generator = _generator(seed)
    if indices is None:
        indices = range(len(scene.objects))
    for index in indices:
        others = scene.remove(index)
        item = scene.objects[index]
        share, turn = torch.rand(2, TRIES, generator=generator)
        center = torch.tensor(item.box[:2])
        longest = min(distance, 3 * max(REACH, float(center.norm())))
        offsets = torch.view_as_real(torch.polar(longest * share.sqrt(), math.tau * turn))
        is_within_reach = (center + offsets).abs() <= center.abs().clamp(min=REACH)
        offsets = offsets[is_within_reach.all(dim=1)]
        free = offsets[_has_room(others, item, center + offsets)]
        if len(free):
            scene = scene.move(index, *free[0].tolist())
    return scene


def borrow(scene: Scene, donor: Scene, index: int, *, seed: int = 0) -> Scene:
    """Adds an object of another scene: where it stood there, or else in a random free place."""
    _require_same_weights(scene, donor)
    return _placed(scene, donor.object(index), _generator(seed), stays=True)


def populate(scene: Scene, count: int, donors: Sequence[Scene] = (), *, seed: int = 0) -> Scene:
    """A scene of `count` objects: its first ones, then random copies from `donors` or itself."""
    if not 0 <= count <= MAX_OBJECTS:
        raise InputError(f"the count must be between 0 and {MAX_OBJECTS}, got {count}")
    for donor in donors:
        _require_same_weights(scene, donor)
    pool = [item for donor in donors or [scene] for item in donor.objects]
    missing = count - len(scene.objects)
    if missing > 0 and not pool:
        raise InputError("there is no object to copy")
    random.Random(seed).shuffle(pool)
    scene = replace(scene, objects=scene.objects[:count])
    generator = _generator(seed)
    for i in range(missing):
        scene = _placed(scene, pool[i % len(pool)], generator, stays=False)
    return scene


def between(start: Scene, end: Scene, share: float) -> Scene:
    """Interpolates the boxes: a `share` of 0 gives those of `start`, and 1 those of `end`."""
    if start.labels != end.labels:
        raise InputError(
            f"the scenes must hold the same objects, got {start.labels} and {end.labels}"
        )
    objects = []
    for first, last in zip(start.objects, end.objects, strict=True):
        box = [(1 - share) * a + share * b for a, b in zip(first.box, last.box, strict=True)]
        objects.append(replace(last, box=box))  # type: ignore[arg-type]
    return replace(end, objects=tuple(objects))


@dataclass(frozen=True)
class Edits:
    """The edits of `diffpillars render`, in the order in which they apply."""

    move: Sequence[tuple[int | Literal["all"], float, float]] = ()  # an object, dx and dy
    rotate: Sequence[tuple[int, float]] = ()  # an object, and degrees counter-clockwise
    scatter: float = 0.0
    remove: Sequence[int] = ()
    add: Sequence[tuple[Path, int]] = ()  # a scene file, and one of its objects
    count: int | None = None
    pool: Sequence[Path] = ()  # the scene files whose objects `count` may add

    def apply(self, scene: Scene, load: Callable[[Path], Scene], seed: int) -> tuple[Scene, Scene]:
        """The edited scene before its objects have moved, and after. `load` reads a file."""
        end = scene
        for index, dx, dy in self.move:
            end = move_all(end, dx, dy) if index == "all" else end.move(index, dx, dy)
        for index, degrees in self.rotate:
            end = end.rotate(index, degrees)
        if self.scatter:
            end = scatter(end, self.scatter, seed=seed)

        for index in self.remove:
            scene.object(index)  # which raises if there is no such object
        for index in sorted({index % len(scene.objects) for index in self.remove}, reverse=True):
            scene = scene.remove(index)
            end = end.remove(index)
        for path, index in self.add:
            donor = load(path)
            with error_context(path):
                end = borrow(end, donor, index, seed=seed)
        if self.count is not None:
            end = populate(end, self.count, [load(path) for path in self.pool], seed=seed)
        elif self.pool:
            raise InputError("--pool goes with --count")
        unmoved = scene.objects[: len(end.objects)]
        return replace(end, objects=unmoved + end.objects[len(unmoved) :]), end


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
    """Adds an object in a free place: its own if it `stays`, in CLEVR's area, or further out."""
    reaches = REACH * torch.linspace(0, 2, TRIES).clamp(min=1)[:, None]
    places = reaches * (2 * torch.rand(TRIES, 2, generator=generator) - 1)
    if stays and _has_room(scene, item, torch.tensor([item.box[:2]])):
        return scene.add(item)
    free = places[_has_room(scene, item, places)]
    if not len(free):
        raise InputError(f"there is no room for a {item.label} beside {len(scene.objects)} objects")
    x, y = free[0].tolist()
    return scene.add(replace(item, box=(x, y, *item.box[2:])))

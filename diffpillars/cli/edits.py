"""The options of `diffpillars render` that change a scene."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

import tyro
from tyro.conf import UseAppendAction as Repeated

from diffpillars import editing
from diffpillars.errors import InputError, concerning
from diffpillars.geometry import Scene


@dataclass(frozen=True)
class Edits:
    """Objects are numbered from 0, as the scene file lists them. Edits apply in this order."""

    move: Annotated[
        Repeated[tuple[tuple[int | Literal["all"], float, float], ...]],
        tyro.conf.arg(metavar="OBJECT DX DY"),
    ] = ()
    """Shift an object, or "all", along the ground."""
    rotate: Annotated[
        Repeated[tuple[tuple[int, float], ...]], tyro.conf.arg(metavar="OBJECT DEGREES")
    ] = ()
    """Turn an object counter-clockwise."""
    scatter: float = 0.0
    """Shift every object at random, by up to this distance."""
    remove: Annotated[Repeated[tuple[int, ...]], tyro.conf.arg(metavar="OBJECT")] = ()
    """Leave an object out."""
    add: Annotated[
        Repeated[tuple[tuple[Path, int], ...]], tyro.conf.arg(metavar="SCENE OBJECT")
    ] = ()
    """Add an object of another scene file: where it stood there, or else in a free place."""
    count: int | None = None
    """End with this many objects: drop the last ones, or add random ones in free places."""
    pool: Annotated[Repeated[tuple[Path, ...]], tyro.conf.arg(metavar="SCENE")] = ()
    """A scene file whose objects --count may add. By default it copies the scene's own."""

    def apply(self, scene: Scene, load: Callable[[Path], Scene], seed: int) -> tuple[Scene, Scene]:
        """The edited scene before its objects have moved, and after."""
        end = scene
        for index, dx, dy in self.move:
            end = editing.move_all(end, dx, dy) if index == "all" else end.move(index, dx, dy)
        for index, degrees in self.rotate:
            end = end.rotate(index, degrees)
        if self.scatter:
            end = editing.scatter(end, self.scatter, seed=seed)

        for index in self.remove:
            scene.object(index)
        for index in sorted({index % len(scene.objects) for index in self.remove}, reverse=True):
            scene, end = scene.remove(index), end.remove(index)
        for path, index in self.add:
            donor = load(path)
            with concerning(path):
                end = editing.borrow(end, donor, index, seed=seed)
        if self.count is not None:
            end = editing.populate(end, self.count, [load(path) for path in self.pool], seed=seed)
        elif self.pool:
            raise InputError("--pool goes with --count")
        unmoved = scene.objects[: len(end.objects)]
        return replace(end, objects=unmoved + end.objects[len(unmoved) :]), end

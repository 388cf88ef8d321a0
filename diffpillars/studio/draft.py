"""One state of the studio, and the edits that lead to the next."""

import uuid
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Literal, Self

from torch import Tensor

from diffpillars import editing
from diffpillars.errors import InputError
from diffpillars.structures import Scene, SceneObject

Coordinate = Literal["x", "y", "yaw"]
COLUMNS: dict[Coordinate, int] = {"x": 0, "y": 1, "yaw": 6}  # of a box


@dataclass(frozen=True, eq=False)
class Photo:
    """An opened image, and the scene that was found in it before any edit."""

    pixels: Tensor
    found: Scene
    id: str = field(default_factory=lambda: uuid.uuid4().hex)


@dataclass(frozen=True)
class Track:
    """What the studio remembers of an object through its edits."""

    color: int  # unlike the object's number, this stays when another object is deleted
    source: int | None  # its number, or its original's, in the opened scene. None if it was sampled
    is_copy: bool = False
    typed: frozenset[Coordinate] = frozenset()  # those that were typed, and not dragged since


def free_color(tracks: Collection[Track]) -> int:
    taken = {track.color for track in tracks}
    return next(color for color in count() if color not in taken)


def with_coordinates(item: SceneObject, place: Mapping[Coordinate, float]) -> SceneObject:
    box = list(item.box)
    for name, value in place.items():
        box[COLUMNS[name]] = value
    return replace(item, box=box)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Draft:
    """A state to which Undo can return. Its methods edit the selected object, in a new draft."""

    name: str
    photo: Photo | None
    scene: Scene  # with the camera before any orbit
    tracks: tuple[Track, ...]  # one for each object
    selected: int = 0
    orbit: float = 0.0
    elevation: float = 0.0

    @classmethod
    def opened(cls, name: str, scene: Scene, pixels: Tensor | None = None) -> Self:
        photo = None if pixels is None else Photo(pixels, scene)
        return cls(name, photo, scene, tuple(Track(i, i) for i in range(len(scene.objects))))

    @property
    def shown(self) -> Scene:
        """The scene with the camera from which it is rendered."""
        if not (self.orbit or self.elevation):
            return self.scene
        return replace(self.scene, camera=self.scene.camera.orbit(self.orbit, self.elevation))

    def placed(self, place: Mapping[Coordinate, float], is_typed: bool = False) -> Self:
        item, track = self._selection()
        typed = track.typed.union(place) if is_typed else track.typed.difference(place)
        return self._spliced([with_coordinates(item, place)], [replace(track, typed=typed)])

    def copied(self) -> Self:
        """The copy stands in a free place, and is selected."""
        _, track = self._selection()
        scene = editing.borrow(self.scene, self.scene, self.selected)
        tracks = *self.tracks, Track(free_color(self.tracks), track.source, is_copy=True)
        return replace(self, scene=scene, tracks=tracks, selected=len(self.tracks))

    def filled(self, scene: Scene) -> Self:
        """The draft with a scene that has further objects after its own. The first is selected."""
        tracks = self.tracks
        while len(tracks) < len(scene.objects):
            tracks = *tracks, Track(free_color(tracks), None)
        return replace(self, scene=scene, tracks=tracks, selected=len(self.tracks))

    def deleted(self) -> Self:
        self._selection()
        return replace(self._spliced([], []), selected=max(self.selected - 1, 0))

    def _selection(self) -> tuple[SceneObject, Track]:
        if not self.tracks:
            raise InputError("the scene has no objects")
        return self.scene.objects[self.selected], self.tracks[self.selected]

    def _spliced(self, objects: Sequence[SceneObject], tracks: Sequence[Track]) -> Self:
        """The draft with these in place of the selected object and its track."""
        old, i = self.scene.objects, self.selected
        scene = replace(self.scene, objects=(*old[:i], *objects, *old[i + 1 :]))
        return replace(self, scene=scene, tracks=(*self.tracks[:i], *tracks, *self.tracks[i + 1 :]))

"""One state of the studio, and the edits that lead to the next."""

import hashlib
import re
import uuid
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Annotated, Literal, Self

import msgspec
from torch import Tensor

from diffpillars import editing
from diffpillars.errors import InputError
from diffpillars.structures import Scene, SceneObject

Coordinate = Literal["x", "y", "yaw"]
COLUMNS: dict[Coordinate, int] = {"x": 0, "y": 1, "yaw": 6}  # of a box
Angle = Annotated[float, msgspec.Meta(ge=-180, le=180)]  # in degrees
Number = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
PHOTO_ID = r"^image-[0-9a-f]{16}(\.[a-z0-9]{1,5})?$"


def new_id() -> str:
    return uuid.uuid4().hex


@dataclass(frozen=True, eq=False)
class Photo:
    """An opened image, and the scene that was found in it before any edit."""

    id: str  # the name under which the file is kept
    content: bytes
    pixels: Tensor
    found: Scene

    @classmethod
    def of(cls, content: bytes, suffix: str, pixels: Tensor, found: Scene) -> Self:
        stem = f"image-{hashlib.sha256(content).hexdigest()[:16]}"
        name = stem + suffix.lower()
        return cls(name if re.fullmatch(PHOTO_ID, name) else stem, content, pixels, found)


@dataclass(frozen=True)
class Track:
    """What the studio remembers of an object through its edits."""

    color: Number  # unlike the object's number, this stays when another object is deleted
    source: Number | None  # its number, or its original's, in the opened scene. None if sampled
    is_copy: bool = False
    typed: frozenset[Coordinate] = frozenset()  # those that were typed, and not dragged since
    id: str = field(default_factory=new_id)  # by which an edit names the object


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
    selected: int = 0  # the object that was last edited. Each tab has a selection of its own
    orbit: float = 0.0
    elevation: float = 0.0
    is_forced: bool = False  # its picture was refused, and was opened anyway
    id: str = field(default_factory=new_id)  # by which an edit names the scene. Edits keep it

    @classmethod
    def opened(cls, name: str, scene: Scene) -> Self:
        return cls(name, None, scene, tuple(Track(i, i) for i in range(len(scene.objects))))

    @property
    def shown(self) -> Scene:
        """The scene with the camera from which it is rendered."""
        if not (self.orbit or self.elevation):
            return self.scene
        return replace(self.scene, camera=self.scene.camera.orbit(self.orbit, self.elevation))

    def named(self, scene_id: str) -> Self:
        """The draft itself, if it is the one that an edit names."""
        if scene_id != self.id:
            raise InputError(
                "that was meant for a scene that is no longer open, so nothing changed"
            )
        return self

    def selecting(self, object_id: str) -> Self:
        ids = [track.id for track in self.tracks]
        if object_id not in ids:
            raise InputError("that object is no longer in the scene, so nothing changed")
        return replace(self, selected=ids.index(object_id))

    def placed(self, place: Mapping[Coordinate, float], is_typed: bool | None = False) -> Self:
        """If `is_typed` is None, each coordinate stays typed or dragged as it was."""
        item, track = self._selection()
        if is_typed is not None:
            typed = track.typed.union(place) if is_typed else track.typed.difference(place)
            track = replace(track, typed=typed)
        return self._spliced([with_coordinates(item, place)], [track])

    def copied(self) -> Self:
        """The copy stands in a free place, and is selected."""
        _, track = self._selection()
        scene = editing.borrow(self.scene, self.scene, self.selected)
        tracks = *self.tracks, Track(free_color(self.tracks), track.source, is_copy=True)
        return replace(self, scene=scene, tracks=tracks, selected=len(self.tracks))

    def filled(self, given: Scene, filled: Scene) -> Self:
        """The draft with the objects that `filled` has after those of `given`.

        If the scene has been edited since it was `given`, each takes a free place where it must.
        """
        scene = self.scene
        tracks = self.tracks
        for index in range(len(given.objects), len(filled.objects)):
            if self.scene == given:
                scene = scene.add(filled.objects[index])
            else:
                scene = editing.borrow(scene, filled, index)
            tracks = *tracks, Track(free_color(tracks), None)
        return replace(self, scene=scene, tracks=tracks)

    def deleted(self) -> Self:
        return replace(self._spliced([], []), selected=max(self.selected - 1, 0))

    def _selection(self) -> tuple[SceneObject, Track]:
        return self.scene.objects[self.selected], self.tracks[self.selected]

    def _spliced(self, objects: Sequence[SceneObject], tracks: Sequence[Track]) -> Self:
        """The draft with these in place of the selected object and its track."""
        old, i = self.scene.objects, self.selected
        scene = replace(self.scene, objects=(*old[:i], *objects, *old[i + 1 :]))
        return replace(self, scene=scene, tracks=(*self.tracks[:i], *tracks, *self.tracks[i + 1 :]))

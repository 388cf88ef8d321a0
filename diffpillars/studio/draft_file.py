"""A draft as a scene file, whose field "studio" holds what only the studio needs.

The rest of the file is the scene as it is shown, so every other reader draws the same picture.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec
import torch

from diffpillars.errors import InputError
from diffpillars.files import read_fields, reading
from diffpillars.images import load_image
from diffpillars.structures import Camera, Scene
from diffpillars.studio.content import file_content
from diffpillars.studio.draft import PHOTO_ID, Angle, Draft, Photo, Track, new_id

FIELD = "studio"


@dataclass(frozen=True)
class _KeptPhoto:
    file: Annotated[str, msgspec.Meta(pattern=PHOTO_ID)]  # in a studio's folder
    found: Scene


@dataclass(frozen=True)
class _Notes:
    camera: Camera  # before any orbit
    orbit: Angle
    elevation: Angle
    tracks: tuple[Track, ...]
    selected: Annotated[int, msgspec.Meta(ge=0)]
    is_forced: bool
    photo: _KeptPhoto | None


def draft_content(draft: Draft) -> bytes:
    notes = _Notes(
        draft.scene.camera,
        draft.orbit,
        draft.elevation,
        draft.tracks,
        draft.selected,
        draft.is_forced,
        _KeptPhoto(draft.photo.id, draft.photo.found) if draft.photo else None,
    )
    return file_content(partial(draft.shown.save, extra={FIELD: notes}), ".json")


def load_draft(path: Path, name: str, out: Path, adopt: Callable[[Scene], Scene]) -> Draft:
    """The draft of any scene file. Its image comes back too, if a folder under `out` has it.

    Where the scene has been edited by hand, it wins over the notes that no longer fit it.
    """
    draft = Draft.opened(name, adopt(Scene.load(path)))
    with reading(path, "scene file"):
        notes = msgspec.convert(read_fields(path).get(FIELD), _Notes | None, strict=False)
    if notes is None:
        return draft
    draft = replace(draft, is_forced=notes.is_forced)
    if _is_same_view(notes.camera.orbit(notes.orbit, notes.elevation), draft.scene.camera):
        scene = replace(draft.scene, camera=notes.camera)
        draft = replace(draft, scene=scene, orbit=notes.orbit, elevation=notes.elevation)
    if len(notes.tracks) != len(draft.tracks):
        return draft
    tracks = [replace(track, id=new_id()) for track in notes.tracks]  # a file's ids may repeat
    selected = notes.selected if notes.selected < len(tracks) else 0
    photo = _find_photo(notes, out, adopt)
    return replace(draft, tracks=tuple(tracks), selected=selected, photo=photo)


def _is_same_view(one: Camera, other: Camera) -> bool:
    return one.size == other.size and torch.allclose(one.projection(), other.projection())


def _find_photo(notes: _Notes, out: Path, adopt: Callable[[Scene], Scene]) -> Photo | None:
    if notes.photo is None:
        return None
    sources = [track.source for track in notes.tracks if track.source is not None]
    if max(sources, default=-1) >= len(notes.photo.found.objects):
        return None
    for path in out.glob(f"*/{notes.photo.file}"):
        with suppress(InputError):  # the scene is still of use without a damaged image
            pixels = load_image(path)
            return Photo(notes.photo.file, path.read_bytes(), pixels, adopt(notes.photo.found))
    return None

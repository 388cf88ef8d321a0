"""What the page is told about the open draft."""

import hashlib
from typing import Any

import msgspec

from diffpillars.structures import Camera, Scene
from diffpillars.studio.history import History


def render_id(scene: Scene) -> str:
    """A name that changes whenever the scene's render may."""
    return hashlib.sha256(msgspec.json.encode(scene)).hexdigest()


def describe(history: History) -> dict[str, Any]:
    """The state that the page draws. `found` is an object's or its original's box in the photo."""
    draft = history.draft
    photo, shown = draft.photo, draft.shown
    objects = [
        {
            "id": track.id,
            "label": item.label,
            "box": item.box,
            "color": track.color,
            "found": None
            if track.source is None
            else photo and photo.found.objects[track.source].box,
            "isCopy": track.is_copy,
        }
        for item, track in zip(shown.objects, draft.tracks, strict=True)
    ]
    return {
        "id": draft.id,
        "revision": history.revision,
        "name": draft.name,
        "objects": objects,
        "selected": draft.selected,
        "orbit": draft.orbit,
        "elevation": draft.elevation,
        "estimated": shown.camera.estimated,
        "isForced": draft.is_forced,
        "render": _picture(render_id(shown), shown.camera),
        "photo": photo and _picture(photo.id, photo.found.camera),
        "canUndo": bool(history.past),
        "canRedo": bool(history.future),
    }


def _picture(name: str, camera: Camera) -> dict[str, Any]:
    return {"id": name, "projection": camera.projection().tolist(), **vars(camera)}

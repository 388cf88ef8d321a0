"""The edits that the page asks for, as JSON objects whose `type` is a class's name."""

from dataclasses import replace
from typing import Annotated, Literal

import msgspec

from diffpillars.errors import InputError
from diffpillars.studio.draft import Coordinate, Draft
from diffpillars.studio.history import History
from diffpillars.studio.worker import Worker


class Select(msgspec.Struct, tag=True):
    index: Annotated[int, msgspec.Meta(ge=0)]


class Place(msgspec.Struct, tag=True):
    """Sets some coordinates of the selected object."""

    values: dict[Coordinate, float]
    gesture: str
    typed: bool = False


class Swing(msgspec.Struct, tag=True):
    """Sets some angles of the render's camera, in degrees."""

    values: dict[Literal["orbit", "elevation"], Annotated[float, msgspec.Meta(ge=-180, le=180)]]
    gesture: str


class Command(msgspec.Struct, tag=True):
    name: Literal["copy", "delete", "undo", "redo", "sample", "fill"]


def apply_action(worker: Worker, history: History, message: bytes) -> None:
    """Makes the edit that a message describes. If it raises, nothing has changed."""
    try:
        action = msgspec.json.decode(message, type=Select | Place | Swing | Command)
    except msgspec.MsgspecError as error:
        raise InputError(f"the request is not an edit: {error}") from error
    draft = history.draft
    match action:
        case Select(index):
            history.select(index)
        case Place(values, gesture, typed):
            history.change(draft.placed(values, typed), gesture)
        case Swing(angles, gesture):
            orbit = angles.get("orbit", draft.orbit)
            elevation = angles.get("elevation", draft.elevation)
            history.change(replace(draft, orbit=orbit, elevation=elevation), gesture)
        case Command("copy"):
            history.change(draft.copied())
        case Command("delete"):
            history.change(draft.deleted())
        case Command("sample"):
            seed, scene = worker.sample()
            history.change(Draft.opened(f"sample_{seed:06}", scene))
        case Command("fill"):
            history.change(draft.filled(worker.fill(draft.scene)))
        case Command("undo"):
            history.undo()
        case Command("redo"):
            history.redo()

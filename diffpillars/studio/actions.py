"""The edits that the page asks for, as JSON objects whose `type` is a class's name.

Each names what the user saw: a scene and an object by their ids, or the history by its revision.
An edit whose subject has gone is refused, so that it never lands on another.
"""

from dataclasses import replace
from typing import Literal

import msgspec

from diffpillars.errors import InputError
from diffpillars.studio.draft import Angle, Coordinate, Draft
from diffpillars.studio.editor import Editor
from diffpillars.studio.history import History
from diffpillars.studio.worker import Worker


class Place(msgspec.Struct, tag=True):
    """Sets some coordinates of an object. If it `cancels` its gesture, they are the former ones."""

    scene: str
    object: str
    values: dict[Coordinate, float]
    gesture: str
    cancels: bool = False
    typed: bool = False


class Swing(msgspec.Struct, tag=True):
    """Sets some angles of the render's camera, in degrees. It `cancels` as `Place` does."""

    scene: str
    values: dict[Literal["orbit", "elevation"], Angle]
    gesture: str
    cancels: bool = False


class Copy(msgspec.Struct, tag=True):
    scene: str
    object: str


class Delete(msgspec.Struct, tag=True):
    scene: str
    object: str


class Undo(msgspec.Struct, tag=True):
    revision: int


class Redo(msgspec.Struct, tag=True):
    revision: int


class Fill(msgspec.Struct, tag=True):
    scene: str


class Sample(msgspec.Struct, tag=True):
    pass


QuickAction = Place | Swing | Copy | Delete | Undo | Redo


def apply_action(worker: Worker, editor: Editor, message: bytes) -> None:
    """Makes the edit that a message describes. If it raises, nothing has changed."""
    try:
        action = msgspec.json.decode(message, type=QuickAction | Fill | Sample)
    except msgspec.MsgspecError as error:
        raise InputError(f"the request is not an edit: {error}") from error
    match action:
        case Sample():
            seed, scene = worker.sample()
            with editor.changing() as history:
                history.change(Draft.opened(f"sample_{seed:06}", scene))
        case Fill(scene_id):
            given = editor.draft.named(scene_id).scene
            filled = worker.fill(given)
            with editor.changing() as history:
                history.change(history.draft.named(scene_id).filled(given, filled))
        case _:
            with editor.changing() as history:
                _edit(history, action)


def _edit(history: History, action: QuickAction) -> None:
    if isinstance(action, Undo | Redo):
        _travel(history, action)
        return
    draft = history.draft.named(action.scene)
    if not isinstance(action, Swing):
        draft = draft.selecting(action.object)
    if isinstance(action, Place | Swing) and action.cancels:
        # Where another edit came between, the values take back the gesture's earlier part.
        history.cancel(action.gesture)
        draft = replace(history.draft, selected=draft.selected)
    match action:
        case Place(values=values, gesture=gesture, cancels=cancels, typed=typed):
            history.change(
                draft.placed(values, None if cancels else typed), gesture, draft.selected
            )
        case Swing(values=angles, gesture=gesture):
            orbit = angles.get("orbit", draft.orbit)
            elevation = angles.get("elevation", draft.elevation)
            history.change(replace(draft, orbit=orbit, elevation=elevation), gesture)
        case Copy():
            history.change(draft.copied(), subject=draft.selected)
        case Delete():
            history.change(draft.deleted(), subject=draft.selected)


def _travel(history: History, action: Undo | Redo) -> None:
    if action.revision != history.revision:
        name = type(action).__name__
        raise InputError(f"the scene had just changed, so {name} did nothing. Look, and try again")
    if isinstance(action, Undo):
        history.undo()
    else:
        history.redo()

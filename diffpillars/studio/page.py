"""The studio's controls, and the thread that keeps its pictures up to date."""

import html
import math
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import viser
from torch import Tensor

from diffpillars.errors import InputError
from diffpillars.images import to_bytes
from diffpillars.studio.editor import Draft, Editor, preview
from diffpillars.studio.stage import Stage
from diffpillars.viz.boxes import plan_figure
from diffpillars.viz.drawing import palette

PREVIEW_SIDE = 960
NOMINAL = "CLEVR's usual camera is assumed. For exact boxes, open the image's camera file next."


def _pixels(image: Tensor) -> np.ndarray:
    return to_bytes(image).movedim(0, -1).numpy()


class Page:
    """All tabs show one scene."""

    def __init__(self, server: viser.ViserServer, editor: Editor) -> None:
        self.server, self.editor, self._lock = server, editor, threading.Condition()
        self._drag: object = None
        self._is_open = True
        self.stage = Stage(server, palette(editor.model.classes), self._select)
        self.stage.look(server.initial_camera, editor.draft, from_above=False)
        self.stage.handle.on_update(self._handler(self._dragged))
        server.gui.configure_theme(control_width="large", show_logo=False, show_share_button=False)
        server.gui.main_panel.dock_right()
        self._add_controls(server.gui)
        self._show()
        self._painter = threading.Thread(target=self._paint, daemon=True)
        self._painter.start()

    def close(self) -> None:
        with self._lock:
            self._is_open = False
            self._lock.notify()
        self._painter.join()
        self.server.stop()

    def _add_controls(self, gui: viser.GuiApi) -> None:
        editor, blank = self.editor, np.full((2, 3, 3), 255, np.uint8)

        def buttons(title: str, actions: dict[str, Callable[[Any], object]]) -> None:
            group = gui.add_button_group(title, [*actions])
            group.on_click(self._handler(lambda event: actions[event.target.value](event.client)))

        self.picture = gui.add_image(blank, label="Render", format="png")
        opener = gui.add_upload_button("Open an image, a scene or a camera")
        opener.on_upload(
            lambda _: self._act(lambda: editor.upload(opener.value.name, opener.value.content))
        )
        self.message = gui.add_html("")
        self.chosen: Any = gui.add_dropdown("Object", ["none"])
        self.chosen.on_update(
            self._handler(lambda _: editor.select(self.chosen.options.index(self.chosen.value)))
        )
        self.fields: list[Any] = [gui.add_number(name, 0.0, step=0.01) for name in ("x", "y")]
        self.fields.append(gui.add_slider("Heading", -180.0, 180.0, 1.0, 0.0))
        for index, field in enumerate(self.fields):
            field.on_update(self._handler(partial(self._typed, index)))
        edits = {"Copy": Draft.copied, "Delete": Draft.deleted}
        buttons("Edit", {name: partial(self._edit, edit) for name, edit in edits.items()})
        buttons("History", {"Undo": lambda _: editor.undo(), "Redo": lambda _: editor.redo()})

        self.angles: dict[str, Any] = {
            "orbit": gui.add_slider("Orbit", -180.0, 180.0, 1.0, 0.0),
            "elevation": gui.add_slider("Elevation", -20.0, 45.0, 1.0, 0.0),
        }
        for name, slider in self.angles.items():
            slider.on_update(self._handler(partial(self._swung, name)))
        buttons(
            "3D view", {"Oblique": partial(self._look, False), "Top": partial(self._look, True)}
        )
        buttons(
            "Save", {"Scene": partial(self._save, ".json"), "Picture": partial(self._save, ".png")}
        )

        panel = gui.add_panel()
        with panel.add_tab("Overview"):
            self.photo = gui.add_image(blank, label="Image")
            self.plan = gui.add_image(blank, label="From above", format="png")
        panel.dock_left()

    def _handler(self, action: Callable[[Any], object]) -> Callable[[Any], Any]:
        """viser runs coroutines in their events' order. Our own updates come without a client."""

        async def handle(event: Any) -> None:
            if event.client:
                self._act(lambda: action(event))

        return handle

    def _act(self, action: Callable[[], object]) -> None:
        with self._lock:
            try:
                action()
            except InputError as error:
                self._show(str(error))
            else:
                self._show()
            self._lock.notify()

    def _select(self, index: int) -> None:
        self._act(lambda: self.editor.select(index))

    def _edit(self, edit: Callable[[Draft], Draft], client: viser.ClientHandle) -> None:
        self.editor.change(edit(self.editor.draft))

    def _dragged(self, event: viser.TransformControlsEvent) -> None:
        if event.phase == "update":
            self._drag = self._drag or object()
            self.editor.change(self.editor.draft.placed(*self.stage.place), self._drag)
        else:
            self._drag = None

    def _typed(self, index: int, event: Any) -> None:
        draft = self.editor.draft
        x, y, *_, yaw = draft.scene.object(draft.selected).box
        place = [x, y, yaw]
        place[index] = math.radians(event.target.value) if index == 2 else event.target.value
        self.editor.change(draft.placed(*place), gesture=index)

    def _swung(self, name: str, event: Any) -> None:
        self.editor.change(replace(self.editor.draft, **{name: event.target.value}), gesture=name)

    def _look(self, from_above: bool, client: viser.ClientHandle) -> None:
        self.stage.look(client.camera, self.editor.draft, from_above)

    def _save(self, suffix: str, client: viser.ClientHandle) -> None:
        client.send_file_download(*self.editor.saved(suffix), save_immediately=True)

    def _show(self, error: str = "") -> None:
        draft = self.editor.draft
        objects, note = draft.scene.objects, NOMINAL * draft.scene.camera.nominal
        text = html.escape(error or f"{draft.name}: {len(objects)} objects. {note}")
        style = f"margin: 0 0.7em 0.7em; font-size: 0.8em; color: {'#c00' if error else 'inherit'}"
        self.message.content = (
            f'<p role="{"alert" if error else "status"}" style="{style}">{text}</p>'
        )
        self.stage.show(draft, is_dragging=self._drag is not None)

        self.chosen.options = tuple(f"{i}: {x.label}" for i, x in enumerate(objects)) or ("none",)
        self.chosen.value = self.chosen.options[draft.selected]
        x, y, *_, yaw = objects[draft.selected].box if objects else (0.0,) * 7
        values = x, y, math.degrees(math.remainder(yaw, math.tau)), draft.orbit, draft.elevation
        for control, value in zip((*self.fields, *self.angles.values()), values, strict=True):
            if abs(control.value - value) > 0.005:  # or it would overwrite what is being typed
                control.value = round(value, 2)
        for control in (self.chosen, *self.fields):
            control.disabled = not objects

    def _paint(self) -> None:
        """Draws the newest draft, and skips those that came and went meanwhile."""
        editor, last = self.editor, None
        while True:
            with self._lock:
                while self._is_open and editor.draft is last:
                    self._lock.wait()
                if not self._is_open:
                    return
                draft = editor.draft
            try:
                if last is None or draft.shown != last.shown:
                    self.picture.image = _pixels(editor.render(draft, PREVIEW_SIDE))
            except InputError as error:
                with self._lock:
                    self._show(str(error))
            self.plan.image = _pixels(
                plan_figure(draft.shown, editor.model.classes, draft.selected)
            )
            self.photo.visible = draft.photo is not None
            if draft.photo is not None and (last is None or draft.photo is not last.photo):
                self.photo.image = _pixels(preview(draft.photo, PREVIEW_SIDE))
            last = draft

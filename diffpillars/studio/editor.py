"""What the studio edits, and its history. Nothing here knows of a browser."""

import tempfile
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from diffpillars import editing
from diffpillars.errors import InputError
from diffpillars.files import read_fields, reading
from diffpillars.images import load_image, resize, save_image
from diffpillars.structures import Camera, Scene

HISTORY = 1000  # steps
MAX_UPLOAD = 2**28  # bytes


@dataclass(frozen=True, eq=False)
class Draft:
    """One state of the editor, to which Undo can return."""

    name: str
    photo: Tensor | None
    scene: Scene  # with the camera before any orbit
    selected: int = 0
    orbit: float = 0.0
    elevation: float = 0.0

    @property
    def shown(self) -> Scene:
        if not (self.orbit or self.elevation):
            return self.scene
        return replace(self.scene, camera=self.scene.camera.orbit(self.orbit, self.elevation))

    def placed(self, x: float, y: float, yaw: float) -> Self:
        item, objects = self.scene.object(self.selected), list(self.scene.objects)
        objects[self.selected] = replace(item, box=(x, y, *item.box[2:6], yaw))
        return replace(self, scene=replace(self.scene, objects=tuple(objects)))

    def copied(self) -> Self:
        """The copy stands in a free place, and is selected."""
        scene = editing.borrow(self.scene, self.scene, self.selected)
        return replace(self, scene=scene, selected=len(scene.objects) - 1)

    def deleted(self) -> Self:
        return replace(
            self, scene=self.scene.remove(self.selected), selected=max(self.selected - 1, 0)
        )


class Editor:
    """The open scene and its undo history, for a `Renderer`. A call that raises changes nothing."""

    def __init__(
        self,
        model: Any,
        sampling: Mapping[str, Any],
        path: Path,
        camera: Camera | None,
    ) -> None:
        self.model, self.sampling = model, sampling
        self.draft = self._read(path, path.stem, camera)
        self.past, self.future = deque[Draft](maxlen=HISTORY), list[Draft]()
        self._gesture: object = None

    def change(self, draft: Draft, gesture: object = None) -> None:
        """Consecutive changes by one `gesture`, such as a drag, are undone together."""
        if gesture is None or gesture != self._gesture:
            self.past.append(self.draft)
        self.draft, self.future, self._gesture = draft, [], gesture

    def select(self, index: int) -> None:
        self.draft.scene.object(index)
        self.draft, self._gesture = replace(self.draft, selected=index), None

    def undo(self) -> None:
        if self.past:
            self.future.append(self.draft)
            self.draft, self._gesture = self.past.pop(), None

    def redo(self) -> None:
        if self.future:
            self.past.append(self.draft)
            self.draft, self._gesture = self.future.pop(), None

    def upload(self, name: str, content: bytes) -> None:
        """Opens an image, a scene file, or the camera of the image that is open."""
        if len(content) > MAX_UPLOAD:
            raise InputError(f"{name} is over the limit of {MAX_UPLOAD // 2**20} MiB")
        is_json, photo = name.lower().endswith(".json"), self.draft.photo
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "upload.json" if is_json else "upload")).write_bytes(content)
            try:
                with reading(path, "file"):
                    is_camera = is_json and "focal" in read_fields(path)
                if not is_camera:
                    self.change(self._read(path, Path(name).stem, None))
                elif photo is None:
                    raise InputError(f"open the image before its camera, {name}")
                else:
                    self.change(self._detected(self.draft.name, photo, Camera.load(path)))
            except InputError as error:
                raise InputError(str(error).replace(str(path), name)) from error

    def render(self, draft: Draft, longest: int | None = None) -> Tensor:
        camera = draft.shown.camera
        camera = camera.resized(*_within(camera.size, longest)[::-1]) if longest else camera
        return self.model.render(draft.shown, camera, **self.sampling).cpu()

    def saved(self, suffix: str) -> tuple[str, bytes]:
        """The name and the content of the scene file (.json) or of the picture (.png)."""
        draft = self.draft
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"saved{suffix}")
            draft.shown.save(path) if suffix == ".json" else save_image(self.render(draft), path)
            return f"{draft.name}-edited{suffix}", path.read_bytes()

    def _read(self, path: Path, name: str, camera: Camera | None) -> Draft:
        if path.suffix.lower() == ".json":
            return Draft(name, None, self.model.adopt(Scene.load(path)))
        return self._detected(name, load_image(path), camera)

    def _detected(self, name: str, photo: Tensor, camera: Camera | None) -> Draft:
        return Draft(name, photo, self.model.reconstruct(photo, camera, **self.sampling))


def _within(size: tuple[int, ...], longest: int) -> tuple[int, int]:
    scale = min(longest / max(size), 1)
    return round(size[0] * scale), round(size[1] * scale)


def preview(image: Tensor, longest: int) -> Tensor:
    return resize(image, _within(image.shape[1:], longest))

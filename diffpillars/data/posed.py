"""Reads a user's own posed images: each has a scene file of the same stem beside it."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from diffpillars.data.fingerprint import fingerprint
from diffpillars.data.samples import Sample, View
from diffpillars.errors import InputError
from diffpillars.files import reading
from diffpillars.geometry import Scene, SceneObject
from diffpillars.images import load_image

EDITS = "edits"


def _labelled_images(folder: Path) -> dict[str, tuple[Path, Scene]]:
    """By stem. Every image needs its scene file, and every scene file its image."""
    files = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    scenes = {path.stem: path for path in files if path.suffix.lower() == ".json"}
    suffixes, found = Image.registered_extensions(), dict[str, tuple[Path, Scene]]()
    for path in (path for path in files if suffixes.get(path.suffix.lower()) in Image.OPEN):
        if path.stem in found:
            raise InputError(f"{path} and {found[path.stem][0]} would share one scene file")
        if path.stem not in scenes:
            raise InputError(f"{path} has no scene file {path.stem}.json beside it")
        truth = Scene.load(scenes[path.stem])
        with reading(path, "image"), Image.open(path) as header:  # which EXIF may yet turn upright
            if sorted(header.size) != sorted(truth.camera.size):
                raise ValueError(_mismatch(header.size, truth))
        found[path.stem] = path, truth
    if alone := sorted(scenes.keys() - found.keys()):
        raise InputError(f"{scenes[alone[0]]} has no image beside it")
    return found


class Posed:
    """The images in ``root/split``, and any second views of them in ``root/split/edits``."""

    def __init__(self, root: str | Path, split: str) -> None:
        folder = Path(root, split)
        self._views = list(_labelled_images(folder).values())
        self._edits = _labelled_images(folder / EDITS) if (folder / EDITS).is_dir() else {}
        if not self._views:
            raise InputError(f"{folder} holds no images")
        self.paths = [path for path, _ in self._views]

        self._scene_paths = [
            x
            for part in (folder, folder / EDITS)
            for x in sorted(part.glob("[!.]*.[jJ][sS][oO][nN]"))
        ]
        truths = {path.stem: truth for path, truth in self._views}
        for stem, (path, edit) in self._edits.items():
            if stem not in truths or edit.labels != truths[stem].labels[: len(edit.labels)]:
                raise InputError(
                    f"{path} must show the first objects of {folder / stem}.json, in the same order"
                )
        first, lamps = self.paths[0], len(self._views[0][1].lamps)
        for path, truth in (*self._views, *self._edits.values()):
            if len(truth.lamps) != lamps:
                raise InputError(f"{path} has {len(truth.lamps)} lamps, but {first} has {lamps}")

    def __len__(self) -> int:
        return len(self._views)

    def __getitem__(self, index: int) -> Sample:
        name = self.paths[index].stem
        return Sample(
            name, self.view(index), _view(*self._edits[name]) if name in self._edits else None
        )

    def view(self, index: int) -> View:
        return _view(*self._views[index])

    def fingerprint(self) -> str:
        return fingerprint(
            self._scene_paths, self.paths, [path for path, _ in self._edits.values()]
        )

    def objects(self) -> list[SceneObject]:
        return [item for _, truth in self._views for item in truth.objects]

    def objects_by_image(self) -> list[tuple[SceneObject, ...]]:
        return [truth.objects for _, truth in self._views]


def _view(path: Path, truth: Scene) -> View:
    image = load_image(path)
    if image.shape[1:] != truth.camera.size:
        raise InputError(f"{path}: when upright, {_mismatch(image.shape[:0:-1], truth)}")
    return View(image, truth)


def _mismatch(size: Sequence[int], truth: Scene) -> str:
    height, width = truth.camera.size
    return f"it is {size[0]} x {size[1]}, but its camera is {width} x {height}"

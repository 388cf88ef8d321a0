"""Reads a folder of images, each with its camera and boxes in a scene file of the same stem."""

from pathlib import Path

from diffpillars.datasets.base import DetectionDataset, split_name
from diffpillars.datasets.fingerprint import fingerprint
from diffpillars.errors import InputError
from diffpillars.images import Size, images_in, load_image, open_image
from diffpillars.structures import Instances, Sample, Scene

EDITS = "edits"


def _labelled_images(folder: Path) -> dict[str, tuple[Path, Scene]]:
    """Each image's path and scene, by stem. Images and scene files must come in pairs."""
    files = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    scenes = {path.stem: path for path in files if path.suffix.lower() == ".json"}
    found: dict[str, tuple[Path, Scene]] = {}
    for path in images_in(folder):
        if path.stem in found:
            raise InputError(f"{path} and {found[path.stem][0]} would share one scene file")
        if path.stem not in scenes:
            raise InputError(f"{path} has no scene file {path.stem}.json beside it")
        truth = Scene.load(scenes[path.stem])
        with open_image(path) as header:  # EXIF may swap the sides
            if sorted(header.size) != sorted(truth.camera.size):
                raise ValueError(_mismatch(Size(header.height, header.width), truth))
        found[path.stem] = path, truth
    if alone := sorted(scenes.keys() - found.keys()):
        raise InputError(f"{scenes[alone[0]]} has no image beside it")
    return found


class SceneFolder(DetectionDataset):
    """The images in ``root/split``, and any second views of them in ``root/split/edits``."""

    is_static = True

    def __init__(self, root: str | Path, split: str) -> None:
        folder = Path(root, split)
        self.name = split_name(root, split)
        self._images = list(_labelled_images(folder).values())
        self._edits = _labelled_images(folder / EDITS) if (folder / EDITS).is_dir() else {}
        if not self._images:
            raise InputError(f"{folder} holds no images")
        self.paths = [path for path, _ in self._images]
        self.classes = tuple(sorted({x for _, truth in self._images for x in truth.labels}))

        self._scene_paths = [
            path
            for part in (folder, folder / EDITS)
            for path in sorted(part.glob("[!.]*.[jJ][sS][oO][nN]"))
        ]
        truths = {path.stem: truth for path, truth in self._images}
        for stem, (path, edit) in self._edits.items():
            if stem not in truths or edit.labels != truths[stem].labels[: len(edit.labels)]:
                raise InputError(
                    f"{path} must show the first objects of {folder / stem}.json, in the same order"
                )
        first = self.paths[0]
        lamps = len(self._images[0][1].lamps)
        for path, truth in (*self._images, *self._edits.values()):
            if len(truth.lamps) != lamps:
                raise InputError(f"{path} has {len(truth.lamps)} lamps, but {first} has {lamps}")

    @classmethod
    def recognizes(cls, root: Path, split: str) -> bool:
        return (root / split).is_dir()

    @classmethod
    def splits(cls, root: Path) -> list[str]:
        folders = [path for path in root.glob("[!.]*") if path.is_dir()]
        return [
            folder.name
            for folder in folders
            if any(folder.glob("*.[jJ][sS][oO][nN]")) and images_in(folder)
        ]

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int) -> Sample:
        path, truth = self._images[index]
        edit = self._sample(*self._edits[path.stem]) if path.stem in self._edits else None
        return self._sample(path, truth, edit)

    def read(self, index: int) -> Sample:
        return self._sample(*self._images[index])

    def annotations(self) -> list[Instances]:
        return [Instances.from_scene(truth, self.classes) for _, truth in self._images]

    def source_files(self) -> list[Path]:
        return [*self.paths, *self._scene_paths, *(path for path, _ in self._edits.values())]

    def fingerprint(self) -> str:
        edits = [path for path, _ in self._edits.values()]
        return fingerprint(self._scene_paths, self.paths, edits)

    def _sample(self, path: Path, truth: Scene, edit: Sample | None = None) -> Sample:
        image = load_image(path)
        if image.shape[1:] != truth.camera.size:
            raise InputError(f"{path}: when upright, {_mismatch(Size.of(image), truth)}")
        return Sample.from_scene(image, truth, self.classes, edit=edit)


def _mismatch(size: Size, truth: Scene) -> str:
    height, width = truth.camera.size
    return f"it is {size.width} x {size.height}, but its camera is {width} x {height}"

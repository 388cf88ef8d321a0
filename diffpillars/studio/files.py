"""The files that the studio opens, and the bytes of those that it sends."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import UnidentifiedImageError

from diffpillars.errors import InputError
from diffpillars.files import read_fields, reading
from diffpillars.images import load_image
from diffpillars.structures import Camera, Scene
from diffpillars.studio.draft import Draft
from diffpillars.studio.transfer import transfer_edits
from diffpillars.studio.worker import Worker

UNKNOWN = "it is not an image, a scene file or a camera file"


def is_json(path: str | Path) -> bool:
    return Path(path).suffix.lower() == ".json"


def open_file(worker: Worker, path: Path, name: str, camera: Camera | None, force: bool) -> Draft:
    """The draft of a scene file or an image. `force` accepts an image that is not explained."""
    if is_json(path):
        return Draft.opened(name, worker.adopt(Scene.load(path)))
    pixels = load_image(path)
    return Draft.opened(name, worker.reconstruct(pixels, camera, force), pixels)


def open_upload(worker: Worker, draft: Draft, name: str, content: bytes, force: bool) -> Draft:
    """The draft that follows `draft` when an image, a scene or the image's camera is opened.

    An `InputError` says in plain words why the file was refused.
    """
    with _temporary(".json" if is_json(name) else "") as path, _in_plain_words(path):
        path.write_bytes(content)
        if not (is_json(path) and _is_camera(path)):
            return open_file(worker, path, Path(name).stem, None, force)
        if draft.photo is None:
            raise InputError("a camera file goes with an image, so open the image first")
        found = worker.reconstruct(draft.photo.pixels, Camera.load(path), force)
        return transfer_edits(draft, draft.photo, found)


def file_content(save: Callable[[Path], None], suffix: str) -> bytes:
    """What `save` writes to a file with this suffix."""
    with _temporary(suffix) as path:
        save(path)
        return path.read_bytes()


def _is_camera(path: Path) -> bool:
    """Whether a JSON file is a camera's. Raises unless it is that or a scene's."""
    try:
        with reading(path, "file"):
            fields = read_fields(path)
    except InputError:
        fields = {}
    if not fields.keys() & {"focal", "format_version"}:
        raise InputError(UNKNOWN)
    return "focal" in fields


@contextmanager
def _temporary(suffix: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, f"file{suffix}")


@contextmanager
def _in_plain_words(path: Path) -> Iterator[None]:
    """Rewords a reader's error, which names the temporary `path` and quotes a library."""
    try:
        yield
    except InputError as error:
        if str(path) not in str(error):
            raise
        cause = error.__cause__
        if isinstance(cause, UnidentifiedImageError):
            raise InputError(UNKNOWN) from error
        if isinstance(cause, OSError | SyntaxError):
            raise InputError("the image is damaged or incomplete") from error
        raise InputError(f"it cannot be used: {str(cause).partition('. ')[0]}") from error

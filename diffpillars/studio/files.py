"""The files that the studio opens."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from PIL import UnidentifiedImageError

from diffpillars.errors import InputError
from diffpillars.files import read_fields, reading
from diffpillars.images import load_image
from diffpillars.structures import Camera
from diffpillars.studio.content import temporary_path
from diffpillars.studio.draft import Draft, Photo
from diffpillars.studio.draft_file import load_draft
from diffpillars.studio.editor import Editor
from diffpillars.studio.transfer import transfer_edits
from diffpillars.studio.worker import Worker

UNKNOWN = "it is not an image, a scene file or a camera file"


def is_json(path: str | Path) -> bool:
    return Path(path).suffix.lower() == ".json"


def open_file(
    worker: Worker, path: Path, name: Path, out: Path, camera: Camera | None, force: bool
) -> Draft:
    """The draft of a scene file or an image, which the user knows by this `name`.

    `force` accepts an image that is not explained. `out` holds the studios' folders.
    """
    if is_json(path):
        return load_draft(path, name.stem, out, worker.adopt)
    pixels = load_image(path)
    scene, is_forced = worker.reconstruct(pixels, camera, force)
    photo = Photo.of(path.read_bytes(), name.suffix, pixels, scene)
    return replace(Draft.opened(name.stem, scene), photo=photo, is_forced=is_forced)


def open_upload(
    worker: Worker, editor: Editor, out: Path, name: str, content: bytes, scene: str, force: bool
) -> None:
    """Opens an image, a scene file, or the camera of the image in the `scene` with this id.

    An `InputError` says in plain words why the file was refused.
    """
    with temporary_path(".json" if is_json(name) else "") as path, _in_plain_words(path):
        path.write_bytes(content)
        if is_json(path) and _is_camera(path):
            _open_camera(worker, editor, Camera.load(path), scene, force)
            return
        draft = open_file(worker, path, Path(name), out, None, force)
    with editor.changing() as history:
        history.change(draft)


def _open_camera(worker: Worker, editor: Editor, camera: Camera, scene: str, force: bool) -> None:
    """The edits that are made while the objects are found again are carried over too."""
    photo = editor.draft.named(scene).photo
    if photo is None:
        raise InputError("a camera file goes with an image, so open the image first")
    found, is_forced = worker.reconstruct(photo.pixels, camera, force)
    with editor.changing() as history:
        draft = transfer_edits(history.draft.named(scene), photo, found)
        history.change(replace(draft, is_forced=is_forced))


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

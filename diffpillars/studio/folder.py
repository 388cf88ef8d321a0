"""The folder in which one studio keeps its work, and from which the same command takes it up again.

    out/studio/demo-1/          one for each studio that runs, and only its owner may read it
        demo-1.json             a scene file for each scene that a run has shown or edited
        demo-2.json
        image-<digest>.png      the images in which the scenes were found
        .studio.json            a `Record`

A run writes scene files under new names only, so it never replaces the work of another.
"""

import hashlib
import os
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any, Self

import msgspec

from diffpillars.console import log
from diffpillars.errors import InputError
from diffpillars.files import atomic, reading, unused, writing
from diffpillars.locks import locked
from diffpillars.structures import Camera, Scene
from diffpillars.studio.draft import Draft
from diffpillars.studio.draft_file import draft_content, load_draft

RECORD = ".studio.json"
MAX_NAME = 50  # characters, of up to 4 bytes each, where a file's name may have 255


@dataclass(frozen=True)
class Start:
    """The file and the camera with which a studio was started."""

    name: str
    digest: str
    camera: Camera | None

    @classmethod
    def of(cls, file: Path, camera: Camera | None) -> Self:
        with reading(file, "file"), file.open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").hexdigest()
        return cls(_plain_name(file.stem), digest, camera)


@dataclass(frozen=True)
class Record:
    """What a later run needs in order to go on. With the same secret, an open tab goes on too."""

    start: Start
    port: int
    secret: str = field(default_factory=lambda: secrets.token_hex(24))
    current: str | None = None  # the name of the scene file that was last shown
    title: str = ""  # that scene's name on the page


class WorkFolder:
    def __init__(self, path: Path, record: Record) -> None:
        self.path = path
        self.secret = record.secret
        self._record = record
        self._files: dict[str, Path] = {}  # by the draft's id

    @property
    def current(self) -> Path | None:
        """The scene file that was last written, in this run or in an earlier one."""
        return self.path / self._record.current if self._record.current else None

    def register(self, port: int) -> None:
        """Lets a later run find the folder, once this one listens on the `port`."""
        self._update_record(port=port)

    def keep(self, draft: Draft) -> None:
        """The image goes first and the record last, so no file names one that is not yet there."""
        with writing(self.path):
            self.path.mkdir(0o700, parents=True, exist_ok=True)  # someone may have removed it
        if draft.photo and not (self.path / draft.photo.id).exists():
            _write(self.path / draft.photo.id, draft.photo.content)
        file = self._files.get(draft.id) or unused(self.path / f"{_plain_name(draft.name)}.json")
        _write(file, draft_content(draft))
        self._files[draft.id] = file
        title = draft.name.encode(errors="replace").decode()  # a file's name need not be Unicode
        self._update_record(current=file.name, title=title)

    def _update_record(self, **changes: Any) -> None:
        self._record = replace(self._record, **changes)
        _write(self.path / RECORD, msgspec.json.encode(self._record))


@contextmanager
def work_folder(
    out: Path, start: Start, port: int, fresh: bool, adopt: Callable[[Scene], Scene]
) -> Iterator[tuple[WorkFolder, Draft | None]]:
    """Holds a folder under `out` that no running studio has. Yields it, and any draft in it."""
    for path, record in [] if fresh else _earlier_folders(out, start, port):
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(path))
            except InputError:
                continue
            folder = WorkFolder(path, record)
            file = folder.current
            try:
                draft = load_draft(file, record.title, out, adopt) if file else None
            except InputError as error:
                log(f"The earlier work in {path} is left as it is, and is not taken up: {error}")
                continue
            yield folder, draft
            return
    path = _new_folder(out, start.name)
    try:
        with locked(path):
            yield WorkFolder(path, Record(start, port)), None
    finally:
        with suppress(OSError):  # it is empty only if the studio failed to start
            path.rmdir()


def _earlier_folders(out: Path, start: Start, port: int) -> list[tuple[Path, Record]]:
    """This account's folders for the same start: first that of this port, then the latest work."""
    found = []
    for path in out.glob(f"*/{RECORD}"):
        with suppress(OSError, msgspec.MsgspecError):
            status = path.stat()
            record = msgspec.json.decode(path.read_bytes(), type=Record)
            if status.st_uid == os.geteuid() and record.start == start:
                rank = record.port == port, record.current is not None, status.st_mtime_ns
                found.append((rank, path.parent, record))
    return [(path, record) for _, path, record in sorted(found, reverse=True)]


def _new_folder(out: Path, name: str) -> Path:
    try:
        out.mkdir(parents=True, exist_ok=True)
        for number in count(1):
            with suppress(FileExistsError):
                path = out / f"{name}-{number}"
                path.mkdir(0o700)
                break
    except OSError as error:
        raise InputError(
            f"cannot keep the edits in {out}, so pass another --out: {error.strerror}"
        ) from error
    return path


def _plain_name(name: str) -> str:
    return re.sub(r"[^\w-]+", "_", name)[:MAX_NAME] or "scene"


def _write(path: Path, content: bytes) -> None:
    """Whole or not at all, even through a power cut, and for this account's eyes only."""
    with atomic(path) as partial:
        partial.touch(0o600)
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())

"""Reading text, JSON and tensors, and writing files whole or not at all."""

import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import safetensors.torch
from torch import Tensor

from diffpillars.errors import InputError
from diffpillars.signals import deferred_signals

ASSETS = Path(__file__).parent / "assets"
PARTIAL = ".partial-"  # starts the name of a file or folder that is still being written


class WriteError(OSError):
    """A failure to write, such as a full disk, whose message names the path."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns an `OSError` into a `WriteError` about `path`.

    That of an inner block stays as it is, unless it names a temporary file.
    """
    try:
        yield
    except OSError as error:
        cause = error.__cause__ if isinstance(error, WriteError) else error
        if isinstance(error, WriteError) and PARTIAL not in str(error):
            raise
        reason = getattr(cause, "strerror", None) or cause
        raise WriteError(f"cannot write {path}: {reason}") from cause


def remove(path: Path) -> None:
    """Deletes a file, a link or a whole folder, if there is one."""
    shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a temporary path that replaces `path` only if the block succeeds."""
    partial = path.with_name(f"{PARTIAL}{uuid.uuid4().hex[:12]}{path.suffix}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def staging(folder: Path, sets: Mapping[Path, str] = {}) -> Iterator[Path]:
    """Yields a temporary folder, whose files move into `folder` only if the block succeeds.

    `sets` names subfolders that are replaced whole, each with the pattern of the names that belong
    to it. Its older files of such names go, and any others stay. The remaining files move last.
    """
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=folder) as work:
            (staged := Path(work, "new")).mkdir()
            yield staged
            with deferred_signals():  # stopping now would leave old and new files mixed
                for i, (name, pattern) in enumerate(sets.items()):
                    _replace_set(staged / name, folder / name, pattern, Path(work, f"old{i}"))
                for path in [path for path in staged.rglob("*") if path.is_file()]:
                    target = folder / path.relative_to(staged)
                    target.parent.mkdir(parents=True, exist_ok=True)
                    shutil.move(path, target)


def _replace_set(new: Path, target: Path, pattern: str, trash: Path) -> None:
    """By two renames where it can, so that even a kill leaves one set whole."""
    if target.is_dir():
        own = {*target.glob(pattern)}
        is_elsewhere = target.is_symlink() or target.stat().st_dev != trash.parent.stat().st_dev
        if is_elsewhere or own != {*target.iterdir()}:
            for path in own:
                remove(path)
            return  # its new files move with the rest
        target.rename(trash)
    if new.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(new, target)


@contextmanager
def reading(path: Path, kind: str, *failures: type[Exception]) -> Iterator[None]:
    """Turns a failure to read or parse `path` into one `InputError` that names it."""
    failures += (
        OSError,
        ValueError,
        RecursionError,
        msgspec.MsgspecError,
        safetensors.SafetensorError,
    )
    try:
        if path.is_dir():
            raise ValueError("it is a folder")
        yield
    except FileNotFoundError as error:
        raise InputError(f"cannot read {kind} {path}: no such file") from error
    except failures as error:
        raise InputError(f"cannot read {kind} {path}: {error}") from error


def files_by_stem(
    folder: Path, *inner: str, suffixes: Sequence[str] = (".txt",)
) -> dict[str, Path]:
    """The files in the first of the `inner` folders that has any."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    places = [folder / name for name in inner]
    for place in places:
        files: dict[str, Path] = {}
        for path in sorted(place.glob("[!.]*")):
            if path.suffix.lower() in suffixes and files.setdefault(path.stem, path) != path:
                raise InputError(f"{path} and {files[path.stem]} are for the same frame")
        if files:
            return files
    raise InputError(f"there are no {suffixes[0]} files in {' or '.join(map(str, places))}")


def check_version(found: object, newest: int) -> None:
    if found is None:
        raise ValueError("it has no format_version, so diffpillars did not write it")
    if msgspec.convert(found, int, strict=False) not in range(1, newest + 1):
        raise ValueError(
            f"its format_version is {found!r}, and this diffpillars reads up to {newest}"
        )


def read_text(path: Path) -> str:
    data = path.read_bytes()
    return data.decode(json.detect_encoding(data))


def read_json(path: Path) -> Any:
    """Of a file that people edit. Call it within `reading`."""
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON: {error}") from error


def read_fields(path: Path) -> dict[str, Any]:
    return msgspec.convert(read_json(path), dict)


def write_json(path: Path, value: object, indent: int = 0) -> None:
    with atomic(path) as partial:
        partial.write_bytes(msgspec.json.format(msgspec.json.encode(value), indent=indent) + b"\n")


def read_tensors(path: Path, newest: int) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and metadata of a versioned safetensors file. Call it within `reading`."""
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        check_version(json.loads(metadata.get("format_version", "null")), newest)
        return {name: file.get_tensor(name) for name in file.keys()}, metadata  # noqa: SIM118


def write_tensors(path: Path, tensors: dict[str, Tensor], **metadata: object) -> None:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    with atomic(path) as partial, partial.open("wb") as file:
        file.write(safetensors.torch.save(tensors, {k: str(v) for k, v in metadata.items()}))
        file.flush()
        os.fsync(file.fileno())  # or a power cut could leave the new name on an empty file

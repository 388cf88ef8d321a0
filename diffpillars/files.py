"""Reading text, JSON and tensors, and writing files whole or not at all."""

import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import msgspec
import safetensors.torch
import torch
from torch import Tensor

from diffpillars.errors import InputError

ASSETS = Path(__file__).parent / "assets"
PARTIAL = ".partial-"  # starts the name of a file or folder that is still being written
LOCKED_PARTIAL = f"{PARTIAL}diffpillars-lock-"  # the same, if its writer holds the folder's lock
REPLACED = "replaced"  # starts the name of a folder that keeps earlier work until new work is whole

locked_folders: set[Path] = set()
"""The resolved paths of the folders whose locks this process holds."""


class WriteError(OSError):
    """A failure to write, such as a full disk, whose message names the path."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns an `OSError` into a `WriteError` about `path`.

    A `WriteError` from a nested block is kept, unless it names a temporary file.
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


def partial_path(folder: Path, suffix: str = "") -> Path:
    """A new name in the folder for something that is being written.

    The name says whether this process holds the folder's lock. If it does, then whoever finds that
    name on taking the lock knows that its writer was killed.
    """
    prefix = LOCKED_PARTIAL if folder.resolve() in locked_folders else PARTIAL
    return folder / f"{prefix}{uuid.uuid4().hex[:12]}{suffix}"


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a temporary path that replaces `path` only if the block succeeds."""
    partial = partial_path(path.parent, path.suffix)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def check_not_sources(targets: Iterable[Path], sources: Iterable[object]) -> None:
    """Raises if any of the `targets` is one of the files that are read, under whatever name.

    Those `sources` that are not paths, such as None or a camera in memory, are passed over.
    """
    existing = {_identity(path): path for path in targets}
    existing.pop(None, None)
    if not existing:
        return
    for source in sources:
        if isinstance(source, str | Path) and (target := existing.get(_identity(Path(source)))):
            raise InputError(f"{target} would replace the input {source}: choose another --out")


def _identity(path: Path) -> tuple[int, int] | None:
    """The device and the inode, which all names of a file share, or None if there is no file."""
    with suppress(OSError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return None


def unused(path: Path) -> Path:
    """The first of name-1.suffix, name-2.suffix and so on that does not exist."""
    numbered = (path.with_stem(f"{path.stem}-{i}") for i in count(1))
    return next(each for each in numbered if not each.exists())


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
    """The files with these suffixes, by stem, in the first of the `inner` folders that has any."""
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


def check_split_name(name: str) -> None:
    """Raises unless a split of this name can be written as one folder."""
    if not re.fullmatch(r"[\w-]+", name):
        raise InputError(f"--split may hold letters, digits, - and _ only, got {name!r}")


def check_version(found: object, newest: int) -> None:
    if found is None:
        raise ValueError("it has no format_version, so diffpillars did not write it")
    if msgspec.convert(found, int, strict=False) not in range(1, newest + 1):
        raise ValueError(
            f"its format_version is {found!r}, and this diffpillars reads up to {newest}"
        )


def read_text(path: Path, errors: str = "strict") -> str:
    data = path.read_bytes()
    return data.decode(json.detect_encoding(data), errors)


def read_json(path: Path) -> Any:
    """The value in a JSON file, in any Unicode encoding. Call it within `reading`."""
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
    """The tensors and metadata of a versioned safetensors file. Call it within `reading`.

    They must match the metadata's "digest". Files of earlier releases have none.
    """
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        check_version(json.loads(metadata.get("format_version", "null")), newest)
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if "digest" in metadata and metadata["digest"] != _digest(tensors, metadata):
        raise ValueError("it is corrupt: its content does not match its digest")
    return tensors, metadata


def write_tensors(path: Path, tensors: dict[str, Tensor], **metadata: object) -> None:
    tensors = {name: t.to("cpu", copy=True).contiguous() for name, t in tensors.items()}  # untied
    texts = {key: str(value) for key, value in metadata.items()}
    texts["digest"] = _digest(tensors, texts)
    with atomic(path) as partial, partial.open("wb") as file:
        file.write(safetensors.torch.save(tensors, texts))
        file.flush()
        os.fsync(file.fileno())  # or a power cut could leave the new name on an empty file


def _digest(tensors: dict[str, Tensor], metadata: dict[str, str]) -> str:
    """SHA-256 of the other metadata, and of each tensor's name, dtype, shape and bytes."""
    others = {key: value for key, value in metadata.items() if key != "digest"}
    layouts = {name: (str(tensor.dtype), tensor.shape) for name, tensor in tensors.items()}
    digest = hashlib.sha256(json.dumps([others, layouts], sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(tensors[name].detach().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()

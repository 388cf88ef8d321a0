"""Replaces many files at once, so that old files are neither lost nor mixed with new ones."""

import os
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from diffpillars.files import PARTIAL, REPLACED, partial_path, remove, writing
from diffpillars.runtime.signals import uninterrupted


@contextmanager
def staging(folder: Path, sets: Mapping[Path, str] = {}) -> Iterator[Path]:
    """Yields a temporary folder, whose files `install` moves only if the block succeeds."""
    staged = partial_path(folder)
    with writing(folder):
        try:
            staged.mkdir(parents=True)
            yield staged
            install(staged, folder, sets)
        finally:
            remove(staged)


def install(staged: Path, folder: Path, sets: Mapping[Path, str] = {}) -> None:
    """Moves the files under `staged` to the same places under `folder`, or on a failure none.

    `sets` names subfolders that are replaced whole, each with the pattern of the names that belong
    to it. Its older files of such names go, and any others stay.

    Every old file is set aside before any new one arrives. Those outside the sets, such as a
    split's index, go first and arrive last. A kill between these renames leaves the old files in
    folders whose names start with "replaced".
    """
    old, new = _changes(staged, folder, sets)
    aside = f"{REPLACED}-{uuid.uuid4().hex[:8]}"
    places = {path.parent for path in (*old, *(folder / name for name in new))}
    scratch = {place: partial_path(place) for place in places}
    renames = [(path, path.parent / aside / path.name) for path in old]
    with writing(folder):
        try:
            for place in places:
                scratch[place].mkdir(parents=True)
            for name in new:
                source = staged / name
                target = folder / name
                if source.stat().st_dev != target.parent.stat().st_dev:  # no rename can cross disks
                    copy = scratch[target.parent] / target.name
                    if source.is_dir():
                        shutil.copytree(source, copy)
                    else:
                        shutil.copy(source, copy)
                    source = copy
                renames.append((source, target))
            with uninterrupted():
                _rename_all(renames)
                for place in {path.parent for path in old}:
                    (place / aside).rename(scratch[place] / aside)
        finally:
            for place in places:
                remove(scratch[place])
                with suppress(OSError):
                    (place / aside).rmdir()


def staged_files(staged: Path) -> list[Path]:
    """The names of the whole files under a folder, relative to it."""
    paths = sorted(path for path in staged.rglob("*") if not path.name.startswith(PARTIAL))
    return [path.relative_to(staged) for path in paths if path.is_file()]


def _changes(staged: Path, folder: Path, sets: Mapping[Path, str]) -> tuple[list[Path], list[Path]]:
    """The paths that go, and the names of those that come. A set's folder moves whole if it can."""
    files = staged_files(staged)
    rest = [name for name in files if name.parent not in sets]
    old = [folder / name for name in rest if (folder / name).is_file()]
    new: list[Path] = []
    for name, pattern in sets.items():
        target = folder / name
        own = {*target.glob(pattern)}
        if target.is_symlink() or os.path.ismount(target) or own != {*target.glob("*")}:
            old += own
            new += [file for file in files if file.parent == name]
        else:
            if target.exists():
                old.append(target)
            if (staged / name).exists():
                new.append(name)
    return old, new + rest


def _rename_all(renames: Sequence[tuple[Path, Path]]) -> None:
    """Renames each source to its target. After a failure, it renames them all back."""
    done: list[tuple[Path, Path]] = []
    try:
        for source, target in renames:
            target.parent.mkdir(exist_ok=True)
            source.rename(target)
            done.append((source, target))
    except OSError:
        for source, target in reversed(done):
            target.rename(source)
        raise

"""Keeps two writers out of one folder, and keeps a writer from replacing files by accident."""

import errno
import fcntl
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import IO

from diffpillars.errors import InputError
from diffpillars.files import LOCKED_PARTIAL, check_not_sources, locked_folders, remove, writing
from diffpillars.runtime.console import is_main_process, log

LOCK = ".diffpillars-lock"

_open_locks: set[IO[bytes]] = set()
_claimed: ContextVar[frozenset[Path]] = ContextVar("claimed", default=frozenset())


def _close_in_child() -> None:
    """Closes a forked worker's copies of the locks, which would outlive a killed parent."""
    for file in _open_locks:
        file.close()
    locked_folders.clear()


os.register_at_fork(after_in_child=_close_in_child)


@contextmanager
def claim(
    folder: Path, paths: Sequence[Path], overwrite: bool, sources: Iterable[object] = ()
) -> Iterator[None]:
    """Locks the folder and those of `paths`, after checking that the paths may be written.

    No path may be one of the `sources`, the files that the command reads, even with `overwrite`.
    Claims may nest: a folder that an enclosing claim holds is not locked again.
    """
    for path, count in Counter(paths).items():
        if count > 1:
            raise InputError(f"{count} inputs would all be written to {path}: rename them")
    check_not_sources(paths, sources)
    example_by_parent = {path.parent: path for path in reversed(paths)}
    for path in example_by_parent.values():
        nearest = next(place for place in path.parents if place.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise InputError(f"cannot write {path}: {nearest} is not a writable folder")
    places = {place.resolve(): place for place in (folder, *example_by_parent)}
    with ExitStack() as locks:
        for resolved, place in places.items():
            if is_main_process() and resolved not in _claimed.get():
                locks.enter_context(locked(place))
        token = _claimed.set(_claimed.get() | set(places))
        locks.callback(_claimed.reset, token)
        if not overwrite:
            for path in paths:
                if path.exists():
                    raise InputError(
                        f"{path} already exists: choose another --out, or pass --overwrite"
                    )
        yield


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Creates and holds the folder, or raises at once if another command holds it.

    The system drops a lock when its process ends in any way, so the file that a killed command
    leaves blocks nothing. The next holder removes it, and what that command had half written.
    """
    created = [place for place in (folder, *folder.parents) if not place.exists()]
    with ExitStack() as cleanup:
        for place in reversed(created):
            cleanup.callback(_remove_if_empty, place)
        with writing(folder):
            file = _acquire(folder)
        cleanup.callback(file.close)
        cleanup.callback((folder / LOCK).unlink, missing_ok=True)
        _open_locks.add(file)
        cleanup.callback(_open_locks.discard, file)
        locked_folders.add(folder.resolve())
        cleanup.callback(locked_folders.discard, folder.resolve())
        for leftover in folder.glob(f"{LOCKED_PARTIAL}*"):
            remove(leftover)
        yield


def _acquire(folder: Path) -> IO[bytes]:
    """The folder's lock file, open and locked."""
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / LOCK).open("ab")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise InputError(
                f"another diffpillars command is writing to {folder}: wait for it, or choose "
                "another folder"
            ) from None
        except OSError as error:  # some clusters mount their file systems without locks
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            log(f"{folder} cannot be locked: let no other command write to it.")
        with suppress(FileNotFoundError):  # the last holder may have just removed this file
            if os.path.samestat(os.fstat(file.fileno()), (folder / LOCK).stat()):
                return file
        file.close()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()

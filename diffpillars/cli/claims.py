"""What a command checks and locks before it starts to write."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path

from diffpillars.errors import InputError
from diffpillars.locks import locked

# The running command's locks, and the folders that they hold.
_held: ContextVar[tuple[ExitStack, set[Path]]] = ContextVar("held")


@contextmanager
def holding_claims() -> Iterator[None]:
    """Wraps a command. The folders that it claims stay locked until it ends."""
    with ExitStack() as locks:
        locks.callback(_held.reset, _held.set((locks, set())))
        yield


def claim(folder: Path, paths: Sequence[Path], overwrite: bool) -> None:
    """Locks the folder and the paths' own, and checks that they can be written with no loss."""
    for path, count in Counter(paths).items():
        if count > 1:
            raise InputError(f"{count} inputs would all be written to {path}: rename them")
        nearest = next(place for place in path.parents if place.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise InputError(f"cannot write {path}: {nearest} is not a writable folder")
    locks, folders = _held.get()
    is_writer = os.environ.get("RANK", "0") == "0" or "TORCHELASTIC_RUN_ID" not in os.environ
    for place in dict.fromkeys([folder, *(path.parent for path in paths)]):
        if is_writer and place.resolve() not in folders:  # under torchrun, only the first writes
            locks.enter_context(locked(place))
            folders.add(place.resolve())
    for path in paths:
        if path.exists() and not overwrite:
            raise InputError(f"{path} already exists: choose another --out, or pass --overwrite")

"""Lets the functions that read and write files work on the bytes of a request or a response."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def temporary_path(suffix: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, f"file{suffix}")


def file_content(save: Callable[[Path], None], suffix: str) -> bytes:
    """What `save` writes to a file with this suffix."""
    with temporary_path(suffix) as path:
        save(path)
        return path.read_bytes()

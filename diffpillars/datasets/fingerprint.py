"""A digest of what a split's files hold, which does not depend on their names."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from diffpillars.files import reading

SAMPLED_FILES = 100


def fingerprint(labels: Iterable[Path], *pixels: Sequence[Path]) -> str:
    """The fingerprint of files: two digests with a space between, quick even for a large split.

    The first covers every byte of the `labels`. For each list of `pixels`, such as the images or
    the depth maps, the second covers each file's size, and every byte of up to 100 files that are
    spread evenly.
    """

    def describe(path: Path, is_read: bool = True) -> tuple[int, bytes] | None:
        with reading(path, "file"):
            if not path.exists():
                return None
            content = path.read_bytes() if is_read else b""
            return path.stat().st_size, hashlib.sha256(content).digest()

    images = [
        describe(path, i in evenly_spaced(len(paths), SAMPLED_FILES))
        for paths in pixels
        for i, path in enumerate(paths)
    ]
    return make_fingerprint([*map(describe, labels)], images)


def make_fingerprint(labels: object, images: object) -> str:
    """A fingerprint, from any values that decide the labels and any that decide the images."""
    return " ".join(hashlib.sha256(repr(x).encode()).hexdigest()[:16] for x in (labels, images))


def evenly_spaced(length: int, count: int) -> range:
    """Up to `count` indices, spread over a sequence of this length."""
    step = (length + count - 1) // count  # rounded up
    return range(0, length, max(step, 1))

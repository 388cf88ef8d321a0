"""A digest of what a split's files hold, which does not depend on their names."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from diffpillars.files import reading

SAMPLED_FILES = 100


def fingerprint(labels: Iterable[Path], *pixels: Sequence[Path]) -> str:
    """Two digests with a space between them, which are cheap to take of a large split.

    The first covers every byte of the `labels`. For each list of `pixels`, such as the images or
    the depth maps, the second adds each file's size, and every byte of up to 100 files that are
    spread evenly.
    """
    digest = hashlib.sha256()

    def add(path: Path, is_read: bool) -> None:
        with reading(path, "file"):
            digest.update(b"%d\n" % (path.stat().st_size if path.exists() else -1))
            digest.update(path.read_bytes() if is_read and path.exists() else b"")

    for path in labels:
        add(path, is_read=True)
    of_labels = digest.hexdigest()[:16]
    for paths in pixels:
        step = -(-len(paths) // SAMPLED_FILES)
        for i, path in enumerate(paths):
            add(path, is_read=i % step == 0)
    return f"{of_labels} {digest.hexdigest()[:16]}"

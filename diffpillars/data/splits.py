"""Opens a split of a data set on disk, whichever layout it has."""

from pathlib import Path

from diffpillars.data.clevr import Clevr, scenes_path
from diffpillars.data.posed import Posed
from diffpillars.errors import InputError

Split = Clevr | Posed


def open_split(root: Path, split: str) -> Split:
    if scenes_path(root, split).exists():
        return Clevr(root, split)
    if (root / split).is_dir():
        return Posed(root, split)
    raise InputError(
        f"cannot read {scenes_path(root, split)}: no such file, and no folder {root / split} of "
        "images with scene files"
    )

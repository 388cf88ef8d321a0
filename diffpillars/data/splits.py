"""Opens a split of a data set on disk, whichever layout it has."""

from collections.abc import Sequence
from pathlib import Path

from diffpillars.data.apollo import Apollo, is_apollo
from diffpillars.data.clevr import Clevr, is_clevr, scenes_path
from diffpillars.data.kitti import Kitti, is_kitti
from diffpillars.data.kitti_files import CLASSES
from diffpillars.data.posed import Posed
from diffpillars.errors import InputError

Split = Apollo | Clevr | Kitti | Posed


def open_split(
    root: Path, split: str, classes: Sequence[str] = (*CLASSES,), depth: bool = False
) -> Split:
    """KITTI labels more than models learn, so it keeps `classes`. `depth` reads any depth maps."""
    if is_kitti(root):
        return Kitti(root, split, classes, depth)
    if is_apollo(root, split):
        return Apollo(root, split)
    if is_clevr(root, split):
        return Clevr(root, split, depth)
    if tracking := [*root.glob("*/label_02"), *root.glob("label_02")]:
        raise InputError(
            f"{tracking[0]} holds KITTI's tracking labels, one file a sequence. Only the object "
            "layout is read: <split>/image_2, calib and label_2, each with one file a frame"
        )
    if (root / split).is_dir():
        return Posed(root, split)
    if (root / "image_2").is_dir():
        name = root.resolve().name
        raise InputError(
            f"{root} is a part of KITTI: give the folder that holds {name}/image_2, "
            f"with --split {name} or the name of a list in its ImageSets"
        )
    raise InputError(
        f"cannot read {scenes_path(root, split)}: no such file, no folder {root / split} of "
        f"images with scene files, and no layout of KITTI or ApolloCar3D: check --data and --split"
    )

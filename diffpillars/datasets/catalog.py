"""The table of data sets. A new one is a `DetectionDataset` in its own folder, and a row here."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch.utils.data import Subset

from diffpillars.datasets.apollo import Apollo, Streets
from diffpillars.datasets.base import DatasetSubset, DetectionDataset
from diffpillars.datasets.clevr import Clevr, SyntheticClevr
from diffpillars.datasets.kitti import Kitti
from diffpillars.datasets.pascal3d import Pascal3D
from diffpillars.datasets.scene_folder import SceneFolder
from diffpillars.datasets.wrappers import WrappedDataset
from diffpillars.errors import InputError

DATASETS: list[type[DetectionDataset]] = [Kitti, Apollo, Pascal3D, Clevr, SceneFolder]
"""The first that recognises a folder opens it. `SceneFolder` takes any folder, so it stays last."""

GENERATORS: dict[str, Callable[..., DetectionDataset]] = {
    "clevr": SyntheticClevr.for_training,
    "streets": Streets.for_training,
}
"""The generated data that `Model.generated_data` may name. Each takes the number of scenes, the
split's name and the `Recipe`."""


def dataset_class(root: Path, split: str) -> type[DetectionDataset] | None:
    return next((kind for kind in DATASETS if kind.recognizes(root, split)), None)


def open_dataset(
    root: str | Path, split: str = "train", *, classes: Sequence[str] = (), depth: bool = True
) -> DetectionDataset:
    """Opens a split of a data set on disk as a torch `Dataset`, whichever layout it has.

    Args:
        root: The data set's folder.
        split: The split's name.
        classes: For KITTI's layout, the classes to keep. By default, Car, Pedestrian and Cyclist.
        depth: Whether samples carry depth maps, where the data has any.
    """
    root = Path(root)
    kind = dataset_class(root, split)
    if kind is None and not root.is_dir():
        raise InputError(f"{root} is not a folder: check --data")
    if kind is None:
        if splits := sorted({name for each in DATASETS for name in each.splits(root)}):
            raise InputError(f"{root} has no split {split}: the splits are {', '.join(splits)}")
        raise InputError(
            f"{root} has no split {split} in any layout that is read, such as CLEVR's "
            f"scenes/CLEVR_{split}_scenes.json, KITTI's training/image_2, or a folder {split} of "
            "images with scene files: check --data and --split"
        )
    return kind.open(root, split, classes, depth)


def as_dataset(
    data: Any, split: str, classes: Sequence[str] = (), depth: bool = False
) -> DetectionDataset:
    """Opens a path, keeps a `DetectionDataset`, and wraps any other sequence of samples."""
    if isinstance(data, str | Path):
        return open_dataset(data, split, classes=classes, depth=depth)
    if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise InputError(
            f"data must be a folder, or a Dataset with __len__ and __getitem__, "
            f"got {type(data).__name__}"
        )
    if not len(data):
        raise InputError("the data set is empty")
    if type(data) is Subset:  # a subclass may change its samples
        whole = as_dataset(data.dataset, split)
        if not isinstance(whole, WrappedDataset):
            return DatasetSubset(whole, data.indices)
    if not isinstance(data, DetectionDataset):
        return WrappedDataset(data)
    vars(data).pop("_inspected", None)  # its samples may have changed since they were last read
    return data

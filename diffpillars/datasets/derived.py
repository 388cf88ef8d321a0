"""Training data that a model derives from a data set of images."""

from typing import Any

from torch.utils.data import Dataset

from diffpillars.datasets.base import DetectionDataset


class DerivedData(Dataset[Any]):
    """Items of any type, which only the `collate` of the model that derived them reads.

    That `collate` returns any tuple or dictionary of tensors, which the model's `losses` is given.
    """

    name: str
    """How messages and checkpoints refer to the data."""

    def __len__(self) -> int:
        raise NotImplementedError

    def fingerprint(self) -> str:
        """A digest of the labels, a space, and a digest of the images. Resuming compares it."""
        raise NotImplementedError


TrainingData = DetectionDataset | DerivedData

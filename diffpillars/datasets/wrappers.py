"""Makes a `DetectionDataset` of any other sequence of samples."""

from pathlib import Path
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from diffpillars.datasets.base import DetectionDataset
from diffpillars.errors import error_context, require_type
from diffpillars.structures import Sample


class WrappedDataset(DetectionDataset):
    """Any sequence of samples, with every default of `DetectionDataset`."""

    def __init__(self, samples: Any) -> None:
        self.samples = samples
        self.name = type(samples).__name__

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Sample:
        with error_context(f"sample {index} of {self.name}"):
            sample = self.samples[index]
            require_type("it", sample, Sample)
        return sample

    def source_files(self) -> list[Path]:
        """The source files of the data sets within torch's `Subset` and `ConcatDataset`."""
        parts = []
        if isinstance(self.samples, ConcatDataset):
            parts = self.samples.datasets
        elif isinstance(self.samples, Subset):
            parts = [self.samples.dataset]
        wrapped = (x if isinstance(x, DetectionDataset) else WrappedDataset(x) for x in parts)
        return [path for part in wrapped for path in part.source_files()]

"""Makes a `DetectionDataset` of torch's `Subset`, and of any other sequence of samples."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from diffpillars.datasets.base import DetectionDataset, EvaluationOptions, Writer
from diffpillars.datasets.fingerprint import make_fingerprint
from diffpillars.errors import error_context, require_type
from diffpillars.metrics.evaluator import Evaluator
from diffpillars.structures import Instances, Prediction, Predictor, Sample
from diffpillars.structures.meshes import Mesh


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


class DatasetSubset(DetectionDataset):
    """Some samples of a data set. They keep its file names, its checks and its scoring rules."""

    def __init__(self, whole: DetectionDataset, indices: Sequence[int]) -> None:
        self.whole = whole
        self.indices = [
            range(len(whole))[index] for index in indices
        ]  # checked, and counted from 0
        self.name = whole.name
        self.classes = whole.classes
        self.is_static = whole.is_static

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Sample:
        return self.whole[self.indices[index]]

    @property
    def templates(self) -> Mesh | None:
        return self.whole.templates

    def source(self, index: int) -> Path:
        return self.whole.source(self.indices[index])

    def read(self, index: int) -> Sample:
        return self.whole.read(self.indices[index])

    def annotations(self) -> list[Instances]:
        every = self.whole.annotations()  # which may be only those of a few samples
        return [every[i] for i in self.indices] if len(every) == len(self.whole) else every

    def source_files(self) -> list[Path]:
        return self.whole.source_files()

    def fingerprint(self) -> str:
        labels, _, images = self.whole.fingerprint().partition(" ")
        return make_fingerprint((labels, self.indices), images)

    def check_training(self, model: Predictor) -> Iterator[str]:
        return self.whole.check_training(model)

    def postprocess(self, index: int, prediction: Prediction) -> Prediction:
        return self.whole.postprocess(self.indices[index], prediction)

    def writers(self, model: Predictor) -> Mapping[str, Writer]:
        return self.whole.writers(model)

    def evaluator(self, model: Predictor, options: EvaluationOptions) -> Evaluator:
        indices = [self.indices[i] for i in options.indices]
        return self.whole.evaluator(model, options._replace(indices=indices))

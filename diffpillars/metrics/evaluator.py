"""The interface through which `evaluate` scores a model on any data set."""

from abc import ABC, abstractmethod
from typing import Any

from diffpillars.structures import Prediction, Sample


class Evaluator(ABC):
    """Collects one image's prediction at a time, and then computes the metrics."""

    metric: str = ""
    """The figure by which validation chooses the best weights. Dots lead into nested figures, a *
    takes the mean of all that match, and a name that starts with "min:" is minimised."""
    reads_images: bool = True
    """Whether `update` needs the pixels. If not, validation's processes do not exchange them."""

    @abstractmethod
    def update(self, sample: Sample, prediction: Prediction) -> None:
        """Adds an image. Images come in the order of `EvaluationOptions.indices`."""

    @abstractmethod
    def compute(self) -> dict[str, Any]:
        """The metrics for all images so far, as values that JSON can hold."""

    def format(self, figures: dict[str, Any]) -> str:
        """The result of `compute`, as text for a terminal."""
        return "\n".join(f"{name}: {value}" for name, value in figures.items())

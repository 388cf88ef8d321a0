"""Generated data sets whose images can be traced a batch at a time, on the training device."""

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from diffpillars.structures import Sample


class UntracedSample(Sample):
    """A sample whose pixels are not drawn yet, so that its image has the shape ``[0, H, W]``."""

    def _check_pixels(self) -> None:
        """Accepts the image without channels."""


@runtime_checkable
class TracedDataset(Protocol):
    """A data set that gives each scene's labels at once, and its image on request."""

    def untraced(self, index: int) -> tuple[Sample, list[Any]]:
        """An `UntracedSample`, and the tracer's inputs for it and for its edit."""

    def pack(self, inputs: Sequence[Any]) -> Any:
        """Several of the tracer's inputs, as a tuple of tensors."""

    def trace(self, packed: Any) -> tuple[Tensor, Tensor]:
        """The images and the depth maps, on the device of `packed`."""

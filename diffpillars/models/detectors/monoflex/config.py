"""Everything that decides MonoFlex's shape and its losses. A weights file carries it."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

from diffpillars.errors import require_range
from diffpillars.models.detectors.dense import DenseConfig
from diffpillars.transforms import Pad, Stretch, Transform


@dataclass(frozen=True, kw_only=True)
class MonoFlexConfig(DenseConfig):
    """The options of MonoFlex."""

    release_conventions: ClassVar = {"transform": "pad", "release_coding": True, "float32": True}

    max_depth: float = 100.0
    ensemble: Literal["soft", "hard"] = "soft"
    """A detection's depth is the mean of its four, weighted by 1/σ, or else the surest of them."""
    confidence: Literal["linear", "exponential"] = "linear"
    """A peak's score is multiplied by 1 − σ, or else by exp(−σ). The first is 0 for every box
    whose depth is uncertain by a metre, as after a short run."""
    transform: Literal["stretch", "pad"] = "stretch"
    """How images are fitted to `image_size`. The release pads them. --model.published and
    --model.no-published set this option and the next two together."""
    release_coding: bool = False
    """Treat KITTI's cameras as one, and measure angles from its reference camera, as the release
    does."""
    float32: bool = False
    """Keep the weights file, and inference on a GPU, in float32, as imported weights need."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, 1, math.inf, "max_depth")

    def input_transform(self) -> Transform:
        """The transform that `transform` names."""
        kind = Pad if self.transform == "pad" else Stretch
        width, height = self.image_size
        return kind(width=width, height=height)

"""Everything that decides MonoFlex's shape and its losses. A weights file carries it."""

import math
from dataclasses import dataclass
from typing import Literal

from diffpillars.errors import require_range
from diffpillars.models.detectors.dense import DenseConfig


@dataclass(frozen=True, kw_only=True)
class MonoFlexConfig(DenseConfig):
    max_depth: float = 100.0
    ensemble: Literal["soft", "hard"] = "soft"
    """A detection's depth is the mean of its four, weighted by 1/σ, or else the surest of them."""
    confidence: Literal["linear", "exponential"] = "linear"
    """A peak's score is multiplied by 1 − σ, or else by exp(−σ). The first is 0 for every box
    whose depth is uncertain by a metre, as after a short run."""
    published: bool = False
    """Pad images to `image_size` as the release does, and treat KITTI's cameras as it does, which
    its weights need."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, 1, math.inf, "max_depth")

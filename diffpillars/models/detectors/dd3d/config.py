"""Everything that decides DD3D's shape and its losses. A weights file carries it."""

import math
from dataclasses import dataclass
from itertools import pairwise

from diffpillars.errors import InputError, require_range
from diffpillars.models.detectors.dense import DenseConfig

FIRST_STRIDE = 8


@dataclass(frozen=True, kw_only=True)
class DD3DConfig(DenseConfig):
    """The options of DD3D."""

    tower_layers: int = 4
    level_cuts: tuple[float, ...] = (64, 128, 256, 512)
    """The limits between the pyramid's levels, in pixels from a location to its box's farthest
    side. There is one level more than there are cuts."""
    depth_means: tuple[float, ...] = (32.594, 15.178, 8.424, 5.004, 4.662)
    """Per level, its objects' mean depth times 500·√(1/fx² + 1/fy²), which is about 1 on KITTI.
    With a ground, this is of the depth beyond where the class would stand."""
    depth_stds: tuple[float, ...] = (14.682, 7.139, 4.345, 2.399, 2.587)
    """Per level, the standard deviation of the depths that `depth_means` averages."""
    max_depth: float = 80.0
    candidates: int = 1000
    """How many pairs of a location and a class each level hands to NMS."""
    nms_iou: float = 0.75
    """Of two 2D boxes of one class that overlap more, only the better stays."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, 1, 16, "tower_layers")
        require_range(self, 1, math.inf, "candidates", "max_depth")
        require_range(self, 0, 1, "nms_iou")
        if not all(low < high for low, high in pairwise((0, *self.level_cuts, math.inf))):
            raise InputError(f"level_cuts must be positive and rising, got {self.level_cuts}")
        levels = len(self.strides)
        stages = self.backbone.stages
        if levels < stages - 1:
            raise InputError(f"a backbone of {stages} stages needs {stages - 2} or more level_cuts")
        for name in ("depth_means", "depth_stds"):
            values = getattr(self, name)
            if len(values) != levels or not all(map(math.isfinite, values)):
                raise InputError(f"{name} needs a number for each of {levels} levels, got {values}")

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(FIRST_STRIDE * 2**level for level in range(len(self.level_cuts) + 1))

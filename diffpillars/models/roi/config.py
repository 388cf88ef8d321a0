"""Everything that decides a RoI detector's shape and its losses. A weights file carries it."""

import math
from dataclasses import dataclass
from typing import Literal

from diffpillars.errors import InputError, require_range
from diffpillars.models.detector import DetectorConfig
from diffpillars.nn.backbones import BackboneConfig


@dataclass(frozen=True, kw_only=True)
class RoiConfig(DetectorConfig):
    backbone: BackboneConfig
    depth_head: Literal["projected", "decoupled"]
    """GUPNet's, from the object's two heights, or DID-M3D's, from visual and attribute depth."""
    bca: bool = False
    """Put bi-contextual attention before the depth bias, or before the attribute depth."""
    head_width: int = 256
    head_norm: bool = True
    """BatchNorm in the pooled heads. A small batch's statistics blur the depth that they learn."""
    peak_prior: float = -2.19
    """The heatmap's first logit. With few objects, this one of 0.1 lets the background turn a rare
    class's weights negative, and the head then falls silent on it for good."""
    usual_depth: float = 25.0
    """Where the visual depth starts, for a focal length as long as the image is wide."""
    surface_reach: float = 3.0
    """A surface this near to an object's centre, in depth, is taken to be the object's."""
    ground: float | None = None
    """For a camera whose height or tilt varies, the ground's z. Each RoI then tells how near the
    ground is at its places, where it would tell their y."""
    task_periods: int = 140
    """Hierarchical task weights change this many times in a run. At 0, every task weighs 1."""
    all_objects: bool = False
    """Also learn the cars, pedestrians and cyclists that are beyond KITTI's hard difficulty."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, 16, 4096, "head_width")
        require_range(self, 1e-3, math.inf, "usual_depth", "surface_reach")
        require_range(self, -20, 0, "peak_prior")
        if self.ground is not None:
            require_range(self, -1e6, 1e6, "ground")
        if self.task_periods and not 6 < self.task_periods <= 10_000:
            raise InputError(f"task_periods must be 0, or 7 to 10000, got {self.task_periods}")
        if self.backbone.dilated:
            raise InputError("the neck needs each stage at half the size of the last: not dilated")

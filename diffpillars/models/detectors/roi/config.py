"""Everything that decides a RoI detector's shape and its losses. A weights file carries it."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

from diffpillars.errors import InputError, require_range
from diffpillars.models.detector import DetectorConfig
from diffpillars.nn.backbones import BackboneConfig
from diffpillars.transforms import Letterbox, Stretch, Transform


@dataclass(frozen=True, kw_only=True)
class RoiConfig(DetectorConfig):
    """The options of GUPNet, DEVIANT and DID-M3D."""

    release_conventions: ClassVar = {
        "transform": "letterbox",
        "release_coding": True,
        "residual_bca": True,
        "float32": True,
    }

    backbone: BackboneConfig
    depth_head: Literal["projected", "decoupled"]
    """The depth head: GUPNet's, from two heights, or DID-M3D's, from visual and attribute depth."""
    bca: bool = False
    """Put bi-contextual attention before the depth bias, or before the attribute depth."""
    head_width: int = 256
    head_norm: bool = True
    """Whether the RoI heads have BatchNorm. In small batches, it makes depths less precise."""
    peak_prior: float = -2.19
    """The heatmap's initial bias. −2.19 is a probability of 0.1. With few objects, use less,
    or the background can push a rare class's output so low that it never recovers."""
    usual_depth: float = 25.0
    """DID-M3D's initial visual depth, for a focal length equal to the image's width."""
    surface_reach: float = 3.0
    """A surface this near to an object's centre, in depth, is taken to be the object's."""
    ground: float | None = None
    """The ground's z, for a camera whose height or tilt varies. A RoI's coordinate map then holds
    the inverse depth of the ground at each cell, in place of the cell's y."""
    ground_gap: bool = False
    """Whether GUPNet's bias head sees, in place of the `ground`'s map, how far beyond the projected
    depth the object would touch that ground. It suits objects that stand on it."""
    task_periods: int = 140
    """The number of updates of GUPNet's task weights, which it makes once an epoch. 0 is none."""
    all_objects: bool = False
    """Also learn the objects that the data marks `ignore`, as those beyond KITTI's hard level."""
    transform: Literal["stretch", "letterbox"] = "stretch"
    """How images are fitted to `image_size`. The releases letterbox them. --model.published and
    --model.no-published set this option and the next three together."""
    release_coding: bool = False
    """Encode and decode boxes exactly as the releases do, and also give 2D boxes."""
    residual_bca: bool = False
    """Make BCA a residual branch that starts at zero, so that trained weights can take it on."""
    float32: bool = False
    """Keep the weights file, and inference on a GPU, in float32, as imported weights need."""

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

    def input_transform(self) -> Transform:
        """The transform that `transform` names."""
        kind = Letterbox if self.transform == "letterbox" else Stretch
        width, height = self.image_size
        return kind(width=width, height=height)

    def continuing(self, earlier: Self) -> Self:
        """Takes the conventions and the sizes, if either config follows a release.

        Imported weights have learned every task, so they bring their `task_periods` of 0. A trained
        bias head keeps the input that it has learned to read.
        """
        config = self
        if self.backbone != earlier.backbone:
            return config
        if self.depth_head == earlier.depth_head:
            config = replace(config, ground_gap=earlier.ground_gap)
        if not (self.follows_release or earlier.follows_release):
            return config
        config = config.with_conventions_of(earlier, "max_objects").taking_from(earlier, "sizes")
        return replace(config, task_periods=0) if earlier.task_periods == 0 else config

"""Everything that decides a BAAM's shape and its losses. The defaults are the published ones."""

import math
from dataclasses import dataclass
from typing import Literal

from diffpillars.errors import InputError
from diffpillars.models.meshes.rcnn.config import MeshDetectorConfig


@dataclass(frozen=True)
class BaamConfig(MeshDetectorConfig):
    """The options of BAAM."""

    shape_head: Literal["attention", "regression", "pca", "divided"] = "attention"
    """The shape head: attention-guided modelling, or one of the supplement's three other heads."""
    rotation_from: Literal["object", "bca"] = "object"
    nms: Literal["3d", "2d"] = "3d"
    nms_window: tuple[float, float] = (2.0, 1.5)
    """3D NMS drops a car within this distance of a better one, in the camera's x and z."""
    keypoints_from: float = 2 / 7
    """The fraction of the steps after which the keypoints' loss counts."""
    solids_from: float = 4 / 7
    """The fraction of the steps after which the losses of poses and meshes count."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(0 <= side < math.inf for side in self.nms_window):
            raise InputError(f"nms_window must be finite and not negative, got {self.nms_window}")

"""Everything that decides a GSNet's shape and its losses. The defaults are for ApolloCar3D."""

import math
from dataclasses import asdict, dataclass

from diffpillars.errors import require_range
from diffpillars.models.meshes.rcnn.config import MeshDetectorConfig, RcnnConfig
from diffpillars.nn.backbones import BackboneConfig

MIN_KEYPOINT_SIDE = 7  # smaller heatmaps do not survive the convolutions that read them
PUBLISHED_RCNN = RcnnConfig(
    BackboneConfig("resnet101", frozen=True), width=256, pyramid="fpn", min_probability=0.2
)


@dataclass(frozen=True)
class LossWeights:
    """The hybrid loss's weights. They are recalled from the paper, and no source confirms them."""

    translation: float = 0.5
    rotation: float = 1.0
    mesh: float = 1.23
    """The vertices' error. The recalled 10 is for templates 2.85 times too small: 10 / 2.85²."""
    subtype: float = 0.5
    """The classification of the car's model."""
    consistency: float = 0.01
    """The distance in pixels from the posed mesh's landmarks to the labelled keypoints."""
    coplanar_cars: float = 5.0
    """The distance of one car's centre from the plane through those of three others."""
    coplanar_wheels: float = 5.0
    """The distance of one of a car's wheels from the plane through the other three."""

    def __post_init__(self) -> None:
        require_range(self, 0, math.inf, *asdict(self))


@dataclass(frozen=True)
class GsnetConfig(MeshDetectorConfig):
    """The options of GSNet."""

    image_size: tuple[int, int] = (1873, 1500)
    """The width and height to which every image is stretched, and its camera with it."""
    rcnn: RcnnConfig = PUBLISHED_RCNN
    nms_iou: float = 0.75
    """The IoU above which 2D NMS drops a car."""
    losses: LossWeights = LossWeights()

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self.rcnn, MIN_KEYPOINT_SIDE, math.inf, "keypoint_side")

"""The options that every `MeshDetector` has. The defaults of the networks are BAAM's."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self

from diffpillars.errors import InputError, require_range
from diffpillars.nn.backbones import STRIDE, BackboneConfig
from diffpillars.structures.scene import MAX_OBJECTS

PROPOSALS_PER_CAR = 12
CANDIDATES_PER_CAR = 3  # as streets-baam has for its eight cars
MAX_PROPOSALS = 2**14
PUBLISHED_BACKBONE = BackboneConfig("res2net101", deformable=True, frozen=True)


@dataclass(frozen=True)
class RcnnConfig:
    """The options of the Keypoint R-CNN."""

    backbone: BackboneConfig = PUBLISHED_BACKBONE
    imagenet: bool = True
    """Whether the backbone starts from ImageNet's weights, which are downloaded."""
    anchors: tuple[int, ...] = (32, 64, 128, 256, 512)
    """An anchor size for each level of the feature pyramid."""
    width: int = 288
    pyramid: Literal["bifpn", "fpn"] = "bifpn"
    """A BiFPN on the backbone's last three stages, or a plain FPN on all of them."""
    pyramid_layers: int = 7
    """The BiFPN's depth."""
    proposals: tuple[int, int] = (2000, 1000)
    """How many proposals are kept in training, and in inference."""
    rois: int = 512
    """How many RoIs are sampled from a training image. Up to half are cars."""
    box_width: int = 1024
    classify: bool = True
    """Whether the box head predicts the car model. If not, it is the mesh's nearest template."""
    keypoint_side: int = 14
    keypoint_width: int = 512
    keypoint_layers: int = 8
    candidates: int = 1000
    """The most boxes that pass through the 3D heads in inference."""
    min_probability: float = 0.0
    """Boxes whose class is no more probable than this are dropped."""

    def __post_init__(self) -> None:
        if self.backbone.stages < 3 or self.backbone.dilated:
            raise InputError("the pyramid needs a backbone of 3 or 4 stages, not dilated")
        if self.backbone.frozen and not self.imagenet:
            raise InputError("a frozen backbone needs ImageNet's weights")
        if not (self.pooled_levels <= len(self.anchors) <= 6 and min(self.anchors) > 0):
            raise InputError(
                f"anchors must be {self.pooled_levels} to 6 positive sizes, got {self.anchors}"
            )
        if not all(1 <= count <= MAX_PROPOSALS for count in self.proposals):
            raise InputError(f"proposals must be from 1 to {MAX_PROPOSALS}, got {self.proposals}")
        require_range(self, 2, 4096, "width", "rois", "box_width", "keypoint_width", "candidates")
        require_range(self, 1, 32, "pyramid_layers", "keypoint_side", "keypoint_layers")
        require_range(self, 0, 1, "min_probability")

    @property
    def pooled_levels(self) -> int:
        """How many of the backbone's last stages become pyramid levels. RoIAlign reads those."""
        return 3 if self.pyramid == "bifpn" else self.backbone.stages

    @property
    def finest_stride(self) -> int:
        return STRIDE * 2 ** (self.backbone.stages - self.pooled_levels)

    @property
    def coarsest_stride(self) -> int:
        return self.finest_stride * 2 ** (len(self.anchors) - 1)


@dataclass(frozen=True)
class MeshDetectorConfig:
    """The options that BAAM and GSNet share."""

    image_size: tuple[int, int] = (1692, 1355)
    """The width and height to which every image is stretched, and its camera with it."""
    rcnn: RcnnConfig = RcnnConfig()
    nms_iou: float = 0.5
    """The IoU above which 2D NMS drops a car."""
    max_objects: int = 100
    """How many of the best cars are kept. Training raises it if an image holds more."""
    templates: tuple[int, int, int] = (79, 1352, 2700)
    """The number of template meshes, of their vertices, and of their faces. Training takes them
    from the data."""
    keypoints: int = 66
    """The number of keypoints on a car. Training takes it from the data."""
    default_focal: float = 0.0
    """The focal length, in pixels, that is assumed for an image that comes without a camera. With
    0, such an image must be ApolloCar3D's."""
    keypoints_from: float = 0.0
    """The fraction of the steps after which the keypoints' loss counts."""
    solids_from: float = 0.0
    """The fraction of the steps after which the losses of poses and meshes count."""

    def __post_init__(self) -> None:
        if not all(32 <= side <= 4096 for side in self.image_size):
            raise InputError(f"image_size needs sides from 32 to 4096, got {self.image_size}")
        if min(self.templates) < 4:
            raise InputError(f"templates needs three counts of 4 or more, got {self.templates}")
        require_range(self, 0, 1, "nms_iou", "keypoints_from", "solids_from")
        require_range(self, 1, MAX_OBJECTS, "max_objects")
        require_range(self, 1, 4096, "keypoints")
        require_range(self, 0, math.inf, "default_focal")

    def with_room_for(self, cars: int) -> Self:
        """Raises each stage's limit on boxes, where it is too low for an image of so many cars."""
        if cars > MAX_OBJECTS:
            raise InputError(
                f"a scene holds at most {MAX_OBJECTS} objects, and an image has {cars}"
            )
        training = max(self.rcnn.proposals[0], PROPOSALS_PER_CAR * cars)
        testing = max(self.rcnn.proposals[1], PROPOSALS_PER_CAR * cars)
        candidates = max(self.rcnn.candidates, CANDIDATES_PER_CAR * cars)
        rcnn = replace(self.rcnn, proposals=(training, testing), candidates=candidates)
        return replace(self, rcnn=rcnn, max_objects=max(self.max_objects, cars))

"""Everything that decides a BAAM's shape and its losses. The defaults are the published ones."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self

from diffpillars.errors import InputError, require_range
from diffpillars.nn.backbones import STRIDE, BackboneConfig
from diffpillars.structures.scene import MAX_OBJECTS

PROPOSALS_PER_CAR, CANDIDATES_PER_CAR = 12, 3  # as streets-baam has for its eight cars
MAX_PROPOSALS = 2**14
PUBLISHED_BACKBONE = BackboneConfig("res2net101", deformable=True, frozen=True)


@dataclass(frozen=True)
class RcnnConfig:
    backbone: BackboneConfig = PUBLISHED_BACKBONE
    imagenet: bool = True
    """Whether the backbone starts from ImageNet's weights, which are downloaded."""
    anchors: tuple[int, ...] = (32, 64, 128, 256, 512)
    """An anchor size for each level of the feature pyramid."""
    width: int = 288
    pyramid_layers: int = 7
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

    def __post_init__(self) -> None:
        if self.backbone.stages < 3 or self.backbone.dilated:
            raise InputError("the pyramid needs a backbone of 3 or 4 stages, not dilated")
        if self.backbone.frozen and not self.imagenet:
            raise InputError("a frozen backbone needs ImageNet's weights")
        if not (3 <= len(self.anchors) <= 6 and min(self.anchors) > 0):
            raise InputError(f"anchors must be 3 to 6 positive sizes, got {self.anchors}")
        if not all(1 <= count <= MAX_PROPOSALS for count in self.proposals):
            raise InputError(f"proposals must be from 1 to {MAX_PROPOSALS}, got {self.proposals}")
        require_range(self, 2, 4096, "width", "rois", "box_width", "keypoint_width", "candidates")
        require_range(self, 1, 32, "pyramid_layers", "keypoint_side", "keypoint_layers")
        require_range(self, 0, 1, "min_probability")

    @property
    def finest_stride(self) -> int:
        """The stride of the pyramid's first level, which is the backbone's third-last stage."""
        return STRIDE * 2 ** (self.backbone.stages - 3)

    @property
    def coarsest_stride(self) -> int:
        return self.finest_stride * 2 ** (len(self.anchors) - 1)


@dataclass(frozen=True)
class BaamConfig:
    image_size: tuple[int, int] = (1692, 1355)
    """Width and height. Every image is stretched to this, and its camera with it."""
    rcnn: RcnnConfig = RcnnConfig()
    shape_head: Literal["attention", "regression", "pca", "divided"] = "attention"
    """Attention-guided modelling, or one of the supplement's three other heads."""
    rotation_from: Literal["object", "bca"] = "object"
    nms: Literal["3d", "2d"] = "3d"
    nms_window: tuple[float, float] = (2.0, 1.5)
    """3D NMS drops a car within this distance of a better one, in the camera's x and z."""
    nms_iou: float = 0.5
    """The IoU above which 2D NMS drops a car."""
    max_objects: int = 100
    """How many of the best cars are kept. Training raises it if an image holds more."""
    templates: tuple[int, int, int] = (79, 1352, 2700)
    """The number of the data's template meshes, of their vertices, and of their faces."""
    keypoints_from: float = 2 / 7
    """The fraction of the steps after which the keypoints' loss counts."""
    solids_from: float = 4 / 7
    """The fraction of the steps after which the losses of poses and meshes count."""

    def __post_init__(self) -> None:
        if not all(32 <= side <= 4096 for side in self.image_size):
            raise InputError(f"image_size needs sides from 32 to 4096, got {self.image_size}")
        if not all(0 <= side < math.inf for side in self.nms_window):
            raise InputError(f"nms_window must be finite and not negative, got {self.nms_window}")
        if min(self.templates) < 4:
            raise InputError(f"templates needs three counts of 4 or more, got {self.templates}")
        require_range(self, 0, 1, "nms_iou", "keypoints_from", "solids_from")
        require_range(self, 1, MAX_OBJECTS, "max_objects")

    def with_room_for(self, cars: int) -> Self:
        """Raises each stage's limit on boxes, where it is too low for an image of so many cars."""
        if cars > MAX_OBJECTS:
            raise InputError(
                f"a scene holds at most {MAX_OBJECTS} objects, and an image has {cars}"
            )
        training, testing = (max(x, PROPOSALS_PER_CAR * cars) for x in self.rcnn.proposals)
        candidates = max(self.rcnn.candidates, CANDIDATES_PER_CAR * cars)
        rcnn = replace(self.rcnn, proposals=(training, testing), candidates=candidates)
        return replace(self, rcnn=rcnn, max_objects=max(self.max_objects, cars))

"""Everything that decides a CaDDN's shape and its losses. A weights file carries it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

from torch import Tensor

from diffpillars.errors import InputError, require_range
from diffpillars.models.detector import DetectorConfig
from diffpillars.models.detectors.caddn.lidar import InLidarFrame
from diffpillars.nn.bev_encoder import EncoderConfig
from diffpillars.transforms import KeepFocal, Stretch, Transform


@dataclass(frozen=True, kw_only=True)
class CaDDNConfig(DetectorConfig):
    """The options of CaDDN."""

    release_conventions: ClassVar = {
        "transform": "keep_focal",
        "edge_anchors": True,
        "float32": True,
    }

    encoder: EncoderConfig
    bottoms: tuple[float, ...]
    """Per class, the z of its anchors' bottom faces."""
    matches: tuple[tuple[float, float], ...]
    """Per class, the IoU below which an anchor is background, and that from which it is matched."""
    widths: tuple[int, ...] = (64, 128, 256)
    """The channels of the BEV backbone's stages, own of which halves the map."""
    layers: int = 10
    """The number of convolutions in own stage, after the one that halves the map."""
    merged_width: int = 128
    """The channels that own stage gives to the head's input."""
    norm_momentum: float = 0.01
    candidates: int = 2**20
    """How many of the best anchors enter NMS. The default is more than any preset has."""
    nms_iou: float = 0.01
    transform: Literal["stretch", "keep_focal"] = "stretch"
    """How images are fitted to the network. With keep_focal, as in the release, KITTI's keep their
    size. Others are scaled to KITTI's focal length, up to four times the area of image_size.
    --model.published and --model.no-published set this option and the next two together."""
    edge_anchors: bool = False
    """Lay the anchors out as the release does, with the outermost on the grid's edges."""
    float32: bool = False
    """Keep the weights file, and inference on a GPU, in float32, as imported weights need."""
    frame: Literal["world", "lidar"] = "world"
    """The frame of the grid and the anchors. With lidar, a camera that has no LiDAR mounted like
    KITTI's is given KITTI's."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_per_class("bottoms", "matches")
        if not all(0 <= low <= high <= 1 and high for low, high in self.matches):
            raise InputError(f"matches must be rising pairs of IoUs, got {self.matches}")
        if not all(map(math.isfinite, self.bottoms)):
            raise InputError(f"bottoms must be finite, got {self.bottoms}")
        if not (0 < len(self.widths) <= 8 and min(self.widths) > 0):
            raise InputError(f"widths must be 1 to 8 positive numbers, got {self.widths}")
        if any(cells % 2 ** len(self.widths) for cells in self.encoder.grid.shape[:2]):
            raise InputError(
                f"{len(self.widths)} stages need a grid whose x and y are multiples of "
                f"{2 ** len(self.widths)}, got {self.encoder.grid.shape}"
            )
        require_range(self, 0, 100, "layers")
        require_range(self, 1, 2**20, "merged_width", "candidates")
        require_range(self, 0, 1, "norm_momentum", "nms_iou")

    def input_transform(self) -> Transform:
        """The transform that `transform` names, which also leads into the grid's `frame`."""
        kind = KeepFocal if self.transform == "keep_focal" else Stretch
        width, height = self.image_size
        transform = kind(width=width, height=height)
        return InLidarFrame(transform) if self.frame == "lidar" else transform

    def continuing(self, earlier: Self) -> Self:
        """Takes the conventions, anchors and frame, if either config follows the release."""
        theirs = earlier.encoder
        if not (self.follows_release or earlier.follows_release):
            return self
        if self.encoder.backbone != theirs.backbone:
            return self
        config = self.with_conventions_of(earlier, "max_objects", "candidates")
        config = config.taking_from(earlier, "sizes", "bottoms")
        encoder = replace(self.encoder, deeplab_head=theirs.deeplab_head, sampling=theirs.sampling)
        return replace(config, frame=earlier.frame, encoder=encoder)

    def _per_class_fields(self, boxes: Mapping[str, Tensor]) -> dict[str, Any]:
        """Anchors stand where a class's boxes do. A new class gets the loosest `matches`."""
        known = dict(zip(self.classes, self.matches, strict=True))
        bottoms = (float((own[:, 2] - own[:, 5] / 2).mean()) for own in boxes.values())
        return super()._per_class_fields(boxes) | {
            "bottoms": tuple(round(z, 3) for z in bottoms),
            "matches": tuple(known.get(name, min(self.matches)) for name in boxes),
        }

"""The networks after the lift, and the whole model."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise

from torch import Tensor, nn

import dp_kernels
from diffpillars.datasets.base import DetectionDataset
from diffpillars.models.caddn.anchors import ROTATIONS, Anchors, check_anchor_spacing
from diffpillars.models.caddn.config import CaDDNConfig
from diffpillars.models.caddn.losses import WEIGHTS, anchor_losses, depth_loss
from diffpillars.models.detector import Detector
from diffpillars.nn.bev_encoder import BEVEncoder
from diffpillars.nn.layers import LinearFP32, cat_channels, conv_bn_relu
from diffpillars.structures import Batch, Instances

OBJECT_PRIOR = 0.01


class BEVBackbone(nn.Module):
    """PointPillars' stages, each upsampled to half the grid's size, and concatenated."""

    def __init__(self, config: CaDDNConfig) -> None:
        super().__init__()
        block = partial(conv_bn_relu, eps=1e-3, momentum=config.norm_momentum)
        self.stages = nn.ModuleList(
            nn.Sequential(
                block(nn.Conv2d(inputs, width, 3, 2, 1, bias=False)),
                *(
                    block(nn.Conv2d(width, width, 3, 1, 1, bias=False))
                    for _ in range(config.layers)
                ),
            )
            for inputs, width in pairwise((config.encoder.channels, *config.widths))
        )
        self.upsample = nn.ModuleList(
            block(nn.ConvTranspose2d(width, config.merged_width, 2**i, 2**i, bias=False))
            for i, width in enumerate(config.widths)
        )

    def forward(self, x: Tensor) -> Tensor:
        maps = []
        for stage, upsample in zip(self.stages, self.upsample, strict=True):
            x = stage(x)
            maps.append(upsample(x))
        return cat_channels(maps)


class CaDDN(Detector[CaDDNConfig]):
    schema = CaDDNConfig
    channels_last = saves_float16 = True
    inference_fields = "max_objects", "candidates"
    version_1_names = {"enlarge": "upsample"}  # noqa: RUF012
    version_1_caps = ("max_objects", 32), ("max_objects", 500), ("candidates", 4096)

    def __init__(self, config: CaDDNConfig) -> None:
        super().__init__(config)
        self.encoder, self.backbone = BEVEncoder(config.encoder, spare_bins=1), BEVBackbone(config)
        classes = len(config.classes)
        self.outputs = classes, 7, 2  # of an anchor: class logits, residuals, direction logits
        width = config.merged_width * len(config.widths)
        self.head = LinearFP32(width, ROTATIONS * classes * sum(self.outputs))
        nn.init.normal_(self.head.weight, std=1e-3)
        bias = nn.init.zeros_(self.head.bias).detach().view(-1, sum(self.outputs))
        bias[:, :classes] = math.log(OBJECT_PRIOR / (1 - OBJECT_PRIOR))

    @property
    def needs_depth(self) -> bool:
        return self.config.depth_from == "data"

    def networks(self) -> list[nn.Module]:
        return [self.encoder.backbone, self.backbone]

    def load_imagenet(self) -> None:
        self.config.encoder.backbone.load_imagenet(self.encoder.backbone)

    def check_labels(self, images: Sequence[Instances], dataset: DetectionDataset) -> Iterator[str]:
        objects = Instances.concatenate(images)
        yield from self.config.encoder.check_boxes(objects.boxes)
        yield from super().check_labels(images, dataset)
        yield from check_anchor_spacing(objects, self.config)

    def losses(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        config, objects = self.config, batch.instances
        depth, anchors = config.true_depth(batch), Anchors.of(config, self.device)
        bev, depth_logits = self.encoder(batch.images, batch.projections)
        true = anchors.encode(objects.boxes, objects.labels)
        terms = anchor_losses(*self._per_anchor(bev), true, anchors)
        terms["depth"] = depth_loss(depth_logits, depth, objects.boxes_2d, config.encoder.bins)
        return {name: WEIGHTS[name] * term for name, term in terms.items()}

    def loss_phase(self, progress: float) -> int:
        return 0

    def predict(self, images: Tensor, projections: Tensor) -> Instances:
        """NMS is over all classes together, by the footprints' IoU."""
        config, anchors = self.config, Anchors.of(self.config, self.device)
        logits, residuals, directions = self._per_anchor(self.encoder(images, projections)[0])
        scores, labels = logits.sigmoid().max(dim=-1)
        found = Instances(anchors.decode(residuals, directions.argmax(dim=-1)), labels, scores)
        found = found.gather(scores.topk(min(config.candidates, scores.shape[1])).indices)
        found = found.where(found.scores > config.min_score)
        kept, _ = dp_kernels.batched_nms_bev(
            found.boxes, found.scores, config.nms_iou, config.max_objects
        )
        return found.gather(kept)

    def _per_anchor(self, bev: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        values = self.head(self.backbone(bev).movedim(1, -1))
        return values.reshape(len(bev), -1, sum(self.outputs)).split(self.outputs, dim=-1)

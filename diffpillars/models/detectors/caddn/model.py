"""The networks after the lift, and the whole model."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

import dp_kernels
from diffpillars.datasets.base import DetectionDataset
from diffpillars.models.base import Model, load_matching
from diffpillars.models.detector import Detector
from diffpillars.models.detectors.caddn import lidar
from diffpillars.models.detectors.caddn.anchors import ROTATIONS, Anchors, check_anchor_spacing
from diffpillars.models.detectors.caddn.config import CaDDNConfig
from diffpillars.models.detectors.caddn.losses import WEIGHTS, anchor_losses, depth_loss
from diffpillars.models.detectors.warm_start import copy_entries
from diffpillars.models.ranking import best_indices
from diffpillars.models.setup import RunSetup
from diffpillars.nn.bev_encoder import BEVEncoder
from diffpillars.nn.layers import LinearFP32, cat_channels, conv_bn_relu
from diffpillars.structures import Batch, Instances

OBJECT_PRIOR = 0.01


class BEVBackbone(nn.Module):
    """PointPillars' stages, each upsampled to half the grid's size, and concatenated."""

    def __init__(self, config: CaDDNConfig) -> None:
        super().__init__()
        block = partial(conv_bn_relu, eps=1e-3, momentum=config.norm_momentum)
        self.stages = nn.ModuleList()
        for inputs, width in pairwise((config.encoder.channels, *config.widths)):
            stage = nn.Sequential(block(nn.Conv2d(inputs, width, 3, 2, 1, bias=False)))
            for _ in range(config.layers):
                stage.append(block(nn.Conv2d(width, width, 3, 1, 1, bias=False)))
            self.stages.append(stage)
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
    """CaDDN, which lifts image features to the bird's-eye view and finds boxes by anchors there."""

    schema = CaDDNConfig
    channels_last = True
    inference_fields = "max_objects", "candidates"

    def __init__(self, config: CaDDNConfig) -> None:
        super().__init__(config)
        self.saves_float16 = not config.float32
        self.infers_in_float32 = config.float32
        self.encoder = BEVEncoder(config.encoder, spare_bins=1)
        self.backbone = BEVBackbone(config)
        classes = len(config.classes)
        self.outputs = classes, 7, 2  # of an anchor: class logits, residuals, direction logits
        width = config.merged_width * len(config.widths)
        self.head = LinearFP32(width, ROTATIONS * classes * sum(self.outputs))
        nn.init.normal_(self.head.weight, std=1e-3)
        nn.init.zeros_(self.head.bias)
        bias = self.head.bias.detach().view(-1, sum(self.outputs))
        bias[:, :classes] = math.log(OBJECT_PRIOR / (1 - OBJECT_PRIOR))

    @property
    def needs_depth(self) -> bool:
        return self.config.depth_from == "data"

    def warm_start(self, source: Model[Any]) -> list[str]:
        """Copies the weights. Each shared class keeps its anchors' outputs, and its logit there."""
        tensors = source.state_dict()
        if not isinstance(source, CaDDN) or source.head.in_features != self.head.in_features:
            return load_matching(self, tensors)
        pairs = self.config.class_pairs(source.config)

        own_rows = self._head_rows(list(pairs))
        source_rows = source._head_rows(list(pairs.values()))
        rows = dict(zip(own_rows, source_rows, strict=True))
        for name, own in self.head.state_dict(prefix="head.").items():
            tensors[name] = copy_entries(own, tensors[name], rows)
        return load_matching(self, tensors)

    def networks(self) -> list[nn.Module]:
        return [self.encoder.backbone, self.backbone]

    def load_imagenet(self) -> None:
        self.config.encoder.backbone.load_imagenet(self.encoder.backbone)

    def check_labels(self, images: Sequence[Instances], dataset: DetectionDataset) -> Iterator[str]:
        objects = Instances.concatenate(images)
        yield from self.config.encoder.check_boxes(_in_frame(objects.boxes, self.config, dataset))
        yield from super().check_labels(images, dataset)
        yield from check_anchor_spacing(objects, self.config)

    def losses(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        config = self.config
        objects = batch.instances
        depth = config.true_depth(batch)
        anchors = Anchors.of(config, self.device)
        bev, depth_logits = self.encoder(batch.images, batch.projections)
        true = anchors.encode(objects.boxes, objects.labels)
        terms = anchor_losses(*self._per_anchor(bev), true, anchors)
        terms["depth"] = depth_loss(depth_logits, depth, objects.boxes_2d, config.encoder.bins)
        return {name: WEIGHTS[name] * term for name, term in terms.items()}

    def loss_phase(self, progress: float) -> int:
        return 0

    def predict(
        self, images: Tensor, projections: Tensor, *, min_score: float | None = None
    ) -> Instances:
        """The boxes that NMS keeps.

        NMS is over all classes together, by the footprints' IoU.

        The grid and the boxes are in the frame that `projections` start from.
        """
        config = self.config
        anchors = Anchors.of(self.config, self.device)
        bev, _ = self.encoder(images, projections)
        logits, residuals, directions = self._per_anchor(bev)
        scores, labels = logits.sigmoid().max(dim=-1)
        found = Instances(anchors.decode(residuals, directions.argmax(dim=-1)), labels, scores)
        if config.candidates < found.count:
            found = found.gather(best_indices(scores, config.candidates))
        cut = config.min_score if min_score is None else min_score
        found = found.where(found.scores > cut)
        kept, _ = dp_kernels.batched_nms_bev(
            found.boxes, found.scores, config.nms_iou, config.max_objects
        )
        return found.gather(kept)

    def _config_for_data(self, setup: RunSetup) -> CaDDNConfig:
        """The config for the data. Data in a world unlike KITTI's keeps the grid in that world."""
        config = self.config
        dataset = setup.dataset
        if config.frame == "lidar" and not lidar.is_in_kittis_world(dataset.read(0).camera):
            config = replace(config, frame="world")
        if not setup.classes:
            return config
        boxes = setup.boxes_by_class().items()
        return config.with_classes({name: _in_frame(own, config, dataset) for name, own in boxes})

    def _head_rows(self, labels: list[int]) -> list[int]:
        """The head's outputs for these classes' anchors, without the other classes' logits."""
        classes = len(self.classes)
        per_anchor = sum(self.outputs)
        rows = torch.arange(self.head.out_features).view(classes, ROTATIONS, per_anchor)
        columns = [*labels, *range(classes, per_anchor)]
        return rows[labels][..., columns].flatten().tolist()

    def _per_anchor(self, bev: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each anchor's class logits, residuals and direction logits, as ``[B, A, ...]``."""
        values = self.head(self.backbone(bev).movedim(1, -1))
        return values.reshape(len(bev), -1, sum(self.outputs)).split(self.outputs, dim=-1)


def _in_frame(boxes: Tensor, config: CaDDNConfig, dataset: DetectionDataset) -> Tensor:
    """A data set's boxes in the grid's frame, taking its first image's LiDAR for that of all."""
    return lidar.from_world(boxes, dataset.read(0).camera) if config.frame == "lidar" else boxes

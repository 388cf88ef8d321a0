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
from diffpillars.datasets.augment import cropped
from diffpillars.datasets.base import DetectionDataset
from diffpillars.models.base import Model, boxes_by_class
from diffpillars.models.caddn import lidar
from diffpillars.models.caddn.anchors import ROTATIONS, Anchors, check_anchor_spacing
from diffpillars.models.caddn.config import CaDDNConfig
from diffpillars.models.caddn.losses import WEIGHTS, anchor_losses, depth_loss
from diffpillars.models.detector import Detector
from diffpillars.models.ranking import best_indices
from diffpillars.nn.bev_encoder import BEVEncoder
from diffpillars.nn.layers import LinearFP32, cat_channels, conv_bn_relu
from diffpillars.structures import Batch, Camera, Instances, Prediction, Sample, collate
from diffpillars.structures.batch import require_samples
from diffpillars.structures.geometry import KITTI_FOCAL, KITTI_FOCALS

OBJECT_PRIOR = 0.01
MAX_AREA = 4  # of a `published` model's input, in units of its `image_size`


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
    channels_last = True
    inference_fields = "max_objects", "candidates"
    version_1_names = {"enlarge": "upsample"}  # noqa: RUF012
    version_1_caps = ("max_objects", 32), ("max_objects", 500), ("candidates", 4096)

    def __init__(self, config: CaDDNConfig) -> None:
        super().__init__(config)
        self.saves_float16, self.infers_in_float32 = not config.published, config.published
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

    @property
    def mixes_sizes(self) -> bool:
        return self.config.published

    def input_size(self, size: tuple[int, int]) -> tuple[int, int]:
        return self._scaled(size, 1, 1) if self.config.published else super().input_size(size)

    def size_for(self, camera: Camera) -> tuple[int, int]:
        """The depth head is not told the focal length, so a `published` one needs KITTI's."""
        low, high = KITTI_FOCALS
        if not self.config.published or all(low < focal < high for focal in camera.focal):
            return self.input_size(camera.size)
        return self._scaled(camera.size, *(KITTI_FOCAL / focal for focal in camera.focal))

    def config_after(self, earlier: CaDDNConfig) -> CaDDNConfig:
        own, theirs = self.config, earlier.encoder
        if not (own.published or earlier.published) or own.encoder.backbone != theirs.backbone:
            return own
        own = own.with_limits_of(earlier, *self.inference_fields) if earlier.published else own
        return replace(
            own.taking_from(earlier, "sizes", "bottoms"),
            published=earlier.published,
            frame=earlier.frame,
            encoder=replace(
                own.encoder, deeplab_head=theirs.deeplab_head, sampling=theirs.sampling
            ),
        )

    def adapted(self, source: Model[Any]) -> dict[str, Tensor]:
        """Each shared class keeps its anchors' outputs, and its logit in those."""
        tensors = source.state_dict()
        if not isinstance(source, CaDDN) or source.head.in_features != self.head.in_features:
            return tensors
        pairs = self.config.class_pairs(source.config)

        def rows(model: CaDDN, classes: list[int]) -> Tensor:
            count, outputs = len(model.classes), sum(model.outputs)
            table = torch.arange(model.head.out_features).view(count, ROTATIONS, outputs)
            return table[classes][..., [*classes, *range(count, outputs)]].flatten()

        for name, own in self.head.state_dict(prefix="head.").items():
            given = tensors[name][rows(source, [*pairs.values()])]
            tensors[name] = own.index_put((rows(self, [*pairs]),), given.to(own))
        return tensors

    def fit_config(
        self, dataset: DetectionDataset, classes: Sequence[str], imagenet: bool
    ) -> CaDDNConfig:
        """Data in a world unlike KITTI's keeps the grid in that world, where its labels are."""
        config = self.config
        if config.frame == "lidar" and not lidar.is_in_kittis_world(dataset.read(0).camera):
            config = replace(config, frame="world")
        if not classes:
            return config
        boxes = boxes_by_class(dataset, classes).items()
        return config.with_classes({name: _in_frame(own, config, dataset) for name, own in boxes})

    def collate(self, samples: Sequence[Sample]) -> Batch:
        """Its boxes and projections are in the grid's frame. `published` pads to the largest."""
        require_samples(samples)
        if self.config.frame == "lidar":
            samples = [*map(lidar.in_lidar_frame, samples)]
        if not self.config.published:
            return super().collate(samples)
        samples = [sample.resized(self.size_for(sample.camera)) for sample in samples]
        height, width = map(max, zip(*(sample.camera.size for sample in samples), strict=True))
        samples = [cropped(replace(sample, edit=None), 0, 0, width, height) for sample in samples]
        return collate(samples, self.classes, lambda size: size)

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
        """NMS is over all classes together, by the footprints' IoU.

        The grid and the boxes are in the frame that `projections` start from.
        """
        config, anchors = self.config, Anchors.of(self.config, self.device)
        logits, residuals, directions = self._per_anchor(self.encoder(images, projections)[0])
        scores, labels = logits.sigmoid().max(dim=-1)
        found = Instances(anchors.decode(residuals, directions.argmax(dim=-1)), labels, scores)
        if config.candidates < found.count:
            found = found.gather(best_indices(scores, config.candidates))
        found = found.where(found.scores > config.min_score)
        kept, _ = dp_kernels.batched_nms_bev(
            found.boxes, found.scores, config.nms_iou, config.max_objects
        )
        return found.gather(kept)

    def _scaled(self, size: tuple[int, int], across: float, down: float) -> tuple[int, int]:
        height, width = size[0] * down, size[1] * across
        fit = min(1, math.sqrt(MAX_AREA * math.prod(self.config.image_size) / (height * width)))
        return max(round(fit * height), 2), max(round(fit * width), 2)

    def _stacked(
        self, images: Sequence[Tensor], cameras: Sequence[Camera]
    ) -> tuple[Tensor, Tensor]:
        if self.config.frame == "lidar":
            cameras = [*map(lidar.lidar_camera, cameras)]
        return super()._stacked(images, cameras)

    def _predictions(
        self, images: Sequence[Tensor], cameras: Sequence[Camera], **options: Any
    ) -> list[Prediction]:
        found = super()._predictions(images, cameras, **options)
        return [*map(lidar.in_world, found)] if self.config.frame == "lidar" else found

    def _per_anchor(self, bev: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        values = self.head(self.backbone(bev).movedim(1, -1))
        return values.reshape(len(bev), -1, sum(self.outputs)).split(self.outputs, dim=-1)


def _in_frame(boxes: Tensor, config: CaDDNConfig, dataset: DetectionDataset) -> Tensor:
    """A data set's boxes in the grid's frame, taking its first image's LiDAR for that of all."""
    return lidar.from_world(boxes, dataset.read(0).camera) if config.frame == "lidar" else boxes

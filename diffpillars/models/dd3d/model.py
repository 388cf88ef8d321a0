"""DD3D as a `Detector`."""

from typing import Any

import torch
from torch import Tensor, nn

from diffpillars.devices import no_autocast
from diffpillars.models.dd3d import coding
from diffpillars.models.dd3d.assignment import assign, is_assigned, pyramid_locations
from diffpillars.models.dd3d.config import DD3DConfig
from diffpillars.models.dd3d.losses import loss_terms
from diffpillars.models.dd3d.network import FPN, Head, HeadOutputs
from diffpillars.models.dense import DenseDetector, GroundEmbedding, whole_window
from diffpillars.models.ranking import best_indices
from diffpillars.nn.backbones import imagenet_normalize
from diffpillars.structures import Batch, Instances, boxes_2d

MIN_DEPTH_SPREAD = 0.1  # as a share of the mean. At 0, the depth head would get no gradient


class DD3D(DenseDetector[DD3DConfig]):
    schema = DD3DConfig
    inference_fields = "max_objects", "min_score", "candidates", "nms_iou"
    class_layers = "head.class_tower.output.", "head.box_3d_tower.output."
    depth_layers = "head.depth_scales", "head.depth_shifts"
    depth_fields = "depth_means", "depth_stds"
    why_unlearned = (
        "whose 2D boxes hold no location of their own: a larger --model.image-size gives more"
    )

    def __init__(self, config: DD3DConfig) -> None:
        super().__init__(config)
        self.fpn = FPN(config.backbone.widths[1:], config.head_width, len(config.strides))
        self.ground = None if config.ground is None else GroundEmbedding(config, config.head_width)
        self.head = Head(config)

    def networks(self) -> list[nn.Module]:
        return [self.backbone, self.fpn, self.head]

    def depth_settings(self, depths: Tensor, focals: Tensor) -> dict[str, Any]:
        """Every level starts from the mean and the spread of all the depths."""
        scaled = depths * coding.depth_units(focals)
        mean = float(scaled.mean())
        spread = max(float(scaled.std(correction=0)), MIN_DEPTH_SPREAD * mean)
        levels = len(self.config.strides)
        return {
            "depth_means": (round(mean, 3),) * levels,
            "depth_stds": (round(spread, 3),) * levels,
        }

    def has_targets(self, batch: Batch) -> Tensor:
        return is_assigned(assign(batch, self.config), batch.instances.count)

    def losses(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        levels = self._levels(batch.images, batch.projections)
        out = HeadOutputs(*(torch.cat(parts, dim=1) for parts in zip(*levels, strict=True)))
        with no_autocast(self.device):
            return loss_terms(out, batch, self.config)

    def predict(self, images: Tensor, projections: Tensor) -> Instances:
        """`min_score` cuts class × centerness. A score is its root, times the confidence."""
        config, rows = self.config, torch.arange(images.shape[0], device=images.device)[:, None]
        levels = self._levels(images, projections), pyramid_locations(images, config)
        candidates = []
        for out, points in zip(*levels, strict=True):
            scores = (out.logits.sigmoid() * out.centerness.sigmoid()[..., None]).flatten(1)
            index = best_indices(scores, config.candidates)
            scores = scores.gather(1, index)
            at, labels = index // len(self.classes), index % len(self.classes)
            candidates.append(
                (scores, labels, points[at], out.sides[rows, at], out.codes[rows, at, labels])
            )
        scores, labels, points, sides, codes = (
            torch.cat(parts, dim=1) for parts in zip(*candidates, strict=True)
        )
        with no_autocast(self.device):
            groups, confidence = coding.decode(codes, points, labels, projections, config)
        found = Instances(
            groups.boxes(projections),
            labels,
            scores.sqrt() * confidence.sigmoid(),
            boxes_2d.clipped(boxes_2d.from_sides(sides, points), whole_window(images)[:, None]),
        ).where(scores > config.min_score)
        count = min(config.max_objects, found.count)
        return found.gather(
            boxes_2d.nms(found.boxes_2d, found.scores, config.nms_iou, count, found.labels)
        )

    def _levels(self, images: Tensor, projections: Tensor) -> list[HeadOutputs]:
        maps = self.fpn(self.backbone(imagenet_normalize(images))[1:])
        if self.ground:
            strided = zip(maps, self.config.strides, strict=True)
            maps = [self.ground(x, stride, projections) for x, stride in strided]
        return self.head(maps)

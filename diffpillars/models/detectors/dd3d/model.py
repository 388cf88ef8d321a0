"""DD3D as a `Detector`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from diffpillars.models.detectors.dd3d import coding
from diffpillars.models.detectors.dd3d.assignment import assign, is_assigned, pyramid_locations
from diffpillars.models.detectors.dd3d.config import DD3DConfig
from diffpillars.models.detectors.dd3d.losses import loss_terms
from diffpillars.models.detectors.dd3d.network import Head, HeadOutputs, build_fpn
from diffpillars.models.detectors.dense import DenseDetector, GroundEmbedding, whole_window
from diffpillars.models.ranking import best_indices
from diffpillars.nn.backbones import imagenet_normalize
from diffpillars.nn.gather import gather_rows
from diffpillars.runtime.precision import no_autocast
from diffpillars.structures import Batch, Instances, boxes_2d

MIN_DEPTH_SPREAD = 0.1  # as a share of the mean. At 0, the depth head would get no gradient


class _Candidates(NamedTuple):
    """The pairs of a location and a class that enter NMS, as tensors ``[B, K, ...]``."""

    scores: Tensor
    labels: Tensor
    points: Tensor
    sides: Tensor
    codes: Tensor


class DD3D(DenseDetector[DD3DConfig]):
    """DD3D, which predicts a class, a 2D box and a 3D box at every location of a pyramid."""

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
        self.fpn = build_fpn(config)
        self.ground = None if config.ground is None else GroundEmbedding(config, config.head_width)
        self.head = Head(config)

    def networks(self) -> list[nn.Module]:
        return [self.backbone, self.fpn, self.head]

    def depth_settings(self, depths: Tensor, focals: Tensor) -> dict[str, Any]:
        """The mean and the spread of all the depths, from which every level starts."""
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
        out = HeadOutputs(*_joined(levels))
        with no_autocast(self.device):
            return loss_terms(out, batch, self.config)

    def predict(
        self, images: Tensor, projections: Tensor, *, min_score: float | None = None
    ) -> Instances:
        """The boxes that 2D NMS keeps.

        The config's `min_score` cuts class × centerness. A score is its root, times the confidence.
        """
        config = self.config
        outputs = self._levels(images, projections)
        locations = pyramid_locations(images, config)
        levels = [self._candidates(*level) for level in zip(outputs, locations, strict=True)]
        scores, labels, points, sides, codes = _joined(levels)
        with no_autocast(self.device):
            groups, confidence = coding.decode(codes, points, labels, projections, config)
        cut = config.min_score if min_score is None else min_score**2
        found = Instances(
            groups.boxes(projections),
            labels,
            scores.sqrt() * confidence.sigmoid(),
            boxes_2d.clipped(boxes_2d.from_sides(sides, points), whole_window(images)[:, None]),
        ).where(scores > cut)
        count = min(config.max_objects, found.count)
        return found.gather(
            boxes_2d.nms(found.boxes_2d, found.scores, config.nms_iou, count, found.labels)
        )

    def _candidates(self, out: HeadOutputs, points: Tensor) -> _Candidates:
        """The best candidates of a level whose locations are at these pixels."""
        scores = (out.logits.sigmoid() * out.centerness.sigmoid()[..., None]).flatten(1)
        index = best_indices(scores, self.config.candidates)
        location = index // len(self.classes)
        return _Candidates(
            gather_rows(scores, index),
            index % len(self.classes),
            points[location],
            gather_rows(out.sides, location),
            gather_rows(out.codes.flatten(1, 2), index),
        )

    def _levels(self, images: Tensor, projections: Tensor) -> list[HeadOutputs]:
        maps = self.fpn(self.backbone(imagenet_normalize(images))[1:])
        if self.ground:
            strided = zip(maps, self.config.strides, strict=True)
            maps = [self.ground(x, stride, projections) for x, stride in strided]
        return self.head(maps)


def _joined(levels: Sequence[tuple[Tensor, ...]]) -> list[Tensor]:
    """Each field of the levels' tuples, concatenated along the axis of the locations."""
    return [torch.cat(field, dim=1) for field in zip(*levels, strict=True)]

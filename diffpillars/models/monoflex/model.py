"""MonoFlex as a `Detector`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from diffpillars.datasets.augment import cropped
from diffpillars.models.dense import DenseDetector, GroundEmbedding, whole_window
from diffpillars.models.monoflex import border, coding, targets
from diffpillars.models.monoflex.config import MonoFlexConfig
from diffpillars.models.monoflex.framing import Framing, centered_window
from diffpillars.models.monoflex.heads import PEAK_PRIOR, BoxHeads, Head
from diffpillars.models.monoflex.losses import loss_terms
from diffpillars.nn.backbones import STRIDE, imagenet_normalize
from diffpillars.nn.deformable import make_deformable
from diffpillars.nn.dla_up import DLAUp
from diffpillars.nn.heatmaps import top_peaks
from diffpillars.structures import Batch, Instances, Sample, boxes_2d, geometry
from diffpillars.structures.batch import require_samples

KITTI_WIDTH = 1280  # of the input in which a KITTI frame has its own focal length


class MonoFlex(DenseDetector[MonoFlexConfig]):
    schema = MonoFlexConfig
    inference_fields = "max_objects", "min_score", "ensemble", "confidence"
    class_layers = "heatmap.output.", "heatmap.edge.output."
    depth_layers = ("heads.depth.output.",)
    depth_fields = ("usual_depth",)
    why_unlearned = "which are centred behind the camera, or of which the image shows only a sliver"

    def __init__(self, config: MonoFlexConfig) -> None:
        super().__init__(config)
        self.infers_in_float32, widths = config.published, config.backbone.widths
        self.neck = DLAUp(widths, additive=True)
        make_deformable(self.neck)
        self.ground = None if config.ground is None else GroundEmbedding(config, widths[0])
        priors = [PEAK_PRIOR] * len(config.classes)
        self.heatmap = Head(widths[0], config.head_width, priors, fuses=True)
        depth = config.usual_depth * KITTI_WIDTH / config.image_size[0]
        self.heads = BoxHeads(widths[0], config.head_width, 0 if self.ground else -math.log(depth))

    @property
    def mixes_sizes(self) -> bool:
        return self.config.published

    def input_size(self, size: tuple[int, int]) -> tuple[int, int]:
        """A `published` model pads images itself, so only one that does not fit is shrunk."""
        height, width = super().input_size(size)
        if not self.config.published:
            return height, width
        scale = min(1, height / size[0], width / size[1])
        return max(round(scale * size[0]), 1), max(round(scale * size[1]), 1)

    def depth_settings(self, depths: Tensor, focals: Tensor) -> dict[str, Any]:
        """The median of the depths at which a camera with KITTI's view would see them as large."""
        kitti_focal = geometry.KITTI_FOCAL * self.config.image_size[0] / KITTI_WIDTH
        return {"usual_depth": round(float((depths * kitti_focal / focals[:, 1]).median()), 3)}

    def config_after(self, earlier: MonoFlexConfig) -> MonoFlexConfig:
        config = super().config_after(earlier)
        if config.backbone != earlier.backbone:
            return config
        config = config.with_limits_of(earlier, "max_objects") if earlier.published else config
        return replace(config, published=earlier.published)

    def collate(self, samples: Sequence[Sample]) -> Batch:
        if not self.config.published:
            return super().collate(samples)
        require_samples(samples)
        padded, windows, size = [], [], self.config.image_size
        for sample in samples:
            sample = replace(sample, edit=None).resized(self.size_for(sample.camera))
            windows.append(window := centered_window(sample.camera.size, size))
            padded.append(cropped(sample, -window[0], -window[1], *size))
        return super().collate(padded)._replace(windows=torch.tensor(windows).float())

    def networks(self) -> list[nn.Module]:
        return [self.backbone, self.neck]

    def has_targets(self, batch: Batch) -> Tensor:
        return targets.encode(batch, self.config).exists

    def losses(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        true, windows = targets.encode(batch, self.config), targets.windows_of(batch)
        features, ring, heatmap = self._maps(batch.images, batch.projections, windows)
        return loss_terms(heatmap, self.heads(features, ring, true.cells), true, batch, self.config)

    def predict(self, images: Tensor, projections: Tensor) -> Instances:
        """`min_score` cuts the heatmap's peaks, before the depth's confidence scales them."""
        config = self.config
        framing = Framing.of(images, config.image_size) if config.published else None
        if framing:
            windows = framing.windows(images.shape[0])
            images, projections = framing.images(images), framing.projections(projections)
        else:
            windows = whole_window(images)
        features, ring, heatmap = self._maps(images, projections, windows)
        slots, peaks = top_peaks(heatmap, config.max_objects, config.min_score)
        out = self.heads(features, ring, slots.cells)
        boxes, depths = coding.decode(
            out, slots.cells, slots.labels, projections, config, config.ensemble
        )
        _, sigma = depths.fused(config.ensemble)
        confidence = 1 - sigma.clamp(0.01, 1.0) if config.confidence == "linear" else (-sigma).exp()
        outlines = boxes_2d.from_sides(STRIDE * out.box_2d.relu(), STRIDE * slots.cells)
        # As in the release, they end at the input's size, counted from the image's first pixel.
        limits = whole_window(images) + windows[:, :2].repeat(1, 2)
        outlines = boxes_2d.clipped(outlines, limits[:, None])
        outlines = framing.restored(outlines) if framing else outlines
        return Instances(boxes, slots.labels, peaks * confidence, outlines).where(slots.exists)

    def _maps(
        self, images: Tensor, projections: Tensor, windows: Tensor
    ) -> tuple[Tensor, border.Ring, Tensor]:
        """The neck's features, the border's cells, and the logits ``[B, H, W, classes]``."""
        features = self.neck(self.backbone(imagenet_normalize(images)))
        if self.ground:
            features = self.ground(features, STRIDE, projections)
        ring = border.ring(windows, *features.shape[2:])
        return features, ring, self.heatmap(features, ring).unflatten(1, features.shape[2:])

"""MonoFlex as a `Detector`."""

import math
from typing import Any

from torch import Tensor, nn

from diffpillars.models.detectors.dense import DenseDetector, GroundEmbedding, whole_window
from diffpillars.models.detectors.monoflex import border, coding, targets
from diffpillars.models.detectors.monoflex.config import MonoFlexConfig
from diffpillars.models.detectors.monoflex.heads import PEAK_PRIOR, BoxHeads, Head
from diffpillars.models.detectors.monoflex.losses import loss_terms
from diffpillars.nn.backbones import STRIDE, imagenet_normalize
from diffpillars.nn.deformable import make_deformable
from diffpillars.nn.dla_up import DLAUp
from diffpillars.nn.heatmaps import top_peaks
from diffpillars.structures import Batch, Instances, boxes_2d, geometry

KITTI_WIDTH = 1280  # of the input in which a KITTI frame has its own focal length


class MonoFlex(DenseDetector[MonoFlexConfig]):
    """MonoFlex, which reads a box and four depths at each peak of a heatmap."""

    schema = MonoFlexConfig
    inference_fields = "max_objects", "min_score", "ensemble", "confidence"
    class_layers = "heatmap.output.", "heatmap.edge.output."
    depth_layers = ("heads.depth.output.",)
    depth_fields = ("usual_depth",)
    why_unlearned = "which are centred behind the camera, or of which the image shows only a sliver"

    def __init__(self, config: MonoFlexConfig) -> None:
        super().__init__(config)
        self.infers_in_float32 = config.float32
        widths = config.backbone.widths
        self.neck = DLAUp(widths, additive=True)
        make_deformable(self.neck)
        self.ground = None if config.ground is None else GroundEmbedding(config, widths[0])
        priors = [PEAK_PRIOR] * len(config.classes)
        self.heatmap = Head(widths[0], config.head_width, priors, fuses=True)
        depth = config.usual_depth * KITTI_WIDTH / config.image_size[0]
        depth_bias = -math.log(depth) if config.ground is None else 0
        self.heads = BoxHeads(widths[0], config.head_width, depth_bias)

    def depth_settings(self, depths: Tensor, focals: Tensor) -> dict[str, Any]:
        """The median of the depths at which a camera with KITTI's view would see them as large."""
        kitti_focal = geometry.KITTI_FOCAL * self.config.image_size[0] / KITTI_WIDTH
        return {"usual_depth": round(float((depths * kitti_focal / focals[:, 1]).median()), 3)}

    def networks(self) -> list[nn.Module]:
        return [self.backbone, self.neck]

    def has_targets(self, batch: Batch) -> Tensor:
        return targets.encode(batch, self.config).exists

    def losses(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        true = targets.encode(batch, self.config)
        windows = targets.windows_of(batch)
        features, ring, heatmap = self._maps(batch.images, batch.projections, windows)
        return loss_terms(heatmap, self.heads(features, ring, true.cells), true, batch, self.config)

    def predict(
        self, images: Tensor, projections: Tensor, *, min_score: float | None = None
    ) -> Instances:
        """The boxes at the heatmap's peaks.

        The cut applies to the heatmap's peaks, before the depth's confidence scales them.
        """
        config = self.config
        framed = self.input_transform.frame(images, projections)
        images = framed.images
        projections = framed.projections
        windows = targets.windows_of(framed)
        features, ring, heatmap = self._maps(images, projections, windows)
        cut = config.min_score if min_score is None else min_score
        slots, peaks = top_peaks(heatmap, config.max_objects, cut)
        out = self.heads(features, ring, slots.cells)
        boxes, depths = coding.decode(
            out, slots.cells, slots.labels, projections, config, config.ensemble
        )
        _, sigma = depths.fused(config.ensemble)
        confidence = 1 - sigma.clamp(0.01, 1.0) if config.confidence == "linear" else (-sigma).exp()
        found_2d = boxes_2d.from_sides(STRIDE * out.box_2d.relu(), STRIDE * slots.cells)
        # As in the release, they end at the input's size, counted from the image's first pixel.
        limits = whole_window(images) + windows[:, :2].repeat(1, 2)
        found_2d = framed.restore(boxes_2d.clipped(found_2d, limits[:, None]))
        return Instances(boxes, slots.labels, peaks * confidence, found_2d).where(slots.exists)

    def _maps(
        self, images: Tensor, projections: Tensor, windows: Tensor
    ) -> tuple[Tensor, border.Ring, Tensor]:
        """The neck's features, the border's cells, and the logits ``[B, H, W, classes]``."""
        features = self.neck(self.backbone(imagenet_normalize(images)))
        if self.ground:
            features = self.ground(features, STRIDE, projections)
        ring = border.ring(windows, *features.shape[2:])
        return features, ring, self.heatmap(features, ring).unflatten(1, features.shape[2:])

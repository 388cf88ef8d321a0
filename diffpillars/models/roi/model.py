"""The skeleton that GUPNet, DEVIANT and DID-M3D share."""

from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from diffpillars.data.samples import Batch, Objects, Views
from diffpillars.errors import InputError
from diffpillars.geometry import Camera, frames
from diffpillars.images import as_image
from diffpillars.models.base import inference
from diffpillars.models.detector import Detector
from diffpillars.models.roi import coding, rois
from diffpillars.models.roi.coding import HEADING_BINS, Code, Slots
from diffpillars.models.roi.config import RoiConfig
from diffpillars.models.roi.depth import Decoupled, DecoupledDepth, Guess, Projected, ProjectedDepth
from diffpillars.models.roi.losses import PREREQUISITES, TaskWeights, heatmap_loss
from diffpillars.nn.backbones import standardized
from diffpillars.nn.dla_up import DLAUp
from diffpillars.nn.layers import Precise, dense_head
from diffpillars.nn.losses import mean_over


class Maps(NamedTuple):
    features: Tensor
    coarse: Tensor
    heatmap: Tensor  # [B, H, W, classes], as logits
    offset_2d: Tensor  # [B, H, W, 2]
    size_2d: Tensor


class Reading(NamedTuple):
    """What the heads say of each slot, as ``[B, N, ...]``."""

    rois: rois.Rois
    offset_2d: Tensor
    size_2d: Tensor
    offset_3d: Tensor
    size_3d: Tensor
    height: Guess
    bins: Tensor
    residuals: Tensor
    depth: Projected | Decoupled


class RoiDetector(Detector[RoiConfig]):
    schema = RoiConfig
    former_caps = ("max_objects", 16), ("max_objects", 50)

    def __init__(self, config: RoiConfig) -> None:
        super().__init__(config)
        classes, widths, width = len(config.classes), config.backbone.widths, config.head_width
        self.backbone, self.neck = config.backbone.build(), DLAUp(widths)
        self.heatmap, self.offset_2d, self.size_2d = (
            dense_head(widths[0], width, outputs, nn.ReLU(), bias)
            for outputs, bias in ((classes, config.peak_prior), (2, 0), (2, 0))
        )
        channels = widths[0] + 2 + classes
        self.offset_3d, self.size_3d, self.heading = (
            nn.Sequential(rois.pooling(channels, config), Precise(width, outputs))
            for outputs in (2, 4, 2 * HEADING_BINS)
        )
        is_projected = config.depth_head == "projected"
        self.depth = (ProjectedDepth if is_projected else DecoupledDepth)(channels, config)
        self.task_weights = TaskWeights(config.task_periods) if config.task_periods else None

    @property
    def needs_depth(self) -> bool:
        return self.config.depth_head == "decoupled" and self.config.depth_from == "data"

    def networks(self) -> list[nn.Module]:
        return [self.backbone, self.neck]

    def load_imagenet(self) -> None:
        self.config.backbone.load_imagenet(self.backbone)

    def losses(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        """The RoIs are the predicted 2D boxes at the true cells, with the true classes."""
        views = batch.inputs
        slots, true = coding.encode(views, self.config)
        maps, exists = self._maps(views.images), slots.exists
        read = self._read(maps, slots, views.projections)

        terms = {
            name: mean_over((getattr(read, name) - getattr(true, name)).abs(), exists)
            for name in ("offset_2d", "size_2d", "offset_3d", "size_3d")
        }
        peaks = coding.heatmap(slots, true.size_2d, maps.heatmap.shape)
        terms["heatmap"] = heatmap_loss(maps.heatmap, peaks)
        wrong = F.cross_entropy(read.bins.mT, true.bin, reduction="none")
        residual = read.residuals.gather(2, true.bin[..., None])[..., 0]
        terms["heading"] = mean_over(wrong + (residual - true.residual).abs(), exists)
        if isinstance(read.depth, Projected):
            plan = mean_over((read.size_3d - true.size_3d)[..., :2].abs(), exists)
            height = true.size_3d[..., 2] + self.config.of_class("sizes", slots.labels)[..., 2]
            terms["size_3d"] = (2 * plan + read.height.loss(height, exists)) / 3
            terms["depth"] = read.depth.center.loss(true.depth, exists)
        else:
            terms["depth"] = self._decoupled_loss(read.depth, views, slots, true)

        values = torch.stack([terms[name] for name in PREREQUISITES])
        if self.task_weights:
            values = values * self.task_weights(values, progress)
        return dict(zip(PREREQUISITES, values, strict=True))

    def loss_phase(self, progress: float) -> tuple[int, ...]:
        return (self.task_weights.period(progress), progress > 0) if self.task_weights else ()

    def predict(self, images: Tensor, projections: Tensor) -> Objects:
        """The heads read `max_objects` RoIs of every image, so a lower limit makes this faster."""
        return self._found(images, projections, trim=False)[0]

    def predict_eagerly(self, images: Tensor, projections: Tensor) -> Objects:
        return self._found(images, projections, trim=True)[0]

    @inference
    def relations(self, image: Tensor | Image.Image | str | Path, camera: Camera) -> Tensor:
        """BCA's scores ``[n, n]`` between the objects of `reconstruct`, as a mean over its heads.

        A row sums to less than 1 if it also attends to candidates that were too uncertain to keep.
        """
        if not self.depth.context:
            raise InputError("this model has no BCA: train it with --bca")
        found, read = self._found(*self.inputs([as_image(image)], [camera]), trim=True)
        objects = self.depth.objects(read.rois)[None]
        scores = self.depth.context.bca.relations(objects, read.rois.slots.counts)[0]
        order = found.scores[0].argsort(descending=True, stable=True)
        order = order[found.labels[0, order] >= 0]
        return scores[order][:, order]

    def _found(self, images: Tensor, projections: Tensor, trim: bool) -> tuple[Objects, Reading]:
        """With `trim`, waits to count the peaks above `min_score`, and reads only those."""
        config, maps = self.config, self._maps(images)
        slots, peaks = coding.strongest(maps.heatmap, config.max_objects, config.min_score)
        if trim:
            count = max(int(slots.counts.max()), 1)
            slots, peaks = slots.first(count), peaks[:, :count]
        read = self._read(maps, slots, projections)
        (depth, confidence), best = read.depth.estimate(), read.bins.argmax(dim=-1)
        residual = read.residuals.gather(2, best[..., None])[..., 0]
        code = Code(
            read.offset_2d, read.size_2d, read.offset_3d, read.size_3d, best, residual, depth
        )
        boxes, scores = coding.decode(slots, code, projections, config), peaks * confidence
        is_kept = slots.exists & (depth > 0)
        if config.depth_head == "projected":  # DID-M3D cuts by the peak alone
            is_kept &= scores > config.min_score
        return Objects(boxes, slots.labels, scores).only(is_kept), read

    def _maps(self, images: Tensor) -> Maps:
        stages = self.backbone(standardized(images))
        features = self.neck(stages)
        heads = self.heatmap, self.offset_2d, self.size_2d
        return Maps(features, stages[-1], *(head(features) for head in heads))

    def _read(self, maps: Maps, slots: Slots, projections: Tensor) -> Reading:
        image = torch.arange(len(slots.cells), device=slots.cells.device)[:, None]
        at = image, slots.cells[..., 1], slots.cells[..., 0]
        offset_2d, size_2d = maps.offset_2d[at], maps.size_2d[at]
        outlines = coding.outlines(slots, offset_2d, size_2d)
        windows = rois.cut(maps.features, slots, outlines, projections, self.config)
        offset_3d, size_3d, heading = (
            head(windows).unflatten(0, slots.labels.shape)
            for head in (self.offset_3d, self.size_3d, self.heading)
        )
        offset_3d = offset_3d + offset_2d.detach()  # a RoI shows where its box is, not its cell
        usual = self.config.of_class("sizes", slots.labels)
        height = Guess(usual[..., 2] + size_3d[..., 2], size_3d[..., 3])
        focal = frames.lens(projections)[0][..., 1]
        cut = rois.Rois(windows, slots, size_2d[..., 1] * coding.STRIDE, focal, maps.coarse)
        bins, residuals = heading.chunk(2, dim=-1)
        depth = self.depth(cut, height)
        return Reading(
            cut, offset_2d, size_2d, offset_3d, size_3d[..., :3], height, bins, residuals, depth
        )

    def _decoupled_loss(self, guess: Decoupled, views: Views, slots: Slots, true: Code) -> Tensor:
        """Sparse depth is averaged over the cells that have one."""
        depth, outlines = self.config.true_depth(views), coding.outlines(slots, *true[:2])
        sums, known = rois.aligned(torch.stack([depth, depth > 0], dim=1), outlines).unbind(2)
        surface, center = sums / known.clamp(min=1e-6), true.depth[..., None, None]
        is_own = (surface > 0) & ((center - surface).abs() < self.config.surface_reach)
        is_own &= slots.exists[..., None, None]
        return (
            guess.visual.loss(surface, is_own)
            + guess.attribute.loss(center - surface, is_own)
            + (guess.visual + guess.attribute).loss(center, slots.exists)
        )

"""The network that GUPNet, DEVIANT and DID-M3D share."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diffpillars.datasets.base import DetectionDataset, count_labels
from diffpillars.errors import InputError
from diffpillars.images import ImageLike, as_image
from diffpillars.models.base import Model, inference
from diffpillars.models.detector import indices_to_check
from diffpillars.models.ground import GroundedDetector
from diffpillars.models.roi import coding, rois
from diffpillars.models.roi.coding import HEADING_BINS, BoxCode
from diffpillars.models.roi.config import RoiConfig
from diffpillars.models.roi.depth import (
    DecoupledDepth,
    DecoupledOutput,
    Estimate,
    ProjectedDepth,
    ProjectedOutput,
)
from diffpillars.models.roi.framing import Framing
from diffpillars.models.roi.losses import PREREQUISITES, TaskWeights
from diffpillars.nn.backbones import imagenet_normalize
from diffpillars.nn.dla_up import DLAUp
from diffpillars.nn.heatmaps import Slots, heatmap_loss, top_peaks
from diffpillars.nn.layers import LinearFP32, dense_head
from diffpillars.nn.losses import masked_mean
from diffpillars.structures import Batch, Camera, Instances, Prediction, Sample, collate, geometry
from diffpillars.structures.batch import require_samples

BCA_OF_WHOLE_ROIS = "depth.context.bca.embed", "depth.restore"  # DID-M3D's read the class too
MAX_SHRINKAGE = 1.5  # beyond this, the releases' bilinear samples would skip pixels


class DenseOutputs(NamedTuple):
    features: Tensor
    coarse: Tensor
    heatmap: Tensor  # [B, H, W, classes], as logits
    offset_2d: Tensor  # [B, H, W, 2]
    size_2d: Tensor


class HeadOutputs(NamedTuple):
    """The heads' outputs for each object, as tensors ``[B, N, ...]``."""

    rois: rois.Rois
    offset_2d: Tensor
    size_2d: Tensor
    offset_3d: Tensor
    size_3d: Tensor
    height: Estimate
    bins: Tensor
    residuals: Tensor
    depth: ProjectedOutput | DecoupledOutput


class RoiDetector(GroundedDetector[RoiConfig]):
    schema = RoiConfig
    channels_last = True
    version_1_names = {  # noqa: RUF012
        "enlarge": "upsample",
        "visual_doubt": "visual_log_variance",
        "attribute_doubt": "attribute_log_variance",
    }
    version_1_caps = ("max_objects", 16), ("max_objects", 50)

    def __init__(self, config: RoiConfig) -> None:
        super().__init__(config)
        self.saves_float16, self.infers_in_float32 = not config.published, config.published
        classes, widths, width = len(config.classes), config.backbone.widths, config.head_width
        self.backbone, self.neck = config.backbone.build(), DLAUp(widths)
        self.heatmap, self.offset_2d, self.size_2d = (
            dense_head(widths[0], width, outputs, nn.ReLU(), bias)
            for outputs, bias in ((classes, config.peak_prior), (2, 0), (2, 0))
        )
        channels = widths[0] + 2 + classes
        self.offset_3d, self.size_3d, self.heading = (
            nn.Sequential(rois.pooled_head(channels, config), LinearFP32(width, outputs))
            for outputs in (2, 4, 2 * HEADING_BINS)
        )
        is_projected = config.depth_head == "projected"
        self.depth = (ProjectedDepth if is_projected else DecoupledDepth)(channels, config)
        self.task_weights = TaskWeights(config.task_periods) if config.task_periods else None

    @property
    def needs_depth(self) -> bool:
        return self.config.depth_head == "decoupled" and self.config.depth_from == "data"

    @property
    def mixes_sizes(self) -> bool:
        return self.config.published

    def input_size(self, size: tuple[int, int]) -> tuple[int, int]:
        """A `published` model frames images itself, so only a large one is shrunk beforehand."""
        if not self.config.published:
            return super().input_size(size)
        width, height = self.config.image_size
        scale = min(1, MAX_SHRINKAGE * height / size[0], MAX_SHRINKAGE * width / size[1])
        return max(round(scale * size[0]), 1), max(round(scale * size[1]), 1)

    def config_after(self, earlier: RoiConfig) -> RoiConfig:
        """Imported weights have learned every task, so they bring their `task_periods` of 0.

        A trained bias head keeps the input that it has learned to read.
        """
        own = self.config
        if (own.backbone, own.depth_head) == (earlier.backbone, earlier.depth_head):
            own = replace(own, ground_gap=earlier.ground_gap)
        if not (own.published or earlier.published) or own.backbone != earlier.backbone:
            return own
        own = own.with_limits_of(earlier, "max_objects") if earlier.published else own
        return replace(
            own.taking_from(earlier, "sizes"),
            published=earlier.published,
            task_periods=earlier.task_periods and own.task_periods,
        )

    def adapted(self, source: Model[Any]) -> dict[str, Tensor]:
        """Each shared class keeps its heatmap, and its channel of the RoIs."""
        tensors, own = source.state_dict(), self.state_dict()
        if not isinstance(source, RoiDetector) or source.classes == self.classes:
            return tensors
        pairs, shared = self.config.class_pairs(source.config), self.config.backbone.widths[0] + 2
        channels = {i: i for i in range(shared)} | {
            shared + i: shared + j for i, j in pairs.items()
        }
        for name in own.keys() & tensors.keys():
            given, new = tensors[name], own[name].clone()
            if name.startswith("heatmap.3") and given.shape[1:] == new.shape[1:]:
                new[[*pairs]], tensors[name] = given[[*pairs.values()]], new
            elif given.shape == (*new.shape[:1], shared + len(source.classes), 3, 3):
                new[:, [*channels]], tensors[name] = given[:, [*channels.values()]], new
            elif self.config.depth_head == "decoupled" and name.startswith(BCA_OF_WHOLE_ROIS):
                del tensors[name]
        return tensors

    def collate(self, samples: Sequence[Sample]) -> Batch:
        if not self.config.published:
            return super().collate(samples)
        require_samples(samples)
        framed, projections, zooms = [], [], []
        for sample in samples:
            sample = sample.resized(self.size_for(sample.camera))
            framing = Framing.of(sample.image[None], self.config.image_size)
            framed.append(framing.sample(sample))
            projections.append(framing.projections(own := sample.camera.projection()[None]))
            zooms.append(framing.zooms(own))
        batch = collate(framed, self.classes, lambda size: size)
        return batch._replace(projections=torch.cat(projections), zooms=torch.cat(zooms))

    def networks(self) -> list[nn.Module]:
        return [self.backbone, self.neck]

    def load_imagenet(self) -> None:
        self.config.backbone.load_imagenet(self.backbone)

    def check_labels(self, images: Sequence[Instances], dataset: DetectionDataset) -> Iterator[str]:
        yield from super().check_labels(images, dataset)
        ignored = [rows.labels[rows.ignore] for rows in images if rows.ignore is not None]
        if not self.config.all_objects and (count := sum(map(len, ignored))):
            labels = (
                f"{count_labels(ignored, self.classes)}, which are marked `ignore`, as those "
                "beyond KITTI's hard difficulty are: --model.all-objects learns them too"
            )
            if count == sum(rows.count for rows in images):
                raise InputError(f"the only labels are {labels}")
            yield f"Not learned: {labels}."
        yield from _check_centers(dataset, indices_to_check(dataset, images))

    def losses(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        """The RoIs are the predicted 2D boxes at the true cells, with the true classes."""
        slots, true = coding.encode(batch, self.config)
        maps, exists = self._dense_heads(batch.images), slots.exists
        out = self._roi_heads(maps, slots, batch.projections, batch.zooms)

        terms = {
            name: masked_mean((getattr(out, name) - getattr(true, name)).abs(), exists)
            for name in ("offset_2d", "size_2d", "offset_3d", "size_3d")
        }
        peaks = coding.heatmap(slots, true.size_2d, maps.heatmap.shape)
        terms["heatmap"] = heatmap_loss(maps.heatmap, peaks)
        wrong = F.cross_entropy(out.bins.mT, true.bin, reduction="none")
        residual = out.residuals.gather(2, true.bin[..., None])[..., 0]
        terms["heading"] = masked_mean(wrong + (residual - true.residual).abs(), exists)
        if isinstance(out.depth, ProjectedOutput):
            plan = masked_mean((out.size_3d - true.size_3d)[..., :2].abs(), exists)
            height = true.size_3d[..., 2] + self.config.per_class("sizes", slots.labels)[..., 2]
            terms["size_3d"] = (2 * plan + out.height.loss(height, exists)) / 3
            terms["depth"] = out.depth.center.loss(true.depth, exists)
        else:
            terms["depth"] = self._decoupled_loss(out.depth, batch, slots, true)

        values = torch.stack([terms[name] for name in PREREQUISITES])
        if self.task_weights:
            values = values * self.task_weights(values, progress)
        return dict(zip(PREREQUISITES, values, strict=True))

    def loss_phase(self, progress: float) -> tuple[int, ...]:
        return (self.task_weights.period(progress), progress > 0) if self.task_weights else ()

    def predict(self, images: Tensor, projections: Tensor) -> Instances:
        """The heads read `max_objects` RoIs of every image, so a lower limit makes this faster."""
        return self._detect(images, projections, trim=False)[0]

    def predict_eagerly(self, images: Tensor, projections: Tensor, **options: Any) -> Instances:
        return self._detect(images, projections, trim=True, **options)[0]

    @inference
    def relations(self, image: ImageLike, camera: Camera) -> Tensor:
        """BCA's scores ``[n, n]`` between the objects of `reconstruct`, as a mean over its heads.

        A row sums to less than 1 if it also attends to candidates that were too uncertain to keep.
        """
        if not self.depth.context:
            raise InputError("this model has no BCA: train it with --bca")
        found, out = self._detect(*self.inputs([as_image(image)], [camera]), trim=True)
        objects = self.depth.objects(out.rois)[None]
        scores = self.depth.context.bca.relations(objects, out.rois.slots.counts)[0]
        order = found.scores[0].argsort(descending=True, stable=True)
        order = order[found.labels[0, order] >= 0]
        return scores[order][:, order].float()

    def draw(self, sample: Sample, prediction: Prediction) -> Tensor:
        """With BCA, the picture also shows its attention between the objects."""
        from diffpillars.viz.boxes import boxes_figure  # matplotlib is slow to import

        relations = self.relations(sample.image, sample.camera) if self.config.bca else None
        return boxes_figure(sample, prediction.scene, self.classes, relations)

    def _detect(
        self, images: Tensor, projections: Tensor, trim: bool
    ) -> tuple[Instances, HeadOutputs]:
        """With `trim`, it waits for the device to count the peaks, and reads only their RoIs."""
        config, framing, zooms = self.config, None, None
        if config.published:
            framing = Framing.of(images, config.image_size)
            images, zooms = framing.images(images), framing.zooms(projections)
            projections = framing.projections(projections)
        maps = self._dense_heads(images)
        slots, peaks = top_peaks(maps.heatmap, config.max_objects, config.min_score)
        if trim:
            count = max(int(slots.counts.max()), 1)
            slots, peaks = slots.first(count), peaks[:, :count]
        out = self._roi_heads(maps, slots, projections, zooms)
        (depth, confidence), best = out.depth.estimate(), out.bins.argmax(dim=-1)
        residual = out.residuals.gather(2, best[..., None])[..., 0]
        code = BoxCode(
            out.offset_2d, out.size_2d, out.offset_3d, out.size_3d, best, residual, depth
        )
        boxes, scores = coding.decode(slots, code, projections, config), peaks * confidence
        found, is_kept = Instances(boxes, slots.labels, scores), slots.exists
        if framing:
            boxes_2d = coding.STRIDE * coding.decode_2d(slots, out.offset_2d, out.size_2d)
            found = replace(found, boxes_2d=framing.restored(boxes_2d))
            is_kept &= (config.per_class("sizes", slots.labels) + out.size_3d >= 0).all(dim=-1)
        else:
            is_kept &= depth > 0
        if config.depth_head == "projected":  # DID-M3D cuts by the peak alone
            is_kept &= scores > config.min_score
        return found.where(is_kept), out

    def _dense_heads(self, images: Tensor) -> DenseOutputs:
        stages = self.backbone(imagenet_normalize(images))
        features = self.neck(stages)
        heads = self.heatmap, self.offset_2d, self.size_2d
        return DenseOutputs(features, stages[-1], *(head(features) for head in heads))

    def _roi_heads(
        self, maps: DenseOutputs, slots: Slots, projections: Tensor, zooms: Tensor | None
    ) -> HeadOutputs:
        image = torch.arange(len(slots.cells), device=slots.cells.device)[:, None]
        at = image, slots.cells[..., 1], slots.cells[..., 0]
        offset_2d, size_2d = maps.offset_2d[at], maps.size_2d[at]
        boxes_2d = coding.decode_2d(slots, offset_2d, size_2d)
        crops = rois.roi_features(maps.features, slots, boxes_2d, projections, self.config)
        offset_3d, size_3d, heading = (
            head(crops).unflatten(0, slots.labels.shape)
            for head in (self.offset_3d, self.size_3d, self.heading)
        )
        if not self.config.published:  # a RoI shows where its box is, not its cell
            offset_3d = offset_3d + offset_2d.detach()
        usual = self.config.per_class("sizes", slots.labels)
        height = Estimate(usual[..., 2] + size_3d[..., 2], size_3d[..., 3])
        focal = geometry.intrinsics(projections)[0][..., 1]
        unit = geometry.KITTI_FOCAL if self.config.published else self.config.image_size[0]
        zooms = focal / unit if zooms is None else zooms[:, None]
        regions = rois.Rois(
            crops, slots, size_2d[..., 1] * coding.STRIDE, focal, zooms, maps.coarse
        )
        bins, residuals = heading.chunk(2, dim=-1)
        config, projected = self.config, height
        if config.ground_gap and config.ground is not None and config.depth_head == "projected":
            projected = Estimate(height.mean.detach(), height.log_variance)
            regions = rois.with_ground_gap(regions, offset_3d, projected.mean, projections, config)
        depth = self.depth(regions, projected)
        return HeadOutputs(
            regions, offset_2d, size_2d, offset_3d, size_3d[..., :3], height, bins, residuals, depth
        )

    def _decoupled_loss(
        self, output: DecoupledOutput, batch: Batch, slots: Slots, true: BoxCode
    ) -> Tensor:
        """DID-M3D's three depth terms. A sparse depth map is averaged over its known pixels."""
        depth, boxes_2d = self.config.true_depth(batch), coding.decode_2d(slots, *true[:2])
        sums, known = rois.roi_crops(torch.stack([depth, depth > 0], dim=1), boxes_2d).unbind(2)
        surface, center = sums / known.clamp(min=1e-6), true.depth[..., None, None]
        is_own = (surface > 0) & ((center - surface).abs() < self.config.surface_reach)
        is_own &= slots.exists[..., None, None]
        return (
            output.visual.loss(surface, is_own)
            + output.attribute.loss(center - surface, is_own)
            + (output.visual + output.attribute).loss(center, slots.exists)
        )


def _check_centers(dataset: DetectionDataset, indices: Sequence[int]) -> Iterator[str]:
    """Yields a warning if boxes are centred outside their images, and so have no heatmap peak."""
    outside = total = 0
    for sample in map(dataset.read, indices):
        u, v, depth = sample.camera.project(sample.instances.boxes[:, :3]).unbind(-1)
        is_inside = (u >= 0) & (u < sample.camera.width) & (v >= 0) & (v < sample.camera.height)
        outside, total = outside + int((~is_inside | (depth <= 0)).sum()), total + len(depth)
    if outside:
        yield (
            f"Not learned: boxes whose centre lies outside the image, which are {outside} of "
            f"{total} in a sample of {len(indices)} images. CaDDN can learn such boxes."
        )

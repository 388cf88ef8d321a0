"""The network that GUPNet, DEVIANT and DID-M3D share."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from diffpillars.datasets.base import DetectionDataset
from diffpillars.errors import InputError
from diffpillars.images import ImageLike, as_image
from diffpillars.models.base import Model, load_matching
from diffpillars.models.detector import indices_to_check
from diffpillars.models.detectors.ground import GroundedDetector
from diffpillars.models.detectors.roi import coding, rois
from diffpillars.models.detectors.roi.coding import HEADING_BINS, BoxCode
from diffpillars.models.detectors.roi.config import RoiConfig
from diffpillars.models.detectors.roi.depth import (
    DecoupledDepth,
    Estimate,
    ProjectedDepth,
)
from diffpillars.models.detectors.roi.labels import check_centers, check_ignored
from diffpillars.models.detectors.roi.losses import loss_terms
from diffpillars.models.detectors.roi.outputs import DenseOutputs, HeadOutputs
from diffpillars.models.detectors.roi.task_weights import PREREQUISITES, TaskWeights
from diffpillars.models.detectors.warm_start import copy_entries
from diffpillars.models.inference import inference
from diffpillars.nn.backbones import STRIDE, imagenet_normalize
from diffpillars.nn.dla_up import DLAUp
from diffpillars.nn.gather import gather_rows
from diffpillars.nn.heatmaps import Slots, top_peaks
from diffpillars.nn.layers import LinearFP32, dense_head
from diffpillars.structures import Batch, Camera, Instances, Prediction, Sample, geometry

BCA_OF_WHOLE_ROIS = "depth.context.bca.embed", "depth.restore"  # DID-M3D's read the class too


class RoiDetector(GroundedDetector[RoiConfig]):
    """GUPNet, DEVIANT or DID-M3D, which read each 3D box from the RoI of a 2D box."""

    schema = RoiConfig
    channels_last = True

    def __init__(self, config: RoiConfig) -> None:
        super().__init__(config)
        self.saves_float16 = not config.float32
        self.infers_in_float32 = config.float32
        classes = len(config.classes)
        widths = config.backbone.widths
        width = config.head_width
        self.backbone = config.backbone.build()
        self.neck = DLAUp(widths)
        self.heatmap = dense_head(widths[0], width, classes, nn.ReLU(), config.peak_prior)
        self.offset_2d = dense_head(widths[0], width, 2, nn.ReLU(), 0)
        self.size_2d = dense_head(widths[0], width, 2, nn.ReLU(), 0)
        channels = widths[0] + 2 + classes  # a RoI's features, coordinate map and class

        def roi_head(outputs: int) -> nn.Module:
            return nn.Sequential(rois.pooled_head(channels, config), LinearFP32(width, outputs))

        self.offset_3d = roi_head(2)
        self.size_3d = roi_head(4)  # and the height's log-variance
        self.heading = roi_head(2 * HEADING_BINS)
        depth_head = ProjectedDepth if config.depth_head == "projected" else DecoupledDepth
        self.depth = depth_head(channels, config)
        self.task_weights = TaskWeights(config.task_periods) if config.task_periods else None

    @property
    def needs_depth(self) -> bool:
        return self.config.depth_head == "decoupled" and self.config.depth_from == "data"

    def warm_start(self, source: Model[Any]) -> list[str]:
        """Copies the weights. Each shared class keeps its heatmap, and its channel of the RoIs."""
        tensors = source.state_dict()
        own = self.state_dict()
        if not isinstance(source, RoiDetector) or source.classes == self.classes:
            return load_matching(self, tensors)
        pairs = self.config.class_pairs(source.config)
        shared = self.config.backbone.widths[0] + 2  # a RoI's channels before those of its class
        channels = {i: i for i in range(shared)}
        channels |= {shared + i: shared + j for i, j in pairs.items()}
        source_channels = shared + len(source.classes)
        for name in own.keys() & tensors.keys():
            given = tensors[name]
            shape = own[name].shape
            if name.startswith("heatmap.3") and given.shape[1:] == shape[1:]:
                tensors[name] = copy_entries(own[name], given, pairs)
            elif given.shape == (*shape[:1], source_channels, 3, 3):  # it reads the RoIs
                tensors[name] = copy_entries(own[name], given, channels, dim=1)
            elif self.config.depth_head == "decoupled" and name.startswith(BCA_OF_WHOLE_ROIS):
                del tensors[name]
        return load_matching(self, tensors)

    def networks(self) -> list[nn.Module]:
        return [self.backbone, self.neck]

    def load_imagenet(self) -> None:
        self.config.backbone.load_imagenet(self.backbone)

    def check_labels(self, images: Sequence[Instances], dataset: DetectionDataset) -> Iterator[str]:
        yield from super().check_labels(images, dataset)
        if not self.config.all_objects:
            yield from check_ignored(images, self.classes)
        yield from check_centers(dataset, indices_to_check(dataset, images))

    def losses(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        """The weighted loss terms.

        The RoIs are the predicted 2D boxes at the true cells, with the true classes.
        """
        slots, true = coding.encode(batch, self.config)
        maps = self._dense_heads(batch.images)
        out = self._roi_heads(maps, slots, batch.projections, batch.extras.get("zooms"))

        terms = loss_terms(maps.heatmap, out, true, batch, self.config)

        values = torch.stack([terms[name] for name in PREREQUISITES])
        if self.task_weights:
            values = values * self.task_weights(values, progress)
        return dict(zip(PREREQUISITES, values, strict=True))

    def loss_phase(self, progress: float) -> tuple[int, ...]:
        return (self.task_weights.period(progress), progress > 0) if self.task_weights else ()

    def predict(
        self, images: Tensor, projections: Tensor, *, min_score: float | None = None
    ) -> Instances:
        """The boxes at the heatmap's peaks.

        The heads read `max_objects` RoIs of every image, so a lower limit makes this faster.
        """
        found, _ = self._detect(images, projections, trim=False, min_score=min_score)
        return found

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

    def _predictions(
        self, images: Tensor, projections: Tensor, cameras: Sequence[Camera], **options: Any
    ) -> list[Prediction]:
        found, _ = self._detect(images, projections, trim=True, **options)
        return self._unbatched(found, cameras)

    def _detect(
        self, images: Tensor, projections: Tensor, trim: bool, min_score: float | None = None
    ) -> tuple[Instances, HeadOutputs]:
        """The boxes, and the heads' outputs that they come from.

        With `trim`, it waits for the device to count the peaks, and reads only their RoIs.
        """
        config = self.config
        framed = self.input_transform.frame(images, projections)
        projections = framed.projections
        maps = self._dense_heads(framed.images)
        cut = config.min_score if min_score is None else min_score
        slots, peaks = top_peaks(maps.heatmap, config.max_objects, cut)
        if trim:
            count = max(int(slots.counts.max()), 1)
            slots = slots.first(count)
            peaks = peaks[:, :count]
        out = self._roi_heads(maps, slots, projections, framed.extras.get("zooms"))
        depth, confidence = out.depth.estimate()
        best = out.bins.argmax(dim=-1)
        residual = gather_rows(out.residuals, best[..., None])[..., 0]
        code = BoxCode(
            out.offset_2d, out.size_2d, out.offset_3d, out.size_3d, best, residual, depth
        )
        boxes = coding.decode(slots, code, projections, config)
        scores = peaks * confidence
        found = Instances(boxes, slots.labels, scores)
        is_kept = slots.exists
        if config.release_coding:
            boxes_2d = STRIDE * coding.decode_2d(slots, out.offset_2d, out.size_2d)
            found = replace(found, boxes_2d=framed.restore(boxes_2d))
            is_kept &= (config.per_class("sizes", slots.labels) + out.size_3d >= 0).all(dim=-1)
        else:
            is_kept &= depth > 0
        if config.depth_head == "projected":  # DID-M3D cuts by the peak alone
            is_kept &= scores > cut
        return found.where(is_kept), out

    def _dense_heads(self, images: Tensor) -> DenseOutputs:
        stages = self.backbone(imagenet_normalize(images))
        features = self.neck(stages)
        return DenseOutputs(
            features,
            stages[-1],
            self.heatmap(features),
            self.offset_2d(features),
            self.size_2d(features),
        )

    def _roi_heads(
        self, maps: DenseOutputs, slots: Slots, projections: Tensor, zooms: Tensor | None
    ) -> HeadOutputs:
        """Runs the RoI heads on the predicted 2D box at each slot's cell."""
        config = self.config
        cells = slots.cells[..., 1] * maps.heatmap.shape[2] + slots.cells[..., 0]
        offset_2d = gather_rows(maps.offset_2d.flatten(1, 2), cells)
        size_2d = gather_rows(maps.size_2d.flatten(1, 2), cells)
        boxes_2d = coding.decode_2d(slots, offset_2d, size_2d)
        crops = rois.roi_features(maps.features, slots, boxes_2d, projections, config)
        offset_3d = self.offset_3d(crops).unflatten(0, cells.shape)
        size_3d = self.size_3d(crops).unflatten(0, cells.shape)
        heading = self.heading(crops).unflatten(0, cells.shape)
        if not config.release_coding:  # a RoI shows where its box is, not its cell
            offset_3d = offset_3d + offset_2d.detach()
        usual = config.per_class("sizes", slots.labels)
        height = Estimate(usual[..., 2] + size_3d[..., 2], size_3d[..., 3])
        focal = geometry.intrinsics(projections)[0][..., 1]
        unit = geometry.KITTI_FOCAL if config.release_coding else config.image_size[0]
        zooms = focal / unit if zooms is None else zooms[:, None]
        regions = rois.Rois(crops, slots, size_2d[..., 1] * STRIDE, focal, zooms, maps.coarse)
        bins, residuals = heading.chunk(2, dim=-1)
        projected = height
        if config.ground_gap and config.ground is not None and config.depth_head == "projected":
            projected = Estimate(height.mean.detach(), height.log_variance)
            regions = rois.with_ground_gap(regions, offset_3d, projected.mean, projections, config)
        depth = self.depth(regions, projected)
        return HeadOutputs(
            regions, offset_2d, size_2d, offset_3d, size_3d[..., :3], height, bins, residuals, depth
        )

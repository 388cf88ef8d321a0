"""The Keypoint R-CNN that gives the 3D heads their boxes, keypoints and features."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.detection.faster_rcnn import TwoMLPHead
from torchvision.models.detection.keypoint_rcnn import KeypointRCNNHeads, KeypointRCNNPredictor

from diffpillars.devices import constant
from diffpillars.geometry.cars import KEYPOINTS, Cars
from diffpillars.models.baam import proposals
from diffpillars.models.baam.config import BaamConfig
from diffpillars.models.baam.proposals import Proposer, centered, picked
from diffpillars.nn.backbones import standardized
from diffpillars.nn.bifpn import BiFPN
from diffpillars.nn.layers import Precise, occupied
from diffpillars.nn.losses import mean_over
from diffpillars.nn.pyramid_pool import pyramid_roi_align

SIDE, OBJECT_IOU, BOX_BETA = 7, 0.5, 0.5
DELTA_UNITS = 0.1, 0.1, 0.2, 0.2


class Sightings(NamedTuple):
    """Image b has the first ``counts[b]`` of N. No gradient reaches outlines and keypoints."""

    counts: Tensor  # [B]
    outlines: Tensor  # [B, N, 4]
    keypoints: Tensor  # [B, N, 66, 3]: u, v and a confidence
    windows: Tensor  # [B, N, C, 7, 7]
    coarse: Tensor  # [B, C, h, w]

    @property
    def exists(self) -> Tensor:
        return occupied(self.counts, self.outlines.shape[1])


class KeypointRcnn(nn.Module):
    def __init__(self, whole: BaamConfig) -> None:
        super().__init__()
        self.config, self.size = (config := whole.rcnn), whole.image_size
        width, levels = config.width, len(config.anchors)
        self.backbone = config.backbone.build()
        self.pyramid = BiFPN(config.backbone.widths[-3:], width, levels, config.pyramid_layers)
        self.proposer = Proposer(config)
        self.box_head = TwoMLPHead(width * SIDE**2, config.box_width)
        classes = whole.templates[0] if config.classify else 1
        self.box_out = Precise(config.box_width, 4 + 1 + classes)  # deltas, background, classes
        nn.init.normal_(self.box_out.weight, std=1e-3)
        self.keypoint_head = nn.Sequential(
            KeypointRCNNHeads(width, [config.keypoint_width] * config.keypoint_layers),
            KeypointRCNNPredictor(config.keypoint_width, KEYPOINTS),
        )

    def learn(self, images: Tensor, true: Cars) -> tuple[Sightings, Cars, dict[str, Tensor]]:
        """The proposals that are cars, each one's truth, and the losses."""
        images, maps = self._maps(images)
        boxes, losses = self.proposer(images, maps, self.size, true.outlines)
        boxes = torch.cat([boxes, true.outlines], dim=1)
        iou, owner = proposals.overlaps(true.outlines, boxes).max(dim=1)
        is_real = centered(boxes)[1].amin(dim=-1) > 0
        index = proposals.sample(iou >= OBJECT_IOU, is_real & (iou < OBJECT_IOU), self.config.rois)
        boxes, is_car = picked(boxes, index), picked(iou, index) >= OBJECT_IOU
        rows, owner = torch.arange(len(boxes), device=boxes.device)[:, None], picked(owner, index)

        pyramid = _pooled_levels(maps)
        deltas, logits = self._boxes(pyramid, boxes)
        classes = (1 + true.ids[rows, owner] * self.config.classify) * is_car
        losses["class"] = mean_over(
            F.cross_entropy(logits.mT, classes, reduction="none"), index >= 0
        )
        units = constant(DELTA_UNITS, boxes.device)
        wanted = proposals.encode(true.outlines[rows, owner], boxes) / units
        errors = F.smooth_l1_loss(deltas, wanted, reduction="none", beta=BOX_BETA).sum(dim=-1)
        losses["box"] = mean_over(errors * is_car, index >= 0)

        counts = is_car.sum(dim=1)
        # The cars come first, and are at most half. A GPU takes that many, as counting would wait.
        cars = slice(max(int(counts.max()) if counts.is_cpu else index.shape[1] // 2, 1))
        boxes = proposals.decode(deltas[:, cars] * units, boxes[:, cars], self.size)
        seen, heatmaps = self._look(pyramid, boxes, counts, maps[-1])
        true = true.at(rows, owner[:, cars])
        losses["keypoints"] = _keypoint_loss(heatmaps, true.keypoints, seen)
        return seen, true, losses

    def forward(self, images: Tensor) -> tuple[Sightings, Tensor, Tensor]:
        """The best pairs of a box and a class, with each one's class and probability."""
        config, (images, maps) = self.config, self._maps(images)
        pyramid, (starts, _) = _pooled_levels(maps), self.proposer(images, maps, self.size)
        deltas, logits = self._boxes(pyramid, starts)
        boxes = proposals.decode(deltas * constant(DELTA_UNITS, starts.device), starts, self.size)
        chances = (logits.softmax(dim=-1)[..., 1:] * (centered(boxes)[1].amin(-1, True) > 0)).mT

        (batch, classes, count), by_class = chances.shape, chances.flatten(0, 1)
        kept = proposals.nms(
            boxes.repeat_interleave(classes, 0), by_class, proposals.NMS_IOU, count
        )
        chances, pairs = (
            picked(by_class, kept).view(batch, -1).topk(min(config.candidates, classes * count))
        )
        counts = (chances > config.min_probability).sum(dim=1)
        chances, pairs = (x[:, : max(int(counts.max()), 1)] for x in (chances, pairs))
        boxes = picked(boxes, kept.view(batch, -1).gather(1, pairs))
        return self._look(pyramid, boxes, counts, maps[-1])[0], pairs // count, chances

    def _maps(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        right, below = (-side % self.config.coarsest_stride for side in self.size)
        images = F.pad(standardized(images), (0, right, 0, below))
        return images, self.pyramid(self.backbone(images)[-3:])

    def _boxes(self, pyramid: list[Tensor], boxes: Tensor) -> tuple[Tensor, Tensor]:
        out = self.box_out(
            self.box_head(pyramid_roi_align(pyramid, self.config.finest_stride, boxes, SIDE))
        )
        out = out.unflatten(0, boxes.shape[:2])
        return out[..., :4], out[..., 4:]

    def _look(
        self,
        pyramid: list[Tensor],
        boxes: Tensor,
        counts: Tensor,
        coarse: Tensor,
    ) -> tuple[Sightings, Tensor]:
        """Also the keypoints' log-probabilities ``[B, N, 66, side, side]``."""
        windows = detail = pyramid_roi_align(pyramid, self.config.finest_stride, boxes, SIDE)
        if self.config.keypoint_side != SIDE:
            detail = pyramid_roi_align(
                pyramid, self.config.finest_stride, boxes, self.config.keypoint_side
            )
        logits = self.keypoint_head(detail).unflatten(0, boxes.shape[:2])
        heatmaps, side = logits.float().flatten(3).log_softmax(dim=-1), logits.shape[-1]
        best, cell = heatmaps.detach().max(dim=-1)
        place = (torch.stack([cell % side, cell // side], dim=-1) + 0.5) / side
        pixels = boxes[:, :, None, :2].lerp(boxes[:, :, None, 2:], place)
        keypoints = torch.cat([pixels, best.exp()[..., None]], dim=-1)
        seen = Sightings(counts, boxes, keypoints, windows.unflatten(0, boxes.shape[:2]), coarse)
        return seen, heatmaps.view(logits.shape)


def _pooled_levels(maps: list[Tensor]) -> list[Tensor]:
    """The levels that RoIAlign reads, converted once to the form that it would make each time."""
    return [x.to(torch.float32, memory_format=torch.contiguous_format) for x in maps[:3]]


def _keypoint_loss(heatmaps: Tensor, true: Tensor, seen: Sightings) -> Tensor:
    """Cross-entropy, for the visible keypoints that lie within their box."""
    side, outlines = heatmaps.shape[-1], seen.outlines[:, :, None]
    place = (true[..., :2] - outlines[..., :2]) / centered(outlines)[1].clamp(min=0.01)
    cells = (place * side).floor().long()
    counted = (true[..., 2] > 0) & ((cells >= 0) & (cells < side)).all(-1) & seen.exists[..., None]
    cell = (cells[..., 1] * side + cells[..., 0]) * counted
    return mean_over(-heatmaps.flatten(3).gather(3, cell[..., None])[..., 0], counted)

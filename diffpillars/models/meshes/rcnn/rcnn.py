"""The Keypoint R-CNN that gives the 3D heads their boxes, keypoints and features."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.detection.faster_rcnn import TwoMLPHead
from torchvision.models.detection.keypoint_rcnn import KeypointRCNNHeads, KeypointRCNNPredictor

from diffpillars.images import Size
from diffpillars.models.meshes.rcnn import rpn
from diffpillars.models.meshes.rcnn.config import MeshDetectorConfig
from diffpillars.models.meshes.rcnn.rpn import RegionProposalNetwork
from diffpillars.nn.backbones import imagenet_normalize
from diffpillars.nn.bifpn import BiFPN
from diffpillars.nn.fpn import FPN
from diffpillars.nn.gather import gather_padded, gather_rows
from diffpillars.nn.layers import LinearFP32, valid_mask
from diffpillars.nn.losses import masked_mean
from diffpillars.nn.pyramid_pool import pyramid_roi_align
from diffpillars.runtime.constants import constant
from diffpillars.structures import Instances
from diffpillars.structures.boxes_2d import center_and_size, nms

SIDE = 7
FG_IOU_THRESH = 0.5
BOX_BETA = 0.5
DELTA_STDS = 0.1, 0.1, 0.2, 0.2


class Detections2D(NamedTuple):
    """The 3D heads' inputs. Image b has ``counts[b]`` of N. Boxes and keypoints are detached."""

    counts: Tensor  # [B]
    boxes_2d: Tensor  # [B, N, 4]
    keypoints: Tensor  # [B, N, K, 3]: u, v and a confidence
    roi_features: Tensor  # [B, N, C, 7, 7]
    coarse: Tensor  # [B, C, h, w]
    heatmaps: Tensor  # [B, N, K, S, S]: the keypoints' logits

    @property
    def exists(self) -> Tensor:
        return valid_mask(self.counts, self.boxes_2d.shape[1])


class KeypointRcnn(nn.Module):
    """A backbone, a pyramid, an RPN, and the RoI heads for boxes and keypoints."""

    def __init__(self, model: MeshDetectorConfig) -> None:
        super().__init__()
        config = model.rcnn
        self.config = config
        self.size = Size.from_option(model.image_size)
        width = config.width
        levels = len(config.anchors)
        self.backbone = config.backbone.build()
        inputs = config.backbone.widths[-config.pooled_levels :]
        self.pyramid = (
            BiFPN(inputs, width, levels, config.pyramid_layers)
            if config.pyramid == "bifpn"
            else FPN(inputs, width, levels)
        )
        self.rpn = RegionProposalNetwork(config)
        self.box_head = TwoMLPHead(width * SIDE**2, config.box_width)
        classes = model.templates[0] if config.classify else 1
        self.box_out = LinearFP32(config.box_width, 4 + 1 + classes)  # deltas, background, classes
        nn.init.normal_(self.box_out.weight, std=1e-3)
        self.keypoint_head = nn.Sequential(
            KeypointRCNNHeads(width, [config.keypoint_width] * config.keypoint_layers),
            KeypointRCNNPredictor(config.keypoint_width, model.keypoints),
        )

    def losses(
        self, images: Tensor, true: Instances
    ) -> tuple[Detections2D, Instances, dict[str, Tensor]]:
        """Returns the sampled proposals that are cars, each one's true car, and the 2D losses."""
        images, maps = self._maps(images)
        boxes, losses = self.rpn(images, maps, self.size, true.boxes_2d)
        boxes = torch.cat([boxes, true.boxes_2d], dim=1)
        iou, matched_idxs = rpn.box_iou(true.boxes_2d, boxes).max(dim=1)
        is_real = _has_area(boxes)
        index = rpn.sample_balanced(
            iou >= FG_IOU_THRESH, is_real & (iou < FG_IOU_THRESH), self.config.rois
        )
        boxes = gather_padded(boxes, index)
        is_car = gather_padded(iou, index) >= FG_IOU_THRESH
        matched_idxs = gather_padded(matched_idxs, index)

        pyramid = self._pooled_levels(maps)
        deltas, logits = self._boxes(pyramid, boxes)
        classes = is_car.long()  # 0 is the background
        if self.config.classify:
            classes = (1 + gather_rows(true.ids, matched_idxs)).where(is_car, 0)
        losses["class"] = masked_mean(
            F.cross_entropy(logits.mT, classes, reduction="none"), index >= 0
        )
        stds = constant(DELTA_STDS, boxes.device)
        target_deltas = rpn.encode(gather_rows(true.boxes_2d, matched_idxs), boxes) / stds
        errors = F.smooth_l1_loss(deltas, target_deltas, reduction="none", beta=BOX_BETA).sum(
            dim=-1
        )
        losses["box"] = masked_mean(errors * is_car, index >= 0)

        counts = is_car.sum(dim=1)
        # The cars come first, and are at most half. A GPU takes that many, as counting would wait.
        most = int(counts.max()) if counts.is_cpu else index.shape[1] // 2
        cars = slice(max(most, 1))
        boxes = rpn.decode(deltas[:, cars] * stds, boxes[:, cars], self.size)
        found, log_probabilities = self._keypoints(pyramid, boxes, counts, maps[-1])
        rows = torch.arange(len(boxes), device=boxes.device)[:, None]
        true = true.select(rows, matched_idxs[:, cars])
        losses["keypoints"] = _keypoint_loss(log_probabilities, true.keypoints, found)
        return found, true, losses

    def forward(
        self, images: Tensor, cut: float | None = None
    ) -> tuple[Detections2D, Tensor, Tensor]:
        """Returns the best detections, with each one's class and probability ``[B, N]``."""
        config = self.config
        images, maps = self._maps(images)
        pyramid = self._pooled_levels(maps)
        proposals, _ = self.rpn(images, maps, self.size)
        deltas, logits = self._boxes(pyramid, proposals)
        boxes = rpn.decode(deltas * constant(DELTA_STDS, proposals.device), proposals, self.size)
        scores = (logits.softmax(dim=-1)[..., 1:] * _has_area(boxes)[..., None]).mT

        batch, classes, count = scores.shape
        by_class = scores.flatten(0, 1)
        kept = nms(boxes.repeat_interleave(classes, 0), by_class, rpn.NMS_IOU, count)
        scores = gather_padded(by_class, kept).view(batch, -1)
        scores, best = scores.topk(min(config.candidates, classes * count))
        counts = (scores > (config.min_probability if cut is None else cut)).sum(dim=1)
        most = max(int(counts.max()), 1)
        best = best[:, :most]
        boxes = gather_padded(boxes, gather_rows(kept.view(batch, -1), best))
        found, _ = self._keypoints(pyramid, boxes, counts, maps[-1])
        return found, best // count, scores[:, :most]

    def _maps(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The images, normalised and padded to the coarsest stride, and the pyramid's maps."""
        right = -self.size.width % self.config.coarsest_stride
        below = -self.size.height % self.config.coarsest_stride
        images = F.pad(imagenet_normalize(images), (0, right, 0, below))
        return images, self.pyramid(self.backbone(images)[-self.config.pooled_levels :])

    def _pooled_levels(self, maps: list[Tensor]) -> list[Tensor]:
        """The levels that RoIAlign reads, in contiguous float32, so that it converts none."""
        levels = maps[: self.config.pooled_levels]
        return [x.to(torch.float32, memory_format=torch.contiguous_format) for x in levels]

    def _boxes(self, pyramid: list[Tensor], boxes: Tensor) -> tuple[Tensor, Tensor]:
        """The box head's deltas ``[B, N, 4]`` and class logits for these proposals."""
        features = pyramid_roi_align(pyramid, self.config.finest_stride, boxes, SIDE)
        out = self.box_out(self.box_head(features)).unflatten(0, boxes.shape[:2])
        return out[..., :4], out[..., 4:]

    def _keypoints(
        self,
        pyramid: list[Tensor],
        boxes: Tensor,
        counts: Tensor,
        coarse: Tensor,
    ) -> tuple[Detections2D, Tensor]:
        """Returns the detections, and the keypoints' log-probabilities ``[B, N, K, S, S]``."""
        roi_features = pyramid_roi_align(pyramid, self.config.finest_stride, boxes, SIDE)
        detail = roi_features
        if self.config.keypoint_side != SIDE:
            detail = pyramid_roi_align(
                pyramid, self.config.finest_stride, boxes, self.config.keypoint_side
            )
        logits = self.keypoint_head(detail).unflatten(0, boxes.shape[:2])
        heatmaps = logits.float().flatten(3).log_softmax(dim=-1).view(logits.shape)
        keypoints = decode_keypoints(heatmaps.detach(), boxes)
        roi_features = roi_features.unflatten(0, boxes.shape[:2])
        return Detections2D(counts, boxes, keypoints, roi_features, coarse, logits), heatmaps


def encode_keypoints(keypoints: Tensor, boxes: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """Each keypoint's heatmap cell ``[B, N, K]``, and whether it is visible and within its box."""
    boxes = boxes[:, :, None]
    relative = (keypoints[..., :2] - boxes[..., :2]) / center_and_size(boxes)[1].clamp(min=0.01)
    cells = (relative * side).floor().long()
    counted = (keypoints[..., 2] > 0) & ((cells >= 0) & (cells < side)).all(-1)
    return (cells[..., 1] * side + cells[..., 0]) * counted, counted


def decode_keypoints(log_probabilities: Tensor, boxes: Tensor) -> Tensor:
    """The keypoints ``[B, N, K, 3]``: the pixel and the probability of each heatmap's peak."""
    best, cell = log_probabilities.flatten(3).max(dim=-1)
    side = log_probabilities.shape[-1]
    relative = (torch.stack([cell % side, cell // side], dim=-1) + 0.5) / side
    pixels = boxes[:, :, None, :2].lerp(boxes[:, :, None, 2:], relative)
    return torch.cat([pixels, best.exp()[..., None]], dim=-1)


def _has_area(boxes: Tensor) -> Tensor:
    """A mask ``[B, N]`` of the boxes that are not padding."""
    _, size = center_and_size(boxes)
    return size.amin(dim=-1) > 0


def _keypoint_loss(log_probabilities: Tensor, true: Tensor, found: Detections2D) -> Tensor:
    """Cross-entropy, for the visible keypoints that lie within their box."""
    cell, counted = encode_keypoints(true, found.boxes_2d, log_probabilities.shape[-1])
    chosen = log_probabilities.flatten(3).gather(3, cell[..., None])[..., 0]
    return masked_mean(-chosen, counted & found.exists[..., None])

"""Faster R-CNN's region proposal network, and the box arithmetic that its RoI heads share.

Boxes are ``[B, N, 4]``: left, top, right and bottom. An empty one is padding.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import RPNHead

import dp_kernels
from diffpillars.images import Size
from diffpillars.models.meshes.rcnn.config import RcnnConfig
from diffpillars.nn.gather import gather_padded, gather_rows
from diffpillars.nn.losses import masked_mean
from diffpillars.structures.boxes_2d import as_footprints, center_and_size, nms

RATIOS = (0.5, 1, 2)
SAMPLED_ANCHORS = 256
BG_IOU_THRESH = 0.3
FG_IOU_THRESH = 0.7
NMS_IOU = 0.7
BBOX_XFORM_CLIP = 4.0  # the largest log of the factor by which a box may outgrow its anchor


def encode(boxes: Tensor, anchors: Tensor) -> Tensor:
    """Faster R-CNN's deltas from anchors to boxes."""
    center, size = center_and_size(boxes)
    anchor_center, anchor_size = center_and_size(anchors)
    size = size.clamp(min=0.01)
    anchor_size = anchor_size.clamp(min=0.01)
    return torch.cat([(center - anchor_center) / anchor_size, (size / anchor_size).log()], dim=-1)


def decode(deltas: Tensor, anchors: Tensor, image_size: Size) -> Tensor:
    """The boxes that `encode` gave these deltas, clipped to the image and without a gradient."""
    height, width = image_size
    anchor_center, anchor_size = center_and_size(anchors)
    deltas = deltas.detach().float().nan_to_num()
    center = anchor_center + deltas[..., :2] * anchor_size
    half_size = deltas[..., 2:].clamp(max=BBOX_XFORM_CLIP).exp() * anchor_size / 2
    corners = torch.stack([center - half_size, center + half_size], dim=-2)
    x = corners[..., 0].clamp(0, width - 1)
    y = corners[..., 1].clamp(0, height - 1)
    return torch.stack([x, y], dim=-1).flatten(-2)


def box_iou(a: Tensor, b: Tensor) -> Tensor:
    """The IoU ``[B, N, M]`` of each pair of 2D boxes."""
    return dp_kernels.box_iou_bev(as_footprints(a), as_footprints(b))


def sample_balanced(is_object: Tensor, is_background: Tensor, count: int) -> Tensor:
    """Random indices ``[B, count]``: up to half objects, then background, then -1."""
    keys = torch.rand_like(is_object, dtype=torch.float32)
    count = min(count, is_object.shape[1])
    best, objects = keys.where(is_object, -1).topk(max(count // 2, 1))
    object_keys = best.where(best < 0, best + 1)  # above any key of the background
    keys = keys.where(is_background, -1).scatter_reduce(1, objects, object_keys, "amax")
    best, index = keys.topk(count)
    return index.where(best >= 0, -1)


class RegionProposalNetwork(nn.Module):
    """Scores and refines the anchors of every level, and keeps the best as proposals."""

    def __init__(self, config: RcnnConfig) -> None:
        super().__init__()
        self.config = config
        self.head = RPNHead(config.width, len(RATIOS))
        with torch.device("cpu"):  # loading builds on the meta device, and these are not loaded
            sizes = tuple((size,) for size in config.anchors)
            self.anchors = AnchorGenerator(sizes, (RATIOS,) * len(sizes))

    def forward(
        self, images: Tensor, maps: list[Tensor], size: Size, true: Tensor | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The proposals in an image of this size, and the losses if there are `true` boxes."""
        shapes = [x[:1, :0].float() for x in maps]  # so the anchors are float32
        (anchors,) = self.anchors(ImageList(images[:1], [images.shape[2:]]), shapes)
        logit_maps, delta_maps = self.head(maps)
        level_logits = [x.movedim(1, -1).flatten(1) for x in logit_maps]
        level_deltas = [x.movedim(1, -1).flatten(1) for x in delta_maps]
        logits = torch.cat(level_logits, 1).float()
        deltas = torch.cat(level_deltas, 1).float().unflatten(1, (-1, 4))

        training_top_n, inference_top_n = self.config.proposals
        top_n = inference_top_n if true is None else training_top_n  # before NMS, and after it
        index, levels = _top_n_per_level(level_logits, top_n)
        boxes = decode(gather_rows(deltas, index), anchors[index], size)
        kept = nms(boxes, gather_rows(logits.detach(), index), NMS_IOU, top_n, levels)
        losses = {} if true is None else _losses(logits, deltas, anchors, true)
        return gather_padded(boxes, kept), losses


def _top_n_per_level(level_logits: Sequence[Tensor], top_n: int) -> tuple[Tensor, Tensor]:
    """Each level's best anchors, as indices ``[B, K]`` among all the anchors, and their levels."""
    indices = []
    levels = []
    offset = 0
    for level, logits in enumerate(level_logits):
        best = logits.detach().topk(min(top_n, logits.shape[1])).indices
        indices.append(best + offset)
        levels.append(torch.full_like(best, level))
        offset += logits.shape[1]
    return torch.cat(indices, 1), torch.cat(levels, 1)


def _losses(logits: Tensor, deltas: Tensor, anchors: Tensor, true: Tensor) -> dict[str, Tensor]:
    iou = box_iou(true, anchors)
    best, matched_idxs = iou.max(dim=1)
    is_nearest = (iou > 0) & (iou >= iou.amax(dim=2, keepdim=True) - 1e-5)
    is_object = (best >= FG_IOU_THRESH) | is_nearest.any(dim=1)
    index = sample_balanced(is_object, (best < BG_IOU_THRESH) & ~is_object, SAMPLED_ANCHORS)
    is_object = gather_padded(is_object, index)
    matched_boxes = gather_padded(true, gather_padded(matched_idxs, index))
    errors = (
        (gather_padded(deltas, index) - encode(matched_boxes, anchors[index])).abs().sum(dim=-1)
    )
    objectness = F.binary_cross_entropy_with_logits(
        gather_padded(logits, index), is_object.float(), reduction="none"
    )
    return {
        "objectness": masked_mean(objectness, index >= 0),
        "proposal": masked_mean(errors * is_object, index >= 0),
    }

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
from diffpillars.models.meshes.rcnn.config import RcnnConfig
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
    start, unit = center_and_size(anchors)
    size = size.clamp(min=0.01)
    unit = unit.clamp(min=0.01)
    return torch.cat([(center - start) / unit, (size / unit).log()], dim=-1)


def decode(deltas: Tensor, anchors: Tensor, size: Sequence[int]) -> Tensor:
    """The inverse of `encode`, clipped to an image of (width, height), without a gradient."""
    start, unit = center_and_size(anchors)
    deltas = deltas.detach().float().nan_to_num()
    center = start + deltas[..., :2] * unit
    half = deltas[..., 2:].clamp(max=BBOX_XFORM_CLIP).exp() * unit / 2
    corners = torch.cat([center - half, center + half], dim=-1).unbind(-1)
    return torch.stack([x.clamp(0, size[i % 2] - 1) for i, x in enumerate(corners)], dim=-1)


def box_iou(a: Tensor, b: Tensor) -> Tensor:
    return dp_kernels.box_iou_bev(as_footprints(a), as_footprints(b))


def gather(values: Tensor, index: Tensor) -> Tensor:
    """``values[b, index[b]]``, and zeros for an index of -1."""
    chosen = values[torch.arange(len(index), device=index.device)[:, None], index]
    return chosen.masked_fill((index < 0)[(..., *[None] * (values.dim() - 2))], 0)


def sample_balanced(is_object: Tensor, is_background: Tensor, count: int) -> Tensor:
    """Random indices ``[B, count]``: up to half objects, then background, then -1."""
    keys = torch.rand_like(is_object, dtype=torch.float32)
    count = min(count, is_object.shape[1])
    best, objects = keys.where(is_object, -1).topk(max(count // 2, 1))
    keys = keys.where(is_background, -1).scatter_reduce(
        1, objects, best.where(best < 0, best + 1), "amax"
    )
    best, index = keys.topk(count)
    return index.where(best >= 0, -1)


class RegionProposalNetwork(nn.Module):
    def __init__(self, config: RcnnConfig) -> None:
        super().__init__()
        self.config = config
        self.head = RPNHead(config.width, len(RATIOS))
        with torch.device("cpu"):  # loading builds on the meta device, and these are not loaded
            sizes = tuple((size,) for size in config.anchors)
            self.anchors = AnchorGenerator(sizes, (RATIOS,) * len(sizes))

    def forward(
        self, images: Tensor, maps: list[Tensor], size: Sequence[int], true: Tensor | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Proposals within (width, height), and the losses if there are `true` boxes."""
        shapes = [x[:1, :0].float() for x in maps]  # so the anchors are float32
        (anchors,) = self.anchors(ImageList(images[:1], [images.shape[2:]]), shapes)
        levels, shifts = ([x.movedim(1, -1).flatten(1) for x in part] for part in self.head(maps))
        logits = torch.cat(levels, 1).float()
        deltas = torch.cat(shifts, 1).float().unflatten(1, (-1, 4))

        count = self.config.proposals[true is None]
        first = 0
        best = []
        for level in levels:
            best.append(level.detach().topk(min(count, level.shape[1])).indices + first)
            first += level.shape[1]
        index = torch.cat(best, 1)
        level = torch.cat([0 * x + i for i, x in enumerate(best)], 1)
        boxes = decode(gather(deltas, index), anchors[index], size)
        proposals = gather(
            boxes, nms(boxes, logits.detach().gather(1, index), NMS_IOU, count, level)
        )
        return proposals, {} if true is None else _losses(logits, deltas, anchors, true)


def _losses(logits: Tensor, deltas: Tensor, anchors: Tensor, true: Tensor) -> dict[str, Tensor]:
    iou = box_iou(true, anchors)
    best, matched_idxs = iou.max(dim=1)
    is_nearest = (iou > 0) & (iou >= iou.amax(dim=2, keepdim=True) - 1e-5)
    is_object = (best >= FG_IOU_THRESH) | is_nearest.any(dim=1)
    index = sample_balanced(is_object, (best < BG_IOU_THRESH) & ~is_object, SAMPLED_ANCHORS)
    is_object = gather(is_object, index)
    wanted = gather(true, gather(matched_idxs, index))
    errors = (gather(deltas, index) - encode(wanted, anchors[index])).abs().sum(dim=-1)
    wrong = F.binary_cross_entropy_with_logits(
        gather(logits, index), is_object.float(), reduction="none"
    )
    return {
        "objectness": masked_mean(wrong, index >= 0),
        "proposal": masked_mean(errors * is_object, index >= 0),
    }

"""RoIAlign over a feature pyramid, where a box's size chooses its level (Lin et al., CVPR 2017)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.ops import roi_align

CANONICAL_SIZE = 224
CANONICAL_STRIDE = 16  # a box of this size is read at this stride
SAMPLES = 2  # along each side of a cell


def pyramid_roi_align(maps: Sequence[Tensor], stride: int, boxes: Tensor, side: int) -> Tensor:
    """The RoIs ``[B·N, C, side, side]`` of torchvision's `MultiScaleRoIAlign`, with no wait.

    Args:
        maps: each ``[B, C, h, w]``. The first has this `stride`, and each other twice the last's.
        boxes: ``[B, N, 4]``, as left, top, right and bottom in the image's pixels.
    """
    image = torch.arange(len(boxes), device=boxes.device)[:, None, None].expand_as(boxes[..., :1])
    rois = torch.cat([image, boxes], dim=-1).flatten(0, 1)
    sizes = ((rois[:, 3] - rois[:, 1]) * (rois[:, 4] - rois[:, 2])).sqrt()
    levels = (math.log2(CANONICAL_STRIDE) + (sizes / CANONICAL_SIZE).log2() + 1e-6).floor()
    levels = (levels - math.log2(stride)).clamp(0, len(maps) - 1)

    def pooled(level: int, rois: Tensor) -> Tensor:
        return roi_align(maps[level], rois, side, 1 / (stride * 2**level), SAMPLES)

    if not boxes.is_cpu:  # sorting the boxes by level would wait, so every level reads them all
        windows = pooled(0, rois)
        for level in range(1, len(maps)):
            windows = pooled(level, rois).where(levels[:, None, None, None] == level, windows)
        return windows
    windows = maps[0].new_zeros(len(rois), maps[0].shape[1], side, side)
    for level in range(len(maps)):
        (own,) = (levels == level).nonzero(as_tuple=True)
        windows[own] = pooled(level, rois[own])
    return windows

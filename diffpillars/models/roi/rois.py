"""Each object's 7 × 7 window of the features, and the heads that read it."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import roi_align

from diffpillars.geometry import frames
from diffpillars.models.roi.coding import Slots
from diffpillars.nn.backbones import STRIDE
from diffpillars.nn.layers import normalized

SIDE = 7


class Rois(NamedTuple):
    """What a depth head may read."""

    windows: Tensor  # [B·N, channels, 7, 7]
    slots: Slots
    heights: Tensor  # [B, N]: of the 2D boxes, in pixels
    focal: Tensor  # [B, 1]: the vertical focal length, in pixels
    coarse: Tensor  # the backbone's last map


def aligned(maps: Tensor, outlines: Tensor) -> Tensor:
    """``[B, N, C, 7, 7]`` in float32, from outlines ``[B, N, 4]`` in cells, held constant."""
    reach = 2 * max(maps.shape[2:])  # a window's cost grows with its area, so wild ones are cut
    outlines = outlines.detach().nan_to_num().clamp(-reach, reach)
    image = torch.arange(len(maps), device=maps.device)[:, None, None].expand_as(outlines[..., :1])
    windows = roi_align(maps.float(), torch.cat([image, outlines], dim=-1).flatten(0, 1), SIDE)
    return windows.unflatten(0, outlines.shape[:2])


def cut(
    features: Tensor, slots: Slots, outlines: Tensor, projections: Tensor, classes: int
) -> Tensor:
    """``[B·N, C + 2 + classes, 7, 7]``: the features, x and y at depth 1, and the class."""
    focal, principal = frames.lens(projections)
    first, last = ((corner * STRIDE - principal) / focal for corner in outlines.chunk(2, dim=-1))
    steps = torch.linspace(0, 1, SIDE, device=features.device)
    x, y = first[..., None].lerp(last[..., None], steps).unbind(-2)
    parts = [
        aligned(features, outlines).movedim(2, -1),
        torch.stack(torch.broadcast_tensors(x[..., None, :], y[..., None]), dim=-1),
        F.one_hot(slots.labels, classes)[:, :, None, None].expand(-1, -1, SIDE, SIDE, -1),
    ]
    windows = torch.cat(parts, dim=-1).flatten(0, 1)

    # Empty slots repeat the batch's objects. So BatchNorm sees objects alone, and sizes stay fixed.
    exists, own = slots.exists.flatten(), torch.arange(len(windows), device=features.device)
    objects = exists.byte().argsort(descending=True, stable=True)
    repeats = objects[(~exists).cumsum(0) % exists.sum().clamp(min=1)]
    return windows[own.where(exists, repeats)].movedim(-1, 1)


def pooling(channels: int, width: int) -> nn.Sequential:
    """From windows to ``[B·N, width]``."""
    conv = nn.Conv2d(channels, width, 3, padding=1, bias=False)
    return nn.Sequential(*normalized(conv), nn.AdaptiveAvgPool2d(1), nn.Flatten())

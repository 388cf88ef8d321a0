"""Each object's 7 × 7 window of the features, and the heads that read it."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import roi_align

from diffpillars.geometry import frames
from diffpillars.models.roi.coding import Slots
from diffpillars.models.roi.config import RoiConfig
from diffpillars.nn.backbones import STRIDE
from diffpillars.nn.layers import normalized

SIDE = 7
NEARNESS_GAIN = 10  # so that it varies about as much as a feature does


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


def _places(outlines: Tensor, projections: Tensor, config: RoiConfig) -> Tensor:
    """``[B, N, 7, 7, 2]``: x and y at depth 1. For a level camera, y is the ground's nearness."""
    first, last = (STRIDE * outlines.detach()[..., None]).chunk(2, dim=2)
    u, v = first.lerp(last, torch.linspace(0, 1, SIDE, device=outlines.device)).unbind(2)
    pixels = torch.stack(torch.broadcast_tensors(u[..., None, :], v[..., None]), dim=-1)
    focal, principal = frames.lens(projections)
    places = (pixels.flatten(1, 3) - principal) / focal
    if config.ground is not None:
        eye, rays = frames.rays_through(pixels.flatten(1, 3), projections)
        nearness = (
            config.usual_depth * -rays[..., 2] / (eye[..., 2] - config.ground).clamp(min=1e-3)
        )
        places[..., 1] = NEARNESS_GAIN * (nearness - 1)
    return places.view(pixels.shape)


def cut(
    features: Tensor, slots: Slots, outlines: Tensor, projections: Tensor, config: RoiConfig
) -> Tensor:
    """``[B·N, C + 2 + classes, 7, 7]``: the features, the `_places`, and the class."""
    classes = F.one_hot(slots.labels, len(config.classes))
    parts = [
        aligned(features, outlines).movedim(2, -1),
        _places(outlines, projections, config),
        classes[:, :, None, None].expand(-1, -1, SIDE, SIDE, -1),
    ]
    windows = torch.cat(parts, dim=-1).flatten(0, 1)

    # Empty slots repeat the batch's objects. So BatchNorm sees objects alone, and sizes stay fixed.
    exists, own = slots.exists.flatten(), torch.arange(len(windows), device=features.device)
    objects = exists.byte().argsort(descending=True, stable=True)
    repeats = objects[(~exists).cumsum(0) % exists.sum().clamp(min=1)]
    return windows[own.where(exists, repeats)].movedim(-1, 1)


def pooling(channels: int, config: RoiConfig) -> nn.Sequential:
    """From windows to ``[B·N, head_width]``."""
    conv = nn.Conv2d(channels, config.head_width, 3, padding=1, bias=not config.head_norm)
    layers = normalized(conv) if config.head_norm else (conv, nn.ReLU())
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())

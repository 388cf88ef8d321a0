"""Each object's 7 × 7 RoI features, and the heads that read them."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diffpillars.models.detector import MAX_BASELINE
from diffpillars.models.detectors.roi.config import RoiConfig
from diffpillars.nn.backbones import STRIDE
from diffpillars.nn.heatmaps import Slots
from diffpillars.nn.layers import conv_bn_relu
from diffpillars.runtime.constants import constant
from diffpillars.structures import geometry

SIDE = 7
INVERSE_DEPTH_GAIN = 10  # so that it varies about as much as a feature does
LOG_GAP_GAIN = 3
GAP_LIMITS = (0.1, 20.0)  # metres
KITTI_BASELINE = -0.062, 0.0  # metres


class Rois(NamedTuple):
    """What a depth head may read."""

    features: Tensor  # [B·N, channels, 7, 7]
    slots: Slots
    heights: Tensor  # [B, N]: of the 2D boxes, in pixels
    focal: Tensor  # [B, 1]: the vertical focal length, in pixels
    zooms: Tensor  # [B, 1]: what DID-M3D multiplies its visual depth by
    coarse: Tensor  # the backbone's last map

    @property
    def depth_per_metre(self) -> Tensor:
        """The depth ``[B, N]`` at which an upright metre is as tall as each 2D box."""
        return self.focal / self.heights.clamp(min=1)


def roi_crops(maps: Tensor, boxes_2d: Tensor) -> Tensor:
    """The RoIAlign ``[B, N, C, 7, 7]``, in float32, of 2D boxes in cells, which get no gradient."""
    from torchvision.ops import roi_align  # slow to import

    reach = 2 * max(maps.shape[2:])  # RoIAlign's cost grows with a box's area, so huge ones are cut
    boxes_2d = boxes_2d.detach().nan_to_num().clamp(-reach, reach)
    image = torch.arange(len(maps), device=maps.device)[:, None, None].expand_as(boxes_2d[..., :1])
    rois = torch.cat([image, boxes_2d], dim=-1).flatten(0, 1)
    crops = roi_align(maps.float(), rois, SIDE, sampling_ratio=0)  # as many samples as cells
    return crops.unflatten(0, boxes_2d.shape[:2])


def _baseline(projections: Tensor) -> Tensor:
    """The camera's x and y ``[B, 1, 2]`` from KITTI's reference camera, at the world's origin.

    A camera in any other world gets KITTI's usual values.
    """
    focal, principal = geometry.intrinsics(projections)
    origin, depth = projections[:, None, :, 3].float().split([2, 1], dim=-1)
    offset = (principal * depth - origin) / focal
    is_kitti = torch.cat([offset, depth], dim=-1).abs().amax(dim=-1, keepdim=True) < MAX_BASELINE
    return offset.where(is_kitti, constant(KITTI_BASELINE, offset.device))


def _coordinate_map(boxes_2d: Tensor, projections: Tensor, config: RoiConfig) -> Tensor:
    """GUPNet's coordinate map ``[B, N, 7, 7, 2]``, which is each cell's x and y at depth 1."""
    first, last = (STRIDE * boxes_2d.detach()[..., None]).chunk(2, dim=2)
    u, v = first.lerp(last, torch.linspace(0, 1, SIDE, device=boxes_2d.device)).unbind(2)
    pixels = torch.stack(torch.broadcast_tensors(u[..., None, :], v[..., None]), dim=-1)
    focal, principal = geometry.intrinsics(projections)
    coordinates = (pixels.flatten(1, 3) - principal) / focal
    if config.release_coding:
        coordinates = coordinates + _baseline(projections)
    if config.ground is not None:
        inverse_depth = geometry.inverse_depth_at(config.ground, pixels.flatten(1, 3), projections)
        coordinates[..., 1] = INVERSE_DEPTH_GAIN * (config.usual_depth * inverse_depth - 1)
    return coordinates.view(pixels.shape)


def roi_features(
    features: Tensor, slots: Slots, boxes_2d: Tensor, projections: Tensor, config: RoiConfig
) -> Tensor:
    """The RoIs ``[B·N, C + 2 + classes, 7, 7]``: features, `_coordinate_map`, and the class."""
    classes = F.one_hot(slots.labels, len(config.classes))
    parts = [
        roi_crops(features, boxes_2d).movedim(2, -1),
        _coordinate_map(boxes_2d, projections, config),
        classes[:, :, None, None].expand(-1, -1, SIDE, SIDE, -1),
    ]
    return _filled(torch.cat(parts, dim=-1), slots).movedim(-1, 1)


def with_ground_gap(
    rois: Rois, offset_3d: Tensor, height_3d: Tensor, projections: Tensor, config: RoiConfig
) -> Rois:
    """The RoIs for GUPNet's bias head, with the ground gap in place of the coordinate map's y.

    The gap runs from the projected depth to the depth at which the predicted box would stand on the
    ground. The head reads its logarithm, since it predicts the logarithm of the bias. The bias then
    cancels any change in the projected depth, so the gap and the 2D heights pass no gradient.
    """
    assert config.ground is not None
    centers = (rois.slots.cells + offset_3d) * STRIDE
    inverse_depth = geometry.inverse_depth_at(config.ground + height_3d / 2, centers, projections)
    gap = 1 / inverse_depth.clamp(min=1e-6) - rois.depth_per_metre * height_3d
    log_gap = _filled(gap.detach().clamp(*GAP_LIMITS).log(), rois.slots)
    features = rois.features.clone()
    features[:, -len(config.classes) - 1] = LOG_GAP_GAIN * log_gap[:, None, None]
    return rois._replace(features=features, heights=rois.heights.detach())


def _filled(values: Tensor, slots: Slots) -> Tensor:
    """Flattens ``[B, N, ...]`` to ``[B·N, ...]``, and fills empty slots with the batch's objects.

    BatchNorm then sees objects alone, and sizes stay fixed.
    """
    exists = slots.exists.flatten()
    index = torch.arange(exists.shape[0], device=exists.device)
    objects = index.where(exists, index + len(index)).argsort()  # ONNX has no stable sort
    repeats = objects[(~exists).long().cumsum(0) % exists.long().sum().clamp(min=1)]
    return values.flatten(0, 1)[index.where(exists, repeats)]


def pooled_head(channels: int, config: RoiConfig) -> nn.Sequential:
    """A convolution and an average over each RoI, which gives ``[B·N, head_width]``."""
    conv = nn.Conv2d(channels, config.head_width, 3, padding=1, bias=not config.head_norm)
    layers = conv_bn_relu(conv) if config.head_norm else (conv, nn.ReLU())
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())

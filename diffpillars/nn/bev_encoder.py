"""CaDDN's feature extractor: image features, weighted by depth, lifted to the bird's-eye view."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import dp_kernels
from diffpillars.errors import InputError, require_range
from diffpillars.nn.backbones import STRIDE, BackboneConfig, imagenet_normalize
from diffpillars.nn.layers import cat_channels, conv_bn_relu

THREE_STAGES = BackboneConfig("resnet18", stages=3)
KITTI_DEPTH_OFFSET = 0.003  # P2[2, 3], which CaDDN's release takes off each depth


@dataclass(frozen=True)
class EncoderConfig:
    """The options of a `BEVEncoder`."""

    grid: dp_kernels.VoxelGrid
    bins: dp_kernels.DepthBins
    channels: int = 64
    aspp_width: int = 256
    aspp_rates: tuple[int, ...] = (2, 4, 6)
    """The dilations of the depth head, which is DeepLabv3's ASPP."""
    backbone: BackboneConfig = THREE_STAGES
    lifted_stages: int = 3
    """How many of the backbone's first stages are summed into the features that are lifted."""
    deeplab_head: bool = False
    """The depth head also has DeepLabv3's dropout, last 3 x 3 layer and pooled BatchNorm."""
    sampling: Literal["strided", "2021", "aligned"] = "strided"
    """Where the lift reads a pixel. strided is its true place. 2021 and aligned are those of
    CaDDN's release, before and after it set align_corners. Weights need what they trained with."""

    def __post_init__(self) -> None:
        require_range(self, 1, 4096, "channels", "aspp_width")
        require_range(self, 1, self.backbone.stages, "lifted_stages")
        if min(self.aspp_rates, default=1) < 1:
            raise InputError(f"aspp_rates must be positive, got {self.aspp_rates}")
        if max(self.grid.shape) > 1024:
            raise InputError(f"the grid may have 1024 cells a side at most, got {self.grid.shape}")

    def check_boxes(self, boxes: Tensor) -> Iterator[str]:
        """Yields a warning if some of the boxes lie outside the grid. Raises if most do."""
        lower = self.grid.lower[:2]
        upper = self.grid.upper[:2]
        centers = boxes[:, :2]
        is_inside = (centers >= centers.new_tensor(lower)) & (centers <= centers.new_tensor(upper))
        outside = int((~is_inside.all(dim=1)).sum())
        message = (
            f"{outside} of {len(boxes)} boxes lie outside the grid, from {lower} to {upper}, "
            "and cannot be learned: see --model.encoder.grid.lower and .upper"
        )
        if 2 * outside > len(boxes):
            raise InputError(message)
        if outside:
            yield message


class _PooledNorm(nn.BatchNorm2d):
    """BatchNorm of one value an image. A batch of one has no spread, so it uses the running one."""

    def forward(self, x: Tensor) -> Tensor:
        if self.training and len(x) == 1:
            return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias)
        return super().forward(x)


class ASPP(nn.Module):
    """DeepLabv3's pyramid, and the layers that follow it."""

    def __init__(self, inputs: int, outputs: int, config: EncoderConfig) -> None:
        super().__init__()
        width = config.aspp_width
        rates = config.aspp_rates
        is_deeplab = config.deeplab_head
        convs = [nn.Conv2d(inputs, width, 3, padding=r, dilation=r, bias=False) for r in rates]
        convs.append(nn.Conv2d(inputs, width, 1, bias=False))
        self.branches = nn.ModuleList(map(conv_bn_relu, convs))
        self.pooled = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(inputs, width, 1, bias=not is_deeplab),
            _PooledNorm(width) if is_deeplab else nn.Identity(),
            nn.ReLU(),
        )
        self.project = conv_bn_relu(nn.Conv2d((len(convs) + 1) * width, width, 1, bias=False))
        self.refine = nn.Sequential()
        if is_deeplab:
            last = conv_bn_relu(nn.Conv2d(width, width, 3, padding=1, bias=False))
            self.refine.extend([nn.Dropout(0.5), *last])
        self.head = nn.Conv2d(width, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        branches = [branch(x) for branch in self.branches]
        branches.append(self.pooled(x).expand_as(branches[0]))
        return self.head(self.refine(self.project(cat_channels(branches))))


class BEVEncoder(nn.Module):
    """A backbone and a depth head, whose features are lifted into a grid and collapsed along z."""

    def __init__(self, config: EncoderConfig, spare_bins: int = 0) -> None:
        """`spare_bins` share the depth's softmax and are not lifted: they mean "out of range"."""
        super().__init__()
        self.config = config
        channels = config.channels
        widths = config.backbone.widths
        self.backbone = config.backbone.build()
        self.reduce = nn.ModuleList(
            nn.Conv2d(width, channels, 1, bias=False) for width in widths[: config.lifted_stages]
        )
        self.feature_norm = nn.BatchNorm2d(channels)
        bins = config.bins
        self.bins = bins
        if config.sampling != "strided":
            near = bins.near + KITTI_DEPTH_OFFSET
            far = bins.far + KITTI_DEPTH_OFFSET
            self.bins = replace(bins, near=near, far=far, align_corners=config.sampling != "2021")
        self.depth = ASPP(widths[-1], bins.count + spare_bins, config)
        self.collapse = nn.Linear(channels * config.grid.shape[2], channels, bias=False)
        self.bev_norm = nn.BatchNorm2d(channels)

    def forward(self, images: Tensor, projections: Tensor) -> tuple[Tensor, Tensor]:
        """From sRGB images, features ``[B, channels, Y, X]`` and depth logits at stride 4."""
        normalized = imagenet_normalize(images)
        if self.config.sampling == "aligned":  # that code takes a value of 0 for padding
            normalized = normalized.masked_fill(images == 0, 0)
        stages = self.backbone(normalized)

        def upsampled(x: Tensor) -> Tensor:
            return F.interpolate(x, stages[0].shape[2:], mode="bilinear")

        fused = sum(upsampled(conv(x)) for conv, x in zip(self.reduce, stages, strict=False))
        features = F.relu(self.feature_norm(fused))
        logits = upsampled(self.depth(stages[-1]))
        bev = dp_kernels.frustum_to_bev(  # equations 15 to 17
            features,
            logits.softmax(dim=1)[:, : self.config.bins.count],
            self._feature_projections(projections, images, features),
            self.config.grid,
            self.bins,
            self.collapse.weight,
        )
        return F.relu(self.bev_norm(bev)), logits

    def _feature_projections(self, projections: Tensor, images: Tensor, features: Tensor) -> Tensor:
        """The projections onto the feature map, as the config's `sampling` reads it.

        `feature_projection` takes plain numbers, which would fix an exported graph's sizes.
        """
        if self.config.sampling == "strided":
            return dp_kernels.feature_projection(projections, stride=STRIDE)
        u, v, w = projections.double().unbind(1)
        height, width = images.shape[2:]
        rows, columns = features.shape[2:]
        if self.config.sampling == "aligned":
            u = u * (columns - 1) / (width - 1)
            v = v * (rows - 1) / (height - 1)
        else:
            u = u * columns / (width - 1) - w / 2
            v = v * rows / (height - 1) - w / 2
        return torch.stack([u, v, w], dim=1)

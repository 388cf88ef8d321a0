"""CaDDN's feature extractor: image features, weighted by depth, lifted to the bird's-eye view."""

from dataclasses import dataclass

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import dp_kernels
from diffpillars.devices import constant
from diffpillars.errors import InputError, require_range

BACKBONE = "resnet18.a1_in1k"
STRIDE = 4
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class EncoderConfig:
    grid: dp_kernels.VoxelGrid
    bins: dp_kernels.DepthBins
    channels: int = 64
    aspp_width: int = 256
    aspp_rates: tuple[int, ...] = (2, 4, 6)

    def __post_init__(self) -> None:
        require_range(self, 1, 4096, "channels", "aspp_width")
        if min(self.aspp_rates, default=1) < 1:
            raise InputError(f"aspp_rates must be positive, got {self.aspp_rates}")
        if max(self.grid.shape) > 1024:
            raise InputError(f"the grid may have 1024 cells a side at most, got {self.grid.shape}")


def _backbone(pretrained: bool) -> nn.Module:
    return timm.create_model(BACKBONE, pretrained, features_only=True, out_indices=(1, 2, 3))


def _normalized(conv: nn.Conv2d) -> nn.Sequential:
    return nn.Sequential(conv, nn.BatchNorm2d(conv.out_channels), nn.ReLU())


class ASPP(nn.Module):
    """DeepLabv3's pyramid. Its pooled branch has no BatchNorm, so a batch of one trains."""

    def __init__(self, inputs: int, width: int, rates: tuple[int, ...], outputs: int) -> None:
        super().__init__()
        convs = [nn.Conv2d(inputs, width, 3, padding=r, dilation=r, bias=False) for r in rates]
        convs.append(nn.Conv2d(inputs, width, 1, bias=False))
        self.branches = nn.ModuleList(map(_normalized, convs))
        self.pooled = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(inputs, width, 1), nn.ReLU())
        self.project = _normalized(nn.Conv2d((len(convs) + 1) * width, width, 1, bias=False))
        self.head = nn.Conv2d(width, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        branches = [branch(x) for branch in self.branches]
        branches.append(self.pooled(x).expand_as(branches[0]))
        joined = torch.cat([branch.movedim(1, -1) for branch in branches], dim=-1)  # channels-last
        return self.head(self.project(joined.movedim(-1, 1)))


class BEVEncoder(nn.Module):
    """sRGB images ``[B, 3, H, W]`` and their projections to features ``[B, channels, Y, X]``."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config, channels = config, config.channels
        self.backbone = _backbone(pretrained=False)
        stages = 64, 128, 256
        self.reduce = nn.ModuleList(nn.Conv2d(width, channels, 1, bias=False) for width in stages)
        self.feature_norm = nn.BatchNorm2d(channels)
        self.depth = ASPP(stages[-1], config.aspp_width, config.aspp_rates, config.bins.count)
        self.collapse = nn.Linear(channels * config.grid.shape[2], channels, bias=False)
        self.bev_norm = nn.BatchNorm2d(channels)

    def load_imagenet_backbone(self) -> None:
        """Fetches timm's weights from the Hugging Face Hub, or its local cache."""
        try:
            self.backbone.load_state_dict(_backbone(pretrained=True).state_dict())
        except OSError as error:
            raise InputError(
                f"cannot fetch timm/{BACKBONE} ({error}); --no-imagenet trains without it"
            ) from error

    def forward(self, images: Tensor, projections: Tensor) -> Tensor:
        mean, std = constant((IMAGENET_MEAN, IMAGENET_STD), images.device)[..., None, None]
        stages = self.backbone(((images - mean) / std).to(memory_format=torch.channels_last))

        def upsampled(x: Tensor) -> Tensor:
            return F.interpolate(x, stages[0].shape[2:], mode="bilinear")

        fused = sum(upsampled(conv(x)) for conv, x in zip(self.reduce, stages, strict=True))
        bev = dp_kernels.frustum_to_bev(  # equations 15 to 17
            F.relu(self.feature_norm(fused)),
            upsampled(self.depth(stages[-1])).softmax(dim=1),
            dp_kernels.feature_projection(projections, stride=STRIDE),
            self.config.grid,
            self.config.bins,
            self.collapse.weight,
        )
        return F.relu(self.bev_norm(bev))

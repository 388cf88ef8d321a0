"""DD3D's feature pyramid, and the three towers that all of its levels share."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from diffpillars.models.detectors.dd3d.config import DD3DConfig
from diffpillars.nn.fpn import FPN
from diffpillars.runtime.precision import no_autocast

CLASS_PRIOR = -4.6  # a probability of 0.01
DEPTH_GAIN = 0.3  # the depth's first scale, as a share of its standard deviation
CODE_WIDTHS = 4, 2, 1, 3, 1  # the quaternion, the offset, the depth, the size and the confidence


class HeadOutputs(NamedTuple):
    """The predictions at L locations, for C classes, after each level's own scales."""

    logits: Tensor  # [B, L, C]
    sides: Tensor  # [B, L, 4]: pixels to the left, top, right and bottom of the 2D box
    centerness: Tensor  # [B, L], as logits
    codes: Tensor  # [B, L, C, 11], which `CODE_WIDTHS` splits


def build_fpn(config: DD3DConfig) -> FPN:
    """DD3D's feature pyramid, whose convolutions start as `nn.Conv2d`'s do."""
    widths = config.backbone.widths[1:]
    levels = len(config.strides)
    with torch.random.fork_rng(devices=[]):  # torchvision's own initial weights are not used
        fpn = FPN(widths, config.head_width, levels, batch_norm=True, learned_extras=True)
    for layer in fpn.modules():
        if isinstance(layer, nn.Conv2d):
            layer.reset_parameters()
    return fpn


class Tower(nn.Module):
    """A stack of convolutions that the levels share. Each level has its own BatchNorm."""

    def __init__(self, config: DD3DConfig, biases: Sequence[float]) -> None:
        """`biases` are the values near which its outputs start."""
        super().__init__()
        width = config.head_width
        layers = range(config.tower_layers)
        self.convs = nn.ModuleList(nn.Conv2d(width, width, 3, 1, 1, bias=False) for _ in layers)
        self.norms = nn.ModuleList(
            nn.ModuleList(nn.BatchNorm2d(width) for _ in layers) for _ in config.strides
        )
        self.output = nn.Conv2d(width, len(biases), 3, padding=1)
        nn.init.normal_(self.output.weight, std=1e-3)
        self.output.bias = nn.Parameter(torch.tensor(biases, dtype=torch.float32))

    def forward(self, x: Tensor, level: int) -> Tensor:
        """The outputs ``[B, H·W, outputs]`` on a level's map, in float32 under autocast too."""
        for conv, norm in zip(self.convs, self.norms[level].children(), strict=True):
            x = norm(conv(x)).relu()
        with no_autocast(x.device):
            return self.output(x.float()).movedim(1, -1).flatten(1, 2)


class Head(nn.Module):
    """The towers for classes, 2D boxes and 3D boxes, and each level's scales on their outputs."""

    def __init__(self, config: DD3DConfig) -> None:
        super().__init__()
        classes = len(config.classes)
        strides = config.strides
        self.class_tower = Tower(config, [CLASS_PRIOR] * classes)
        self.box_2d_tower = Tower(config, [1, 1, 1, 1, 0])  # a side at 0 would get no gradient
        first_code = [1] + [0] * (sum(CODE_WIDTHS) - 1)  # the identity's quaternion, then zeros
        self.box_3d_tower = Tower(config, first_code * classes)

        def per_level(values: Sequence[float]) -> nn.Parameter:
            return nn.Parameter(torch.tensor(values, dtype=torch.float32))

        self.side_scales = per_level(strides)
        self.offset_scales = per_level(strides)
        self.depth_scales = per_level([DEPTH_GAIN * std for std in config.depth_stds])
        self.depth_shifts = per_level(config.depth_means)
        self.size_scales = per_level([1] * len(strides))
        self.confidence_scales = per_level([1] * len(strides))

    def forward(self, maps: Sequence[Tensor]) -> list[HeadOutputs]:
        return [self._read(x, level) for level, x in enumerate(maps)]

    def _read(self, x: Tensor, level: int) -> HeadOutputs:
        box_2d = self.box_2d_tower(x, level)
        box_3d = self.box_3d_tower(x, level).unflatten(-1, (-1, sum(CODE_WIDTHS)))
        quaternion, offset, depth, size, confidence = box_3d.split(CODE_WIDTHS, dim=-1)
        code = (
            quaternion,
            offset * self.offset_scales[level],
            depth * self.depth_scales[level] + self.depth_shifts[level],
            size * self.size_scales[level],
            confidence * self.confidence_scales[level],
        )
        sides = (box_2d[..., :4] * self.side_scales[level]).relu()
        return HeadOutputs(self.class_tower(x, level), sides, box_2d[..., 4], torch.cat(code, -1))

"""Finds a scene's lamps from the light and the shadows on its ground."""

from itertools import pairwise

import torch
from einops import einsum, rearrange
from torch import Tensor, nn
from torch.nn import functional as F

import dp_kernels
from diffpillars.runtime.constants import constant

CELLS = 48
REACH = 1.5  # the ground is read this many times as far out as the detector's grid
WIDTHS = 7, 32, 32, 48, 48, 64
BRIGHTNESS_GAIN = 10
TINT_GAIN = 30  # a lamp's move changes the ground by a few percent


class LampFinder(nn.Module):
    """Predicts each lamp's offset ``[B, L, 3]`` from its usual place, from images and cameras."""

    def __init__(self, lamps: int, grid: dp_kernels.VoxelGrid) -> None:
        super().__init__()
        x0, y0, _ = grid.lower
        x1, y1, _ = grid.upper
        x = (REACH - 1) / 2 * (x1 - x0)
        y = (REACH - 1) / 2 * (y1 - y0)
        self.ground = dp_kernels.VoxelGrid(
            (x0 - x, y0 - y, -1), (x1 + x, y1 + y, 1), (CELLS, CELLS, 1)
        )
        layers: list[nn.Module] = []
        for i, (inputs, width) in enumerate(pairwise(WIDTHS)):
            stride = 2 if i % 2 == 0 else 1
            layers += [nn.Conv2d(inputs, width, 3, stride, padding=1), nn.SiLU()]
        layers += [nn.Flatten(), nn.Linear(WIDTHS[-1] * (CELLS // 8) ** 2, 128), nn.SiLU()]
        self.net = nn.Sequential(*layers, nn.Linear(128, 3 * lamps))

    def forward(self, images: Tensor, projections: Tensor) -> Tensor:
        with torch.autocast(images.device.type, enabled=False):
            view = self._from_above(images, projections.float())
        offsets = self.net(view.contiguous(memory_format=torch.channels_last))
        return rearrange(offsets.float(), "b (l xyz) -> b l xyz", xyz=3)

    def _from_above(self, images: Tensor, projections: Tensor) -> Tensor:
        """Each ground cell's brightness and tint, whether it is in view, and its place."""
        points = F.pad(self.ground.centers(device=images.device)[0], (0, 1), value=1)
        uvw = einsum(projections, points, "b i j, y x j -> b y x i")
        size = constant((images.shape[3], images.shape[2]), images.device)
        depths = uvw[..., 2:]
        places = (uvw[..., :2] / depths + 0.5) * 2 / size - 1
        places = places.where(depths > 0, 2)  # cells behind the camera are read outside the image
        with_ones = F.pad(images, (0, 0, 0, 0, 0, 1), value=1)
        rgb, seen = F.grid_sample(with_ones, places, align_corners=False).split(3, dim=1)
        gray = rgb.mean(dim=1, keepdim=True)
        ramp = torch.linspace(-1.5, 1.5, CELLS, device=images.device).expand_as(gray)
        light = BRIGHTNESS_GAIN * (gray - seen / 2), (TINT_GAIN * (rgb - gray)).tanh()
        return torch.cat([*light, seen, ramp, ramp.mT], dim=1)

"""The DDPM UNet that every diffusion model uses.

Within a level, the convolutions' biases travel beside the maps, as `Biased`. The norms take them as
they are, and the level adds their sum once, at its end.
"""

from contextlib import nullcontext
from dataclasses import dataclass

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from diffpillars.errors import InputError, require_range
from diffpillars.nn.attention import SelfAttention
from diffpillars.nn.layers import Biased, Conv, NormSiLU, Pointwise, cat_channels, in_strips

GROUPS = 8


@dataclass(frozen=True)
class UNetConfig:
    """The shape of a `UNet`."""

    widths: tuple[int, ...] = (64, 128, 256, 512)
    """Channels of each level, finest first. The middle is as wide as the last."""
    blocks: int = 2
    """ResNet blocks per level."""
    attention_from: int = 0
    """The first level that has self-attention. The middle always has it."""
    heads: int = 4
    head_width: int = 32
    max_global_tokens: int = 64 * 64
    """A level with more cells than this attends in windows."""
    window: int = 16
    patch: int = 1
    """The first level works on squares of this many pixels a side: 1, 2 or 4."""
    pixel_width: int = 0
    """Channels of thin layers that work on single pixels before and after the patches, if any."""
    kernel: int = 3
    """The side of the convolutions: 3 or 1. At 1, a single level treats its cells as a set."""

    def __post_init__(self) -> None:
        if not 1 <= len(self.widths) <= 8 or any(w < 1 or w % GROUPS for w in self.widths):
            raise InputError(f"widths must be 1 to 8 multiples of {GROUPS}, got {self.widths}")
        if self.patch not in (1, 2, 4):
            raise InputError(f"patch must be 1, 2 or 4, got {self.patch}")
        if self.kernel not in (1, 3):
            raise InputError(f"kernel must be 1 or 3, got {self.kernel}")
        require_range(self, 1, 128, "blocks", "heads", "head_width", "window")
        require_range(self, 0, 4096, "pixel_width")


class TimeEmbedding(nn.Module):
    """Sinusoidal features of the timestep, followed by an MLP."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.features = features
        self.mlp = nn.Sequential(nn.Linear(features, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, t: Tensor) -> Tensor:
        angles = t[:, None] * torch.logspace(0, -4, self.features // 2, device=t.device)
        return F.silu(self.mlp(torch.cat([angles.sin(), angles.cos()], dim=1)))


class ResBlock(nn.Module):
    """Two convolutions and a shortcut. The timestep scales and shifts the second norm."""

    def __init__(self, inputs: int, width: int, time_width: int, kernel: int) -> None:
        super().__init__()
        self.merge = Pointwise(inputs, width) if inputs != width else None
        self.norm1 = NormSiLU(GROUPS, inputs)
        self.norm2 = NormSiLU(GROUPS, width)
        self.conv1 = Conv(inputs, width, kernel, padding=kernel // 2)
        self.conv2 = Conv(width, width, kernel, padding=kernel // 2)
        self.modulation = nn.Linear(time_width, 2 * width)

    def forward(self, x: Biased, time: Tensor) -> Biased:
        h = self.norm2(self.conv1.deferred(self.norm1(x)), self.modulation(time))
        if self.merge is not None:
            x = self.merge.deferred(x.added())
        return x.plus(self.conv2.deferred(h))


class Level(nn.Module):
    """The ResNet blocks at one resolution, then self-attention if it `attends`."""

    def __init__(
        self, inputs: int, width: int, time_width: int, config: UNetConfig, attends: bool
    ) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            ResBlock(inputs if i == 0 else width, width, time_width, config.kernel)
            for i in range(config.blocks)
        )
        sizes = config.heads, config.head_width, config.max_global_tokens, config.window
        self.attention = SelfAttention(width, GROUPS, *sizes) if attends else None

    def forward(self, x: Biased, time: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x, time)
        return x.added() if self.attention is None else self.attention(x)


class PixelPath(nn.Module):
    """Per-pixel layers around the UNet, which keep the detail that its patches lose.

    The first layer is gated, so that it can multiply two inputs, such as a colour and its light.
    """

    def __init__(self, inputs: int, width: int, outputs: int) -> None:
        super().__init__()
        self.value = nn.Linear(inputs, width)
        self.gate = nn.Linear(inputs, width)
        nn.init.ones_(self.gate.bias)
        self.mix = nn.Linear(width, width)
        self.blend = nn.Linear(width, width)
        self.out = nn.Conv2d(width, outputs, 3, padding=1)

    def encode(self, *inputs: Tensor) -> Tensor:
        """The per-pixel features of the concatenated `inputs`."""
        parts = [x.movedim(1, -1) for x in inputs]

        def strip(rows: slice) -> Tensor:
            x = torch.cat([part[:, rows] for part in parts], dim=-1)
            return self.mix(self.value(x) * self.gate(x)).relu_()

        return in_strips(strip, parts[0]).movedim(-1, 1)

    def decode(self, pixels: Tensor, patches: Tensor, head: nn.Module, side: int) -> Tensor:
        """The output, from the features of `encode`, which it may overwrite, and of the patches.

        `head` is the 1 × 1 layer that gives a patch's features for each of its side² pixels.
        """
        pixels = pixels.movedim(1, -1)

        def strip(rows: slice) -> Tensor:
            context = head(patches[:, :, rows.start // side : rows.stop // side]).movedim(1, -1)
            context = rearrange(context, "b h w (i j c) -> b (h i) (w j) c", i=side, j=side)
            return self.blend(pixels[:, rows] + context).relu_()

        return self.out(in_strips(strip, pixels, reuse=True).movedim(-1, 1))


class UNet(nn.Module):
    """Maps x, timesteps ``[B]`` and a condition to ``[B, outputs, H, W]``.

    x and the condition are maps of that size, with `inputs` channels between them.
    """

    def __init__(self, inputs: int, outputs: int, config: UNetConfig) -> None:
        super().__init__()
        widths = config.widths
        patch = config.patch
        time_width = 4 * config.widths[0]
        self.patch = patch
        self.time = TimeEmbedding(widths[0], time_width)
        self.pixels = None
        if config.pixel_width:
            self.pixels = PixelPath(inputs, config.pixel_width, outputs)
            inputs = config.pixel_width
            outputs = config.pixel_width
        self.stem = (
            Conv(inputs, widths[0], patch, stride=patch)
            if patch > 1
            else Conv(inputs, widths[0], config.kernel, padding=config.kernel // 2)
        )
        self.down = nn.ModuleList()
        self.up = nn.ModuleList()
        self.shrink = nn.ModuleList()  # halves the size on the way down
        self.narrow = nn.ModuleList()  # returns to the finer level's width on the way up
        for i, width in enumerate(widths):
            attends = i >= config.attention_from
            self.down.append(Level(width, width, time_width, config, attends))
            self.up.append(Level(2 * width, width, time_width, config, attends))
            if i > 0:
                self.shrink.append(Conv(widths[i - 1], width, 3, stride=2, padding=1))
                self.narrow.append(Pointwise(width, widths[i - 1]))
        self.middle = Level(widths[-1], widths[-1], time_width, config, attends=True)
        self.norm = NormSiLU(GROUPS, widths[0])
        side = 1 if self.pixels else config.kernel
        self.head = nn.Conv2d(widths[0], outputs * patch**2, side, padding=side // 2)
        nn.init.normal_(self.head.weight, std=2e-3)

    def forward(self, x: Tensor, t: Tensor, condition: Tensor) -> Tensor:
        inputs = x.to(condition.dtype), condition
        pixels = self.pixels.encode(*inputs) if self.pixels else cat_channels(inputs)
        time = self.time(t)
        x = pixels
        skips = []
        for entry, level in zip([self.stem, *self.shrink], self.down, strict=True):
            x = level(entry.deferred(x), time)
            skips.append(x)
        x = self.middle(Biased(x), time)
        for i, skip in reversed(list(enumerate(skips))):
            if i < len(self.narrow):
                x = _upsample(self.narrow[i](x), skip.shape[2:])
            x = self.up[i](Biased(torch.cat([x, skip], dim=1)), time)
        x = self.norm(Biased(x))
        if self.pixels:
            return self.pixels.decode(pixels, x, self.head, self.patch).float()
        x = self.head(x)
        return F.pixel_shuffle(x.float(), self.patch) if self.patch > 1 else x.float()


def _upsample(x: Tensor, size: torch.Size) -> Tensor:
    with torch.autocast("cuda", enabled=False) if x.is_cuda else nullcontext():  # keeps bfloat16
        return F.interpolate(x, size)

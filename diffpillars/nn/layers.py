"""Small layers that models share. They keep channels-last maps in their layout and dtype."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import dp_kernels
from diffpillars.devices import no_autocast

# A strip of this many pixels stays in the CPU's cache. On AMD Zen 5, 2**13 and 2**14 were alike.
STRIP_PIXELS = 2**13
# At 1 TB/s, a pass over this many bfloat16 values takes 34 µs, about what `Pointwise`'s views cost.
LARGE = 2**23
# On these devices, torch takes one pass over a convolution's result to add its bias, and another to
# sum that bias's gradient. A CPU's convolutions do both as they go.
DEFERRING_DEVICES: tuple[str, ...] = ("cuda",)


def conv_bn_relu(conv: nn.Conv2d | nn.ConvTranspose2d, **norm: float) -> nn.Sequential:
    """The convolution, then BatchNorm with these options, then ReLU."""
    return nn.Sequential(conv, nn.BatchNorm2d(conv.out_channels, **norm), nn.ReLU())  # type: ignore[arg-type]


def cat_channels(maps: Sequence[Tensor]) -> Tensor:
    """Concatenates maps along their channels, into a channels-last map."""
    return torch.cat([x.movedim(1, -1) for x in maps], dim=-1).movedim(-1, 1)


def in_strips(function: Callable[[slice], Tensor], like: Tensor, reuse: bool = False) -> Tensor:
    """Runs per-pixel work on strips of rows, so that its intermediate maps stay in a CPU's cache.

    On a GPU, with gradients or while compiling, `function` is called once, for all rows.

    Args:
        function: Maps a slice of rows to ``[B, rows, W, C]``. Slices start at multiples of 4.
        like: A map ``[B, H, W, ...]`` of the result's size.
        reuse: Whether the result may overwrite `like`, which must then have its shape and dtype.
    """
    batch, height, width = like.shape[:3]
    if not like.is_cpu or torch.is_grad_enabled() or torch.compiler.is_compiling():
        return function(slice(0, height))
    step = 4 * max(STRIP_PIXELS * torch.get_num_threads() // (4 * batch * width), 1)
    for first in range(0, height, step):
        strip = function(rows := slice(first, min(first + step, height)))
        if not (first or reuse):
            like = strip.new_empty(batch, height, *strip.shape[2:])
        like[:, rows] = strip
    return like


def valid_mask(counts: Tensor, slots: int) -> Tensor:
    """``[B, slots]``: True for image b's first ``counts[b]`` slots, and False for its padding."""
    return torch.arange(slots, device=counts.device) < counts[:, None]


class LinearFP32(nn.Linear):
    """An output layer that stays in float32 under autocast: bfloat16 rounds 40 m to 25 cm."""

    def forward(self, x: Tensor) -> Tensor:
        with no_autocast(x.device):
            return super().forward(x.to(self.weight.dtype))


class _ChannelsLast(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.movedim(1, -1)


def dense_head(inputs: int, width: int, outputs: int, act: nn.Module, bias: float) -> nn.Module:
    """A 3 × 3 convolution and a `LinearFP32`, whose ``[B, H, W, outputs]`` starts near `bias`."""
    last = LinearFP32(width, outputs)
    nn.init.normal_(last.weight, std=1e-3)
    nn.init.constant_(last.bias, bias)
    return nn.Sequential(nn.Conv2d(inputs, width, 3, padding=1), act, _ChannelsLast(), last)


class Biased(NamedTuple):
    """A map, and a bias that is yet to be added to it. A norm takes the two at no extra cost."""

    map: Tensor  # [B, C, H, W]
    bias: Tensor | None = None  # [C], in its parameter's dtype, since a cast would be a launch

    def plus(self, other: "Biased") -> "Biased":
        return Biased(self.map + other.map, _sum_of_biases(self.bias, other.bias))

    def added(self) -> Tensor:
        """The map with its bias, which takes a pass over it in each direction."""
        if self.bias is None:
            return self.map
        return self.map + self.bias.to(self.map.dtype)[:, None, None]


def _sum_of_biases(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """The sum of those that are given."""
    if first is None:
        return second
    if second is None:
        return first
    return first + second


class Norm(nn.GroupNorm):
    """GroupNorm on our kernel."""

    def forward(self, x: Biased) -> Tensor:  # type: ignore[override]
        return dp_kernels.group_norm(
            x.map, self.num_groups, self.weight, self.bias, input_bias=x.bias, eps=self.eps
        )


class NormSiLU(nn.GroupNorm):
    """GroupNorm, an optional scale and shift, and SiLU, as one kernel."""

    def forward(self, x: Biased, modulation: Tensor | None = None) -> Tensor:  # type: ignore[override]
        """`modulation` is ``[B, 2·C]``: a scale, then a shift."""
        scale, shift = (None, None) if modulation is None else modulation.chunk(2, dim=1)
        return dp_kernels.group_norm_silu(
            x.map,
            self.num_groups,
            self.weight,
            self.bias,
            scale=scale,
            shift=shift,
            input_bias=x.bias,
            eps=self.eps,
        )


class Conv(nn.Conv2d):
    """A convolution that can leave its bias to a later layer, or add that of an earlier one."""

    def forward(self, x: Tensor, own_bias: bool = True, extra_bias: Tensor | None = None) -> Tensor:
        bias = _sum_of_biases(self.bias if own_bias else None, extra_bias)
        return self._conv_forward(x, self.weight, bias)

    def deferred(self, x: Tensor) -> Biased:
        """The result, with its bias apart on a device where adding it would take a pass."""
        if self.bias is None or x.device.type not in DEFERRING_DEVICES:
            return Biased(self(x))
        return Biased(self(x, own_bias=False), self.bias)


class Pointwise(Conv):
    """A 1 × 1 convolution, which on a GPU is a matrix product if its result is large.

    That spares the pass in which a convolution adds its bias, but its views cost the host time.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 1)

    def _conv_forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if x.is_cpu or x.numel() * self.out_channels < LARGE * self.in_channels:
            return super()._conv_forward(x, weight, bias)
        return F.linear(x.movedim(1, -1), weight.flatten(1), bias).movedim(-1, 1)

"""mmcv's deformable convolutions and their layers, whose state dicts are mmcv's."""

from typing import Any

import torch
from torch import Tensor, nn

import dp_kernels

Pair = int | tuple[int, int]


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
    deform_groups: int = 1,
    bias: bool = False,
    im2col_step: int = 32,
) -> Tensor:
    """The first version, which has no bias. The tensors' shapes tell both counts of groups."""
    _refuse_bias("deform_conv2d", bias)
    return dp_kernels.deform_conv2d(input, offset, weight, None, stride, padding, dilation)


def modulated_deform_conv2d(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
    deform_groups: int = 1,
) -> Tensor:
    """The second version, in which `mask` multiplies each sample."""
    return dp_kernels.deform_conv2d(input, offset, weight, bias, stride, padding, dilation, mask)


def _refuse_bias(name: str, bias: bool) -> None:
    if bias:
        raise ValueError(f"{name}: bias must be False, as in mmcv")


class DeformConv2d(dp_kernels.DeformConv2d):
    """The first version's layer. Call it with the input and the offsets."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
        dilation: Pair = 1,
        groups: int = 1,
        deform_groups: int = 1,
        bias: bool = False,
        im2col_step: int = 32,
    ) -> None:
        _refuse_bias("DeformConv2d", bias)
        window = kernel_size, stride, padding, dilation
        super().__init__(in_channels, out_channels, *window, groups, bias=False)
        self.deform_groups = deform_groups
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.kaiming_uniform_(self.weight, nonlinearity="relu")


class ModulatedDeformConv2d(dp_kernels.DeformConv2d):
    """The second version's layer. Call it with the input, the offsets and the mask."""

    bias: Tensor | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
        dilation: Pair = 1,
        groups: int = 1,
        deform_groups: int = 1,
        bias: bool = True,
    ) -> None:
        window = kernel_size, stride, padding, dilation
        super().__init__(in_channels, out_channels, *window, groups, bias)
        self.deform_groups = deform_groups
        ModulatedDeformConv2d.init_weights(self)  # a subclass has yet to add its own

    def init_weights(self) -> None:
        bound = (self.in_channels * self.kernel_size[0] * self.kernel_size[1]) ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.zeros_(self.bias)


def _offset_layer(layer: Any, values_per_tap: int) -> nn.Conv2d:
    """Returns the convolution that predicts a layer's offsets, which start at zero."""
    taps = layer.deform_groups * layer.kernel_size[0] * layer.kernel_size[1]
    window = layer.kernel_size, layer.stride, layer.padding, layer.dilation
    convolution = nn.Conv2d(layer.in_channels, values_per_tap * taps, *window)
    _clear(convolution)
    return convolution


def _clear(layer: nn.Module) -> None:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)


class DeformConv2dPack(DeformConv2d):
    """`DeformConv2d` that predicts its own offsets, and so can replace `nn.Conv2d`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.conv_offset = _offset_layer(self, values_per_tap=2)

    def init_offset(self) -> None:
        _clear(self.conv_offset)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x, self.conv_offset(x))


class ModulatedDeformConv2dPack(ModulatedDeformConv2d):
    """`ModulatedDeformConv2d` that predicts its own offsets and mask."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.conv_offset = _offset_layer(self, values_per_tap=3)

    def init_weights(self) -> None:
        super().init_weights()
        _clear(self.conv_offset)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        predicted = self.conv_offset(x)
        taps = predicted.shape[1] // 3
        offset, mask = predicted.split([2 * taps, taps], dim=1)
        return super().forward(x, offset, torch.sigmoid(mask))

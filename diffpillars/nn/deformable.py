"""Modulated deformable convolutions (Zhu et al., 2019), on torchvision's operator."""

import torch
from torch import Tensor, nn
from torchvision.ops import deform_conv2d

from diffpillars.devices import no_autocast


class DeformableConv(nn.Module):
    """Replaces a 3 × 3 convolution, and keeps its weights. Its offsets start at zero."""

    def __init__(self, plain: nn.Conv2d) -> None:
        super().__init__()
        self.weight, self.bias, self.stride = plain.weight, plain.bias, plain.stride
        self.shifts = nn.Conv2d(plain.in_channels, 27, 3, plain.stride[0], 1)
        for parameter in self.shifts.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        shifts = self.shifts(x)
        offsets, logits = shifts.float().split([18, 9], dim=1)
        with no_autocast(x.device):
            out = deform_conv2d(
                x.float(),
                offsets,
                self.weight,
                self.bias,
                self.stride,
                1,
                mask=2 * logits.sigmoid(),
            )
        return out.to(shifts.dtype, memory_format=torch.channels_last)


def make_deformable(network: nn.Module) -> None:
    for name, module in list(network.named_modules()):
        if isinstance(module, nn.Conv2d) and module.kernel_size == (3, 3):
            network.set_submodule(name, DeformableConv(module))

"""Modulated deformable convolutions (Zhu et al., 2019)."""

from torch import Tensor, nn

import dp_kernels


class DeformableConv(nn.Module):
    """Replaces a 3 × 3 convolution, and keeps its weights. Its offsets start at zero."""

    def __init__(self, plain: nn.Conv2d) -> None:
        super().__init__()
        self.weight = plain.weight
        self.bias = plain.bias
        self.stride = plain.stride
        self.shifts = nn.Conv2d(plain.in_channels, 27, 3, plain.stride[0], 1)
        for parameter in self.shifts.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        offset, logits = self.shifts(x).float().split([18, 9], dim=1)
        mask = 2 * logits.sigmoid()
        return dp_kernels.deform_conv2d(x, offset, self.weight, self.bias, self.stride, 1, 1, mask)


def make_deformable(network: nn.Module) -> None:
    """Replaces each of a network's 3 × 3 convolutions with a `DeformableConv`."""
    for name, module in list(network.named_modules()):
        if isinstance(module, nn.Conv2d) and module.kernel_size == (3, 3):
            network.set_submodule(name, DeformableConv(module))

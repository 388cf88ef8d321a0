"""Modulated deformable convolutions (Zhu et al., 2019), on the deformable attention kernel."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import dp_kernels
from diffpillars.runtime.constants import constant

TAP_ROWS = (-1, -1, -1, 0, 0, 0, 1, 1, 1)
TAP_COLUMNS = (-1, 0, 1, -1, 0, 1, -1, 0, 1)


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
        """Each of the nine taps of each output pixel is a query that reads a single point."""
        shifts = self.shifts(x).movedim(1, -1)
        height, width = x.shape[2:]
        offsets, logits = shifts.float().split([18, 9], dim=-1)
        rows = self.stride[0] * torch.arange(shifts.shape[1], device=x.device)[:, None]
        rows = rows + constant(TAP_ROWS, x.device)
        columns = self.stride[1] * torch.arange(shifts.shape[2], device=x.device)[:, None]
        columns = columns + constant(TAP_COLUMNS, x.device)
        v = rows[:, None] + offsets[..., 0::2]
        u = columns + offsets[..., 1::2]
        locations = torch.stack([(u + 0.5) / width, (v + 0.5) / height], dim=-1)
        samples = dp_kernels.deformable_attention(
            x.movedim(1, -1).flatten(1, 2)[:, :, None],
            [(height, width)],
            locations.flatten(1, 3)[:, :, None, None, None],
            2 * logits.sigmoid().flatten(1)[..., None, None, None],
        )
        weight = self.weight.movedim(1, -1).flatten(1)
        return F.linear(samples.reshape(*shifts.shape[:3], -1), weight, self.bias).movedim(-1, 1)


def make_deformable(network: nn.Module) -> None:
    """Replaces each of a network's 3 × 3 convolutions with a `DeformableConv`."""
    for name, module in list(network.named_modules()):
        if isinstance(module, nn.Conv2d) and module.kernel_size == (3, 3):
            network.set_submodule(name, DeformableConv(module))

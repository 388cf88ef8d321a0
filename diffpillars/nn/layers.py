"""Layers with the parameters of torch's own, that keep channels-last maps in their dtype."""

from torch import Tensor, nn
from torch.nn import functional as F

import dp_kernels


class Norm(nn.GroupNorm):
    def forward(self, x: Tensor) -> Tensor:
        return dp_kernels.group_norm(x, self.num_groups, self.weight, self.bias, eps=self.eps)


class NormSiLU(nn.GroupNorm):
    def forward(
        self, x: Tensor, scale: Tensor | None = None, shift: Tensor | None = None
    ) -> Tensor:
        return dp_kernels.group_norm_silu(
            x, self.num_groups, self.weight, self.bias, scale=scale, shift=shift, eps=self.eps
        )


class Pointwise(nn.Conv2d):
    """A 1 × 1 convolution. A GPU adds a convolution's bias in a pass of its own, but not here."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu:
            return super().forward(x)
        return F.linear(x.movedim(1, -1), self.weight.flatten(1), self.bias).movedim(-1, 1)

"""Muon (Jordan et al., 2024): momentum whose singular values are evened out before each step.

torch's own takes no convolution weights, and cannot skip a step without waiting for the device.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

MOMENTUM = 0.95
QUINTIC = 3.4445, -4.7750, 2.0315  # five rounds take singular values to about 0.7 to 1.2
ADAM_RMS = 0.2  # the usual size of AdamW's update, so that both optimisers share a learning rate
NARROWEST = 16


def suits(parameter: Tensor) -> bool:
    return parameter.dim() > 1 and min(len(parameter), parameter[0].numel()) >= NARROWEST


def orthogonalized(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Near U·Vᵀ of the matrix's singular value decomposition, by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalized(matrix.T, dtype).T
    x, (a, b, c) = (matrix / matrix.norm().clamp(min=1e-20)).to(dtype), QUINTIC
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon:
    def __init__(
        self, parameters: Sequence[Tensor], weight_decay: float, dtype: torch.dtype
    ) -> None:
        self.parameters, self.weight_decay, self.dtype = parameters, weight_decay, dtype
        self.momenta = [torch.zeros_like(parameter) for parameter in parameters]

    @torch.no_grad()
    def step(self, learning_rate: float, has_failed: Tensor) -> None:
        """Consumes the gradients. No parameter changes if `has_failed` is set."""
        rate = learning_rate * (1 - has_failed)
        for parameter, momentum in zip(self.parameters, self.momenta, strict=True):
            if parameter.grad is None:
                continue
            gradient, parameter.grad = parameter.grad.nan_to_num_(0, 0, 0), None
            ahead = gradient.lerp_(momentum.lerp_(gradient, 1 - MOMENTUM), MOMENTUM).movedim(1, -1)
            update = orthogonalized(ahead.flatten(1), self.dtype)
            size = ADAM_RMS * math.sqrt(max(update.shape))
            parameter.mul_(1 - rate * self.weight_decay)
            parameter.movedim(1, -1).addcmul_(update.reshape(ahead.shape), rate, value=-size)

"""SGD with momentum, on torch's fused kernel, which can skip a step without waiting for a GPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class SGD:
    """Only matrices decay."""

    def __init__(self, parameters: Sequence[Tensor], weight_decay: float) -> None:
        self.parameters, self.weight_decay = parameters, weight_decay
        self.momenta = [torch.zeros_like(parameter) for parameter in parameters]

    @torch.no_grad()
    def step(self, learning_rate: float | Tensor, momentum: float, has_failed: Tensor) -> None:
        """Moves the parameters that have gradients. None changes if `has_failed` is set."""
        kernel: Any = torch._fused_sgd_
        for decays in (True, False):
            pairs = zip(self.parameters, self.momenta, strict=True)
            rows = [
                (p, p.grad, m) for p, m in pairs if p.grad is not None and (p.dim() > 1) == decays
            ]
            if rows:
                parameters, gradients, momenta = zip(*rows, strict=True)
                kernel(
                    parameters,
                    gradients,
                    momenta if momentum else [],
                    weight_decay=self.weight_decay * decays,
                    momentum=momentum,
                    lr=learning_rate,
                    dampening=0.0,
                    nesterov=False,
                    maximize=False,
                    is_first_step=False,
                    found_inf=has_failed,
                )

"""Adam and AdamW, as one call of torch's fused kernel for each group of parameters.

`torch.optim` sorts every parameter and its state anew at each step, which takes the host longer
than a GPU takes for the whole step of a small model.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

EPSILON = 1e-8


class Adam:
    """Only matrices decay. With `decoupled` weight decay this is AdamW.

    `parameters` lists the matrices first. `state` has, for each, what `torch.optim.Adam` keeps.
    """

    def __init__(self, parameters: Sequence[Tensor], weight_decay: float, decoupled: bool) -> None:
        matrices = [p for p in parameters if p.dim() > 1]
        self.parameters = matrices + [p for p in parameters if p.dim() <= 1]
        self._kernel: Any = torch._fused_adamw_ if decoupled else torch._fused_adam_
        self._groups = (
            (range(len(matrices)), weight_decay),
            (range(len(matrices), len(parameters)), 0.0),
        )
        # The kernel walks memory, so the moments need their parameter's strides.
        self._first, self._second = ([torch.zeros_like(p) for p in self.parameters] for _ in "12")
        self._steps = [p.new_zeros((), dtype=torch.float32) for p in self.parameters]
        self.state = [
            {"step": step, "exp_avg": first, "exp_avg_sq": second}
            for step, first, second in zip(self._steps, self._first, self._second, strict=True)
        ]

    @torch.no_grad()
    def step(
        self, learning_rate: float | Tensor, betas: tuple[float, float], has_failed: Tensor
    ) -> None:
        """Moves the parameters that have gradients. None changes if `has_failed` is set."""
        gradients: list[Any] = [parameter.grad for parameter in self.parameters]
        lists = self.parameters, gradients, self._first, self._second, self._steps
        for members, weight_decay in self._groups:
            if stepped := [i for i in members if gradients[i] is not None]:
                *tensors, steps = ([values[i] for i in stepped] for values in lists)
                torch._foreach_add_(steps, 1)
                self._kernel(
                    *tensors,
                    [],
                    steps,
                    lr=learning_rate,
                    beta1=betas[0],
                    beta2=betas[1],
                    weight_decay=weight_decay,
                    eps=EPSILON,
                    amsgrad=False,
                    maximize=False,
                    found_inf=has_failed,
                )

"""Everything that changes during a run: the model, its EMA, its optimisers and the step."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from diffpillars.models.base import Model
from diffpillars.models.recipe import TrainConfig
from diffpillars.training.distributed import SINGLE_PROCESS, ProcessGroup
from diffpillars.training.gradients import Gradients
from diffpillars.training.optimizer import Optimizer


class TrainState:
    def __init__(
        self,
        model: Model[Any],
        config: TrainConfig,
        data: Mapping[str, object] = {},
        group: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        """`data` describes the training data, so that a run cannot resume on other data."""
        self.model, self.config, self.data, self.group = model, config, data, group
        self.step, self.device = 0, model.device
        dtype = torch.bfloat16 if config.uses_bf16(self.device) else torch.float32
        objectives = model.objectives(config).items()
        self.optimizers = {name: Optimizer(each, group, dtype) for name, each in objectives}
        self.has_failed = torch.zeros((), device=self.device)
        """Set once a loss or a gradient is not finite, after which no parameter changes. The
        device reads it, so the host need not wait to find out."""

        self.ema = copy.deepcopy(model).eval().requires_grad_(False)
        averaged, current = (each.state_dict(keep_vars=True).values() for each in (self.ema, model))
        pairs = dict(zip(averaged, current, strict=True))  # which has tied weights once
        self._unaveraged = {
            own: current
            for own, current in pairs.items()
            if not current.requires_grad and (not own.is_floating_point() or own.isinf().any())
        }
        self._ema = [own for own in pairs if own not in self._unaveraged]
        self._current = [pairs[own].detach() for own in self._ema]
        model.train()

    @property
    def progress(self) -> float:
        """The share of the run that is done."""
        return self.step / self.config.steps

    def rates(self) -> list[float]:
        """This step's learning rate for each optimiser, and then the EMA's rate, 1 − decay."""
        decay = min(self.config.ema_decay, self.step / (self.step + 10))
        return [
            *(x.config.learning_rate_at(self.step) for x in self.optimizers.values()),
            1 - decay,
        ]

    def compile(self) -> None:
        """Runs the model's networks under `torch.compile`, which casts their weights itself."""
        self.model.compile_networks()
        for optimizer in self.optimizers.values():
            optimizer.gradients = Gradients(optimizer.module)

    @torch.no_grad()
    def update_ema(self, rate: float | Tensor) -> None:
        if isinstance(rate, Tensor):  # as in a CUDA graph. The fused lerp does not take one
            changes = torch._foreach_sub(self._current, self._ema)
            torch._foreach_mul_(changes, rate)
            torch._foreach_add_(self._ema, changes)
        else:
            torch._foreach_lerp_(self._ema, self._current, rate)

    def copy_unaveraged(self) -> None:
        """Gives the EMA the buffers that cannot be averaged: counters and infinite masks."""
        for own, current in self._unaveraged.items():
            own.copy_(current)

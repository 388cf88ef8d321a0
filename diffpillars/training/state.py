"""Everything that changes during a run: the model, its EMA, its optimisers and the step."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from diffpillars.errors import InputError
from diffpillars.models.base import Model
from diffpillars.models.recipe import TrainConfig
from diffpillars.training.distributed import SINGLE_PROCESS, ProcessGroup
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
        self.optimizers = {
            name: Optimizer(objective, group, dtype, is_whole_model=objective.module is model)
            for name, objective in model.objectives(config).items()
        }
        self.has_failed = torch.zeros((), device=self.device)
        """Set once a loss or a gradient is not finite, after which no parameter changes. The
        device reads it, so the host need not wait to find out."""

        self.ema = copy.deepcopy(model).eval().requires_grad_(False)
        tensors = model.state_dict(keep_vars=True)
        self._names = set(tensors)
        self._averaged: dict[str, Tensor] = {}
        self._unaveraged: dict[str, Tensor] = {}
        names = {own: name for name, own in self.ema.state_dict(keep_vars=True).items()}
        for own, name in names.items():  # which has tied weights once
            if tensors[name].requires_grad or (own.is_floating_point() and not own.isinf().any()):
                self._averaged[name] = own
            else:
                self._unaveraged[name] = own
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

    @torch.no_grad()
    def update_ema(self, rate: float | Tensor) -> None:
        averages = list(self._averaged.values())
        current = self._current(self._averaged)
        if isinstance(rate, Tensor):  # as in a CUDA graph. The fused lerp does not take one
            changes = torch._foreach_sub(current, averages)
            torch._foreach_mul_(changes, rate)
            torch._foreach_add_(averages, changes)
        else:
            torch._foreach_lerp_(averages, current, rate)

    @torch.no_grad()
    def copy_unaveraged(self) -> None:
        """Gives the EMA the buffers that cannot be averaged: counters and infinite masks."""
        current = self._current(self._unaveraged)
        for own, value in zip(self._unaveraged.values(), current, strict=True):
            own.copy_(value)

    def _current(self, names: Iterable[str]) -> list[Tensor]:
        """The model's tensors, looked up anew, since a step may replace a buffer or a `.data`."""
        tensors = self.model.state_dict(keep_vars=True)
        if changed := tensors.keys() ^ self._names:
            raise InputError(
                f"{type(self.model).__name__} gained or lost the tensor {min(changed)} during "
                "training, so it could not be saved: make every tensor in its constructor"
            )
        return [tensors[name] for name in names]

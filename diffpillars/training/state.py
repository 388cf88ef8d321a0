"""Everything that changes during a run: the model, its EMA, its optimisers and the step."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from diffpillars.errors import InputError
from diffpillars.io.weights import BF16_TAG
from diffpillars.models.base import Model
from diffpillars.models.recipe import TrainConfig
from diffpillars.training.distributed import SINGLE_PROCESS, ProcessGroup
from diffpillars.training.optimizer import Optimizer


class TrainState:
    """A run's model, the model's exponential moving average (EMA), its optimisers and its step."""

    def __init__(
        self,
        model: Model[Any],
        config: TrainConfig,
        data: Mapping[str, object] = {},
        group: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        """The state at step 0. `data` describes the data, so that no run resumes on other data."""
        self.model = model
        self.config = config
        self.data = data
        self.group = group
        self.step = 0
        self.device = model.device
        dtype = torch.bfloat16 if config.uses_bf16(self.device) else torch.float32
        self.batch_size = config.batch_size // group.world_size
        """The number of samples that this process takes in a step."""
        if config.accumulate > max(self.batch_size, 1):
            raise InputError(
                f"--training.accumulate cannot split a process's {self.batch_size} samples into "
                f"{config.accumulate} parts"
            )
        backbone = {p for name, p in model.named_parameters() if "backbone" in name.split(".")}
        if config.backbone_rate != 1 and not backbone:
            raise InputError(
                f"--training.backbone-rate needs a module named `backbone`, and "
                f"{type(model).__name__} has none"
            )
        self.optimizers = {
            name: Optimizer(objective, group, dtype, objective.module is model, backbone)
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
        ema_tensors = self.ema.state_dict(keep_vars=True)
        name_of = {tensor: name for name, tensor in ema_tensors.items()}  # tied weights count once
        for tensor, name in name_of.items():
            if tensors[name].requires_grad or _can_be_averaged(tensor):
                self._averaged[name] = tensor
            else:
                self._unaveraged[name] = tensor
        model.train()

    @property
    def progress(self) -> float:
        """The share of the run that is done."""
        return self.step / self.config.steps

    def rates(self) -> list[float]:
        """This step's learning rate for each optimiser, and then the EMA's rate, 1 − decay."""
        decay = min(self.config.ema_decay, self.step / (self.step + 10))
        configs = [optimizer.config for optimizer in self.optimizers.values()]
        learning_rates = [config.learning_rate_at(self.step) for config in configs]
        return [*learning_rates, 1 - decay]

    @torch.no_grad()
    def update_ema(self, rate: float | Tensor) -> None:
        """Moves each average towards the model's tensor, by this share of their difference."""
        averages = list(self._averaged.values())
        current = self._current(self._averaged)
        if isinstance(rate, Tensor):  # as in a CUDA graph. The fused lerp does not take one
            changes = torch._foreach_sub(current, averages)
            torch._foreach_mul_(changes, rate)
            torch._foreach_add_(averages, changes)
        else:
            torch._foreach_lerp_(averages, current, rate)

    @torch.no_grad()
    def complete_ema(self) -> None:
        """Gives the EMA its tags, and what cannot be averaged: counters and infinite masks."""
        self.ema.weights_tags = {BF16_TAG} if self.config.uses_bf16(self.device) else set()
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


def _can_be_averaged(buffer: Tensor) -> bool:
    """Whether a buffer is neither a counter nor a mask with infinities."""
    return buffer.is_floating_point() and not buffer.isinf().any()

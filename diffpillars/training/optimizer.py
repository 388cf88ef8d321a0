"""One of a model's objectives in training: its gradients, and its Adam, Muon or SGD."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from diffpillars.errors import InputError
from diffpillars.models.base import Objective
from diffpillars.structures import Batch
from diffpillars.training import muon
from diffpillars.training.adam import Adam
from diffpillars.training.distributed import ProcessGroup
from diffpillars.training.gradients import FlatGradients, Gradients
from diffpillars.training.sgd import SGD


class _Losses(nn.Module):
    """An objective's losses as a module's `forward`, which DistributedDataParallel needs."""

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.module, self.losses = objective.module, objective.losses

    def forward(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        terms = self.losses(batch, progress)
        values = terms.values() if isinstance(terms, Mapping) else ()
        if not values or not all(isinstance(x, Tensor) and x.dim() == 0 for x in values):
            raise InputError(
                f'losses must return scalar tensors by name, as {{"box": loss}}, got {terms!r:.200}'
            )
        return terms


class Optimizer:
    def __init__(self, objective: Objective, group: ProcessGroup, dtype: torch.dtype) -> None:
        """`dtype` is that of Muon's matrix products."""
        self.module, _, self.config = objective
        self.losses: nn.Module = _Losses(objective)
        if group.world_size > 1:
            self.losses = DistributedDataParallel(self.losses)
        parameters, config = list(self.module.parameters()), self.config
        matrices = {p: 0 for p in parameters if config.optimizer == "muon" and muon.is_suitable(p)}
        plain = {p: 0 for p in parameters if config.optimizer == "sgd"}
        rest = [p for p in parameters if p not in matrices and p not in plain]
        self.sgd = SGD([*plain], config.weight_decay)
        self.muon = muon.Muon([*matrices], config.weight_decay, dtype)
        self.adam = Adam(rest, config.weight_decay, decoupled=config.optimizer != "adam")
        is_alone_on_a_gpu = parameters[0].is_cuda and group.world_size == 1
        self.gradients = (FlatGradients if is_alone_on_a_gpu else Gradients)(self.module)

    def step(self, step: int, learning_rate: float | Tensor, has_failed: Tensor) -> None:
        """Moves the parameters that have gradients. None changes if `has_failed` is set."""
        self.adam.step(learning_rate, self.config.betas_at(step), has_failed)
        self.muon.step(learning_rate, has_failed)
        self.sgd.step(learning_rate, self.config.betas_at(step)[0], has_failed)

    def state_dict(self) -> dict[str, Tensor]:
        """The tensors of its state, as "<parameter's name>.<exp_avg, momentum, ...>"."""
        names: dict[Tensor, str] = {p: name for name, p in self.module.named_parameters()}
        momenta = *self.muon.momenta, *self.sgd.momenta
        states = [*self.adam.state, *({"momentum": each} for each in momenta)]
        parameters = *self.adam.parameters, *self.muon.parameters, *self.sgd.parameters
        pairs = zip(parameters, states, strict=True)
        return {f"{names[p]}.{key}": value for p, state in pairs for key, value in state.items()}

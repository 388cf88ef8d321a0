"""One of a model's objectives in training: its gradients, and its Adam, Muon or SGD."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from diffpillars.errors import InputError
from diffpillars.models.base import Objective
from diffpillars.models.recipe import TrainConfig
from diffpillars.runtime.graphs import is_capturing
from diffpillars.structures import Batch
from diffpillars.training import muon
from diffpillars.training.distributed import ProcessGroup

REPORTED = "metrics/"  # starts the name of a value of `losses` that is logged, and not optimised

ByFactor = dict[float, list[Tensor]]  # parameters, by the factor of their learning rate


class _Losses(nn.Module):
    """An objective's losses as a module's `forward`, which DistributedDataParallel needs."""

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.module = objective.module
        self.losses = objective.losses

    def forward(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        """The terms and then the reported numbers, all as scalar tensors."""
        given = self.losses(batch, progress)
        values = given if isinstance(given, Mapping) else {}
        terms = {name: x for name, x in values.items() if not str(name).startswith(REPORTED)}
        if not terms or not all(map(_is_scalar, terms.values())):
            raise InputError(
                f'losses must return scalar tensors by name, as {{"box": loss}}, got {given!r:.200}'
            )
        first = next(iter(terms.values()))
        for name in [name for name in values if name not in terms]:
            value = values[name]
            if isinstance(value, Real):
                terms[name] = first.new_full((), float(value), dtype=torch.float32)
            elif _is_scalar(value):
                terms[name] = value.detach().to(first.device, torch.float32)
            else:
                raise InputError(f"losses must report {name} as one number, got {value!r:.200}")
        return terms


def _is_scalar(value: object) -> bool:
    return isinstance(value, Tensor) and value.dim() == 0


class Optimizer:
    """Trains one objective's parameters, with Muon and with a fused Adam, AdamW or SGD."""

    def __init__(
        self,
        objective: Objective,
        group: ProcessGroup,
        dtype: torch.dtype,
        is_whole_model: bool,
        backbone: Collection[Tensor] = (),
    ) -> None:
        """Makes the optimisers' state. `dtype` is that of Muon's matrix products.

        The parameters in `backbone` learn at the config's `backbone_rate`.
        """
        self.module = objective.module
        self.config = objective.training
        self.is_whole_model = is_whole_model
        self.parameters: list[Tensor] = list(self.module.parameters())
        _make_dense(self.parameters)
        self.losses: nn.Module = _Losses(objective)
        if group.world_size > 1:
            self.losses = DistributedDataParallel(self.losses)

        matrices: ByFactor = defaultdict(list)
        others: ByFactor = defaultdict(list, {1.0: []})
        for parameter in self.parameters:
            factor = self.config.backbone_rate if parameter in backbone else 1.0
            if self.config.optimizer == "muon" and muon.is_suitable(parameter):
                matrices[factor].append(parameter)
            else:
                others[factor].append(parameter)
        self.muons = {
            factor: muon.Muon(parameters, self.config.weight_decay, dtype)
            for factor, parameters in matrices.items()
        }
        make_fused = _fused_sgd if self.config.optimizer == "sgd" else _fused_adam
        self.fused = make_fused(others, self.config)

    def accumulating(self) -> AbstractContextManager[object]:
        """Within it, the processes keep their gradients, and exchange them in a later pass."""
        is_shared = isinstance(self.losses, DistributedDataParallel)
        return self.losses.no_sync() if is_shared else nullcontext()  # type: ignore[operator]

    def clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def backward(self, loss: Tensor) -> None:
        """Computes the gradients of its own parameters, and of no others."""
        # Naming the inputs would rule out reentrant activation checkpointing.
        inputs = None if self.is_whole_model else [p for p in self.parameters if p.requires_grad]
        # On this thread, the backward finds the forward's data still in the core's cache.
        with torch.autograd.set_multithreading_enabled(False):
            loss.backward(inputs=inputs)

    def clip_gradients(self) -> Tensor:
        """Scales the gradients to a norm of at most `max_grad_norm`. Returns their old norm."""
        return nn.utils.clip_grad_norm_(self.parameters, self.config.max_grad_norm, foreach=True)

    def step(self, step: int, learning_rate: float | Tensor, has_failed: Tensor) -> None:
        """Moves the parameters that have gradients. None changes if `has_failed` is set."""
        betas = self.config.betas_at(step)
        for group in self.fused.param_groups:
            group["lr"] = _scaled(learning_rate, group["factor"])
            if self.config.optimizer == "sgd":
                group["momentum"] = betas[0]
            else:
                group["betas"] = betas
                # Fused Adam is the same either way, but warns if this is set outside a capture.
                group["capturable"] = is_capturing()
        # This is how torch's GradScaler has a fused optimiser skip a step without a wait.
        self.fused.found_inf = has_failed  # type: ignore[attr-defined]
        self.fused.step()
        for factor, each in self.muons.items():
            each.step(_scaled(learning_rate, factor), has_failed)

    def state_dict(self) -> dict[str, Tensor]:
        """The tensors of its state, as "<parameter's name>.<exp_avg, momentum, ...>"."""
        names: dict[Tensor, str] = {p: name for name, p in self.module.named_parameters()}
        tensors = {}
        for parameter, state in self.fused.state.items():
            for key, tensor in state.items():
                tensors[f"{names[parameter]}.{key.removesuffix('_buffer')}"] = tensor
        for each in self.muons.values():
            for parameter, momentum in zip(each.parameters, each.momenta, strict=True):
                tensors[f"{names[parameter]}.momentum"] = momentum
        return tensors


def _scaled(learning_rate: float | Tensor, factor: float) -> float | Tensor:
    return learning_rate if factor == 1 else learning_rate * factor


def _make_dense(parameters: Sequence[Tensor]) -> None:
    """Gives memory of its own to each parameter that is a slice, as fused kernels need."""
    for parameter in parameters:
        if torch.empty_like(parameter, device="meta").stride() != parameter.stride():
            parameter.data = parameter.detach().clone()


def _groups(parameters: ByFactor, config: TrainConfig) -> list[dict[str, Any]]:
    """torch's parameter groups: for each rate, the matrices with weight decay, and the rest."""
    groups = []
    for factor, members in parameters.items():
        matrices = [p for p in members if p.dim() > 1]
        vectors = [p for p in members if p.dim() <= 1]
        groups.append({"params": matrices, "factor": factor, "weight_decay": config.weight_decay})
        groups.append({"params": vectors, "factor": factor, "weight_decay": 0.0})
    return groups


def _fused_adam(parameters: ByFactor, config: TrainConfig) -> torch.optim.Optimizer:
    """Adam or AdamW. Its state exists from the start, so that a checkpoint can be copied in."""
    kind = torch.optim.Adam if config.optimizer == "adam" else torch.optim.AdamW
    adam = kind(_groups(parameters, config), fused=True)
    for parameter in chain(*parameters.values()):
        adam.state[parameter] = {
            "step": parameter.new_zeros((), dtype=torch.float32),
            "exp_avg": torch.zeros_like(parameter),
            "exp_avg_sq": torch.zeros_like(parameter),
        }
    return adam


def _fused_sgd(parameters: ByFactor, config: TrainConfig) -> torch.optim.Optimizer:
    """SGD with momentum. Its state exists from the start, so that a checkpoint can be copied in."""
    sgd = torch.optim.SGD(_groups(parameters, config), fused=True)
    for parameter in chain(*parameters.values()):
        sgd.state[parameter] = {"momentum_buffer": torch.zeros_like(parameter)}
    return sgd

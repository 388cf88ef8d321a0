"""One of a model's objectives in training: its gradients, and its Adam, Muon or SGD."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from diffpillars.devices import is_capturing
from diffpillars.errors import InputError
from diffpillars.models.base import Objective
from diffpillars.models.recipe import TrainConfig
from diffpillars.structures import Batch
from diffpillars.training import muon
from diffpillars.training.distributed import ProcessGroup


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
    def __init__(
        self, objective: Objective, group: ProcessGroup, dtype: torch.dtype, is_whole_model: bool
    ) -> None:
        """`dtype` is that of Muon's matrix products."""
        self.module, _, self.config = objective
        self.is_whole_model = is_whole_model
        self.parameters: list[Tensor] = list(self.module.parameters())
        _make_dense(self.parameters)
        self.losses: nn.Module = _Losses(objective)
        if group.world_size > 1:
            self.losses = DistributedDataParallel(self.losses)

        uses_muon = self.config.optimizer == "muon"
        matrices = [p for p in self.parameters if uses_muon and muon.is_suitable(p)]
        others = [p for p in self.parameters if not (uses_muon and muon.is_suitable(p))]
        self.muon = muon.Muon(matrices, self.config.weight_decay, dtype)
        make_fused = _fused_sgd if self.config.optimizer == "sgd" else _fused_adam
        self.fused = make_fused(others, self.config)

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
        """Scales them to a norm of at most `max_grad_norm`. Returns the norm that they had."""
        return nn.utils.clip_grad_norm_(self.parameters, self.config.max_grad_norm, foreach=True)

    def step(self, step: int, learning_rate: float | Tensor, has_failed: Tensor) -> None:
        """Moves the parameters that have gradients. None changes if `has_failed` is set."""
        betas = self.config.betas_at(step)
        for group in self.fused.param_groups:
            group["lr"] = learning_rate
            if self.config.optimizer == "sgd":
                group["momentum"] = betas[0]
            else:
                group["betas"] = betas
                # Fused Adam is the same either way, but warns if this is set outside a capture.
                group["capturable"] = is_capturing()
        # This is how torch's GradScaler has a fused optimiser skip a step without a wait.
        self.fused.found_inf = has_failed  # type: ignore[attr-defined]
        self.fused.step()
        self.muon.step(learning_rate, has_failed)

    def state_dict(self) -> dict[str, Tensor]:
        """The tensors of its state, as "<parameter's name>.<exp_avg, momentum, ...>"."""
        names: dict[Tensor, str] = {p: name for name, p in self.module.named_parameters()}
        tensors = {}
        for parameter, state in self.fused.state.items():
            for key, tensor in state.items():
                tensors[f"{names[parameter]}.{key.removesuffix('_buffer')}"] = tensor
        for parameter, momentum in zip(self.muon.parameters, self.muon.momenta, strict=True):
            tensors[f"{names[parameter]}.momentum"] = momentum
        return tensors


def _make_dense(parameters: Sequence[Tensor]) -> None:
    """Fused kernels walk a tensor's memory, so a slice of a larger one gets memory of its own."""
    for parameter in parameters:
        if torch.empty_like(parameter, device="meta").stride() != parameter.stride():
            parameter.data = parameter.detach().clone()


def _groups(parameters: Sequence[Tensor], config: TrainConfig) -> list[dict[str, Any]]:
    """Only matrices decay."""
    return [
        {"params": [p for p in parameters if p.dim() > 1], "weight_decay": config.weight_decay},
        {"params": [p for p in parameters if p.dim() <= 1], "weight_decay": 0.0},
    ]


def _fused_adam(parameters: Sequence[Tensor], config: TrainConfig) -> torch.optim.Optimizer:
    """Adam or AdamW. Its state exists from the start, so that a checkpoint can be copied in."""
    kind = torch.optim.Adam if config.optimizer == "adam" else torch.optim.AdamW
    adam = kind(_groups(parameters, config), fused=True)
    for parameter in parameters:
        adam.state[parameter] = {
            "step": parameter.new_zeros((), dtype=torch.float32),
            "exp_avg": torch.zeros_like(parameter),
            "exp_avg_sq": torch.zeros_like(parameter),
        }
    return adam


def _fused_sgd(parameters: Sequence[Tensor], config: TrainConfig) -> torch.optim.Optimizer:
    """SGD with momentum. Its state exists from the start, so that a checkpoint can be copied in."""
    sgd = torch.optim.SGD(_groups(parameters, config), fused=True)
    for parameter in parameters:
        sgd.state[parameter] = {"momentum_buffer": torch.zeros_like(parameter)}
    return sgd

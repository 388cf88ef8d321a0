"""Everything that a run needs to continue, and its checkpoint file."""

import copy
import json
from collections.abc import Mapping
from dataclasses import asdict
from functools import reduce
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from diffpillars.data.samples import Batch
from diffpillars.files import read_tensors, reading, write_tensors
from diffpillars.models.recipe import TrainConfig
from diffpillars.training import muon
from diffpillars.training.team import ALONE, Team

FORMAT_VERSION = 1
BOX_LIMITS = (  # no tensor depends on how many boxes a model keeps, so a resumed run may change it
    *("model.max_objects", "model.layout.max_objects", "model.candidates"),
    *("model.rcnn.candidates", "model.rcnn.proposals"),
)


def _flattened(tree: Any, prefix: str = "") -> dict[str, Any]:
    if not isinstance(tree, dict):
        return {prefix.lstrip("."): tree}
    return {k: v for key in tree for k, v in _flattened(tree[key], f"{prefix}.{key}").items()}


def _completed(config: Any, saved: dict[str, Any], prefix: str) -> dict[str, Any]:
    """The config that a checkpoint holds under `prefix`, with defaults for fields it predates."""
    tree: dict[str, Any] = {}
    for name, value in _under(f"{prefix}.", saved).items():
        *groups, last = name.split(".")
        reduce(lambda node, group: node.setdefault(group, {}), groups, tree)[last] = value
    return _plain({prefix: asdict(msgspec.convert(tree, type(config)))})


def _plain(recipe: dict[str, Any]) -> dict[str, Any]:
    return _flattened(json.loads(msgspec.json.encode(recipe)))


def _under(prefix: str, values: dict[str, Any]) -> dict[str, Any]:
    return {k.removeprefix(prefix): v for k, v in values.items() if k.startswith(prefix)}


class _Losses(nn.Module):
    """DistributedDataParallel watches `forward` alone."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model: Any = model

    def forward(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        return self.model.losses(batch, progress)


class TrainState:
    """A model, its moving average, its optimisers and the count of steps taken."""

    def __init__(
        self,
        model: nn.Module,
        config: TrainConfig,
        data: Mapping[str, object] = {},
        team: Team = ALONE,
    ) -> None:
        """`data` describes the training data, so that a run cannot resume on other data."""
        self.model, self.config, self.data, self.team, self.step = model, config, data, team, 0
        self.losses: nn.Module = _Losses(model)
        if team.size > 1:
            self.losses = DistributedDataParallel(self.losses)
        self.average = copy.deepcopy(model).eval().requires_grad_(False)

        matrices = [p for p in model.parameters() if config.optimizer == "muon" and muon.suits(p)]
        is_low = config.uses_bf16(next(model.parameters()).device)
        self.muon = muon.Muon(
            matrices, config.weight_decay, torch.bfloat16 if is_low else torch.float32
        )
        rest = [p for p in model.parameters() if not any(p is matrix for matrix in matrices)]
        groups: list[dict[str, Any]] = [
            {"params": [p for p in rest if p.dim() > 1]},
            {"params": [p for p in rest if p.dim() <= 1], "weight_decay": 0.0},
        ]
        adam = torch.optim.Adam if config.optimizer == "adam" else torch.optim.AdamW
        self.optimizer = adam(
            groups, config.learning_rate, config.betas, weight_decay=config.weight_decay, fused=True
        )
        pairs = zip(self.average.state_dict().values(), model.state_dict().values(), strict=True)
        self._means, self._current = zip(
            *(p for p in pairs if p[0].is_floating_point()), strict=True
        )
        self._has_failed = torch.zeros((), device=self._means[0].device)

    @torch.no_grad()
    def advance(self, is_finite: Tensor) -> None:
        """Applies the gradients, then updates the average, whose memory grows with the run.

        Once `is_finite` has been false, the parameters stay as they are. The device decides that,
        by the flag that loss scaling uses, so the host need not wait to find out.
        """
        rate = self.config.learning_rate_at(self.step)
        for group in self.optimizer.param_groups:
            group["lr"], group["betas"] = rate, self.config.betas_at(self.step)
        self.optimizer.found_inf = self._has_failed.masked_fill_(~is_finite, 1)  # type: ignore[attr-defined]
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.muon.step(rate, self._has_failed)
        decay = min(self.config.ema_decay, self.step / (self.step + 10))
        torch._foreach_lerp_(self._means, self._current, 1 - decay)
        self.step += 1

    def save(self, path: Path) -> None:
        parts = {
            "model": self.model.state_dict(),
            "average": self.average.state_dict(),
            "optimizer": self.optimizer.state_dict()["state"],
            "muon": dict(enumerate(self.muon.momenta)),
        }
        metadata = {"step": self.step, "recipe": json.dumps(self._recipe())}
        metadata["model"] = type(self.model).__name__
        write_tensors(path, _flattened(parts), format_version=FORMAT_VERSION, **metadata)

    def load(self, path: Path) -> None:
        with reading(path, "checkpoint", KeyError, RuntimeError):
            tensors, metadata = read_tensors(path, FORMAT_VERSION)
            if "step" not in metadata:
                raise ValueError("it holds weights alone, with no training state")
            self.step = int(metadata["step"])
            kinds = metadata.get("model", "DiffusionPillars"), type(self.model).__name__
            if kinds[0] != kinds[1]:
                raise ValueError(f"it is that of a {kinds[0]}, not of a {kinds[1]}")
            self._require_same_recipe(json.loads(metadata["recipe"]))
            self.model.load_state_dict(_under("model.", tensors))
            self.average.load_state_dict(_under("average.", tensors))

            optimizer = self.optimizer.state_dict()
            parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
            for i, parameter in enumerate(parameters):
                # The fused optimiser walks memory, so moments need their parameter's strides.
                optimizer["state"][i] = {
                    name: t if name == "step" else torch.empty_like(parameter).copy_(t)
                    for name, t in _under(f"optimizer.{i}.", tensors).items()
                }
            self.optimizer.load_state_dict(optimizer)
            for i, momentum in enumerate(self.muon.momenta):
                momentum.copy_(tensors[f"muon.{i}"])

    def _recipe(self) -> dict[str, Any]:
        return _plain({"model": self.model.config, "training": self.config, **self.data})

    def _require_same_recipe(self, saved: dict[str, Any]) -> None:
        saved |= _completed(self.model.config, saved, "model")
        saved |= _completed(self.config, saved, "training")
        free = ("training.steps", "training.checkpoint_every", "training.precision", *BOX_LIMITS)
        for name, value in self._recipe().items():
            if name not in free and saved.get(name, value) != value:
                raise ValueError(f"it was trained with {name} = {saved[name]}, not {value}")
        if saved["training.steps"] > self.config.steps:
            raise ValueError(
                f"its run has training.steps = {saved['training.steps']}, "
                f"which may grow but not fall to {self.config.steps}"
            )

"""Everything that a run needs to continue, and its checkpoint file."""

import copy
import json
from collections.abc import Mapping
from dataclasses import asdict
from functools import reduce
from operator import eq
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from diffpillars.data.samples import Batch
from diffpillars.files import read_tensors, reading, write_tensors
from diffpillars.models.recipe import TrainConfig
from diffpillars.training import muon
from diffpillars.training.adam import Adam
from diffpillars.training.gradients import FlatGradients, Gradients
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


class Rates(NamedTuple):
    """What changes from step to step. A CUDA graph reads them from tensors on the device."""

    learning: float | Tensor
    averaging: float | Tensor  # the share of the way that the average moves towards the model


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

        parameters = list(model.parameters())
        self.device = parameters[0].device
        is_muon = [config.optimizer == "muon" and muon.suits(p) for p in parameters]
        matrices, rest = (
            [p for p, flag in zip(parameters, is_muon, strict=True) if flag == wanted]
            for wanted in (True, False)
        )
        low = torch.bfloat16 if config.uses_bf16(self.device) else torch.float32
        self.muon = muon.Muon(matrices, config.weight_decay, low)
        is_alone_on_a_gpu = self.device.type == "cuda" and team.size == 1
        self.gradients = (FlatGradients if is_alone_on_a_gpu else Gradients)(model)
        self.adam = Adam(rest, config.weight_decay, decoupled=config.optimizer != "adam")
        pairs = zip(self.average.state_dict().values(), model.state_dict().values(), strict=True)
        self._means, self._current = zip(
            *(p for p in pairs if p[0].is_floating_point()), strict=True
        )
        self._has_failed = torch.zeros((), device=self.device)

    @property
    def progress(self) -> float:
        """The share of the run that is done."""
        return self.step / self.config.steps

    def rates(self) -> Rates:
        """This step's. The average's memory grows with the run."""
        decay = min(self.config.ema_decay, self.step / (self.step + 10))
        return Rates(self.config.learning_rate_at(self.step), 1 - decay)

    def compile(self) -> None:
        """Runs the model's networks under `torch.compile`, which casts their weights itself."""
        self.model.compile_networks()  # type: ignore[operator]
        self.gradients = Gradients(self.model)

    @torch.no_grad()
    def apply_gradients(self, is_finite: Tensor, rates: Rates) -> None:
        """Moves the parameters, and then updates the average.

        Once `is_finite` has been false, the parameters stay as they are. The device decides that,
        by the flag that loss scaling uses, so the host need not wait to find out.
        """
        self._has_failed.masked_fill_(~is_finite, 1)
        self.adam.step(rates.learning, self.config.betas_at(self.step), self._has_failed)
        self.muon.step(rates.learning, self._has_failed)
        if isinstance(rates.averaging, Tensor):  # which the fused lerp does not take
            changes = torch._foreach_sub(self._current, self._means)
            torch._foreach_mul_(changes, rates.averaging)
            torch._foreach_add_(self._means, changes)
        else:
            torch._foreach_lerp_(self._means, self._current, rates.averaging)

    def save(self, path: Path) -> None:
        parts = {
            "model": self.model.state_dict(),
            "average": self.average.state_dict(),
            "optimizer": dict(enumerate(self.adam.state)),
            "muon": dict(enumerate(self.muon.momenta)),
        }
        metadata = {"step": self.step, "recipe": json.dumps(self._recipe())}
        metadata["model"] = type(self.model).__name__
        write_tensors(path, _flattened(parts), format_version=FORMAT_VERSION, **metadata)

    def load(self, path: Path, is_mended: bool = False) -> None:
        """If the data `is_mended`, only its labels must be as they were."""
        with reading(path, "checkpoint", KeyError, RuntimeError):
            tensors, metadata = read_tensors(path, FORMAT_VERSION)
            if "step" not in metadata:
                raise ValueError("it holds weights alone, with no training state")
            self.step = int(metadata["step"])
            kinds = metadata.get("model", "DiffusionPillars"), type(self.model).__name__
            if kinds[0] != kinds[1]:
                raise ValueError(f"it is that of a {kinds[0]}, not of a {kinds[1]}")
            self._require_same_recipe(json.loads(metadata["recipe"]), is_mended)
            self.model.load_state_dict(_under("model.", tensors))
            self.average.load_state_dict(_under("average.", tensors))

            for i, moments in enumerate(self.adam.state):
                for name, moment in moments.items():  # a frozen parameter may have none saved
                    moment.copy_(tensors.get(f"optimizer.{i}.{name}", torch.zeros(())))
            for i, momentum in enumerate(self.muon.momenta):
                momentum.copy_(tensors[f"muon.{i}"])

    def _recipe(self) -> dict[str, Any]:
        return _plain({"model": self.model.config, "training": self.config, **self.data})

    def _require_same_recipe(self, saved: dict[str, Any], is_mended: bool) -> None:
        saved |= _completed(self.model.config, saved, "model")
        saved |= _completed(self.config, saved, "training")
        free = ("training.steps", "training.checkpoint_every", "training.precision", *BOX_LIMITS)
        recipe = self._recipe()
        if "content" in saved and "content" in recipe:  # which version 0.4.0 did not record
            same_labels, same_pixels = map(eq, saved["content"].split(), recipe["content"].split())
            if not (same_labels and (same_pixels or is_mended)):
                raise ValueError(
                    f"it was trained on other data: the {'images' if same_labels else 'labels'} of "
                    f"{recipe['data']} are not those that {saved['data']} had. To go on from its "
                    "weights, start a run with --init"
                )
            saved |= {name: recipe[name] for name in ("data", "content")}
        for name, value in recipe.items():
            if name not in free and saved.get(name, value) != value:
                raise ValueError(f"it was trained with {name} = {saved[name]}, not {value}")
        if saved["training.steps"] > self.config.steps:
            raise ValueError(
                f"its run has training.steps = {saved['training.steps']}, "
                f"which may grow but not fall to {self.config.steps}"
            )

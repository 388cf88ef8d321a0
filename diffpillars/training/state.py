"""Everything that a run needs to continue, and its checkpoint file."""

import copy
import json
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from diffpillars.files import read_tensors, reading, write_tensors
from diffpillars.training.config import TrainConfig

FORMAT_VERSION = 1


def _flattened(tree: Any, prefix: str = "") -> dict[str, Any]:
    if not isinstance(tree, dict):
        return {prefix.lstrip("."): tree}
    return {k: v for key in tree for k, v in _flattened(tree[key], f"{prefix}.{key}").items()}


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {k.removeprefix(prefix): t for k, t in tensors.items() if k.startswith(prefix)}


class TrainState:
    """A model, its moving average, its optimiser and the count of steps taken."""

    def __init__(self, model: nn.Module, config: TrainConfig, data: str = "") -> None:
        """`data` names the training data, so that a run cannot resume on other data by mistake."""
        self.model, self.config, self.data, self.step = model, config, data, 0
        self.average = copy.deepcopy(model).eval().requires_grad_(False)
        groups: list[dict[str, Any]] = [
            {"params": [p for p in model.parameters() if p.dim() > 1]},
            {"params": [p for p in model.parameters() if p.dim() <= 1], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(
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
        for group in self.optimizer.param_groups:
            group["lr"] = self.config.learning_rate_at(self.step)
        self.optimizer.found_inf = self._has_failed.masked_fill_(~is_finite, 1)  # type: ignore[attr-defined]
        self.optimizer.step()
        self.optimizer.zero_grad()
        decay = min(self.config.ema_decay, self.step / (self.step + 10))
        torch._foreach_lerp_(self._means, self._current, 1 - decay)
        self.step += 1

    def save(self, path: Path) -> None:
        parts = {
            "model": self.model.state_dict(),
            "average": self.average.state_dict(),
            "optimizer": self.optimizer.state_dict()["state"],
        }
        metadata = {"step": self.step, "recipe": json.dumps(self._recipe())}
        write_tensors(path, _flattened(parts), format_version=FORMAT_VERSION, **metadata)

    def load(self, path: Path) -> None:
        with reading(path, "checkpoint", KeyError, RuntimeError):
            tensors, metadata = read_tensors(path, FORMAT_VERSION)
            if "step" not in metadata:
                raise ValueError("it holds weights alone, with no training state")
            self.step = int(metadata["step"])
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

    def _recipe(self) -> dict[str, Any]:
        recipe = {"model": self.model.config, "training": self.config, "data": self.data}
        return _flattened(json.loads(msgspec.json.encode(recipe)))

    def _require_same_recipe(self, saved: dict[str, Any]) -> None:
        free = ("training.steps", "training.checkpoint_every", "training.precision")
        for name, value in self._recipe().items():
            if name not in free and saved.get(name, value) != value:
                raise ValueError(f"it was trained with {name} = {saved[name]}, not {value}")
        if saved["training.steps"] > self.config.steps:
            raise ValueError(
                f"its run has training.steps = {saved['training.steps']}, "
                f"which may grow but not fall to {self.config.steps}"
            )

"""Checkpoints: a `TrainState` as float32 safetensors, with the recipe that it must resume under."""

import json
from dataclasses import asdict, is_dataclass
from functools import reduce
from operator import eq
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from diffpillars.errors import InputError, error_context
from diffpillars.files import read_tensors, reading, write_tensors
from diffpillars.models.base import Model
from diffpillars.models.weights import misfit, renamed
from diffpillars.training.damage import signs_of_damage
from diffpillars.training.state import TrainState

FORMAT_VERSION = 2
MAY_CHANGE = "training.steps", "training.checkpoint_every", "training.precision"


def save_checkpoint(state: TrainState, path: Path) -> None:
    metadata = {"step": state.step, "recipe": json.dumps(_flat_recipe(state))}
    metadata["model"] = type(state.model).__name__
    metadata["precision"] = "bf16" if state.ema.trained_in_bf16 else "fp32"
    write_tensors(path, _tensors(state), format_version=FORMAT_VERSION, **metadata)


def load_checkpoint(
    state: TrainState, path: Path, is_repaired: bool = False, weights: Path | None = None
) -> None:
    """Continues from a file. If the data `is_repaired`, only its labels must be as they were.

    A checkpoint without a digest is compared with the run's `weights` file.
    """
    with reading(path, "checkpoint", KeyError, RuntimeError):
        tensors, metadata, saved_recipe = _read(path)
        own = type(state.model).__name__
        if (saved := metadata.get("model", own)) != own:  # the first releases did not record it
            raise ValueError(f"it is that of a {saved}, not of a {own}")
        saved_recipe |= _with_defaults(state.model.config, saved_recipe, "model")
        saved_recipe |= _with_defaults(state.config, saved_recipe, "training")
        step = int(metadata["step"])
        if not 0 <= step <= saved_recipe["training.steps"]:
            raise ValueError(f"it is corrupt: its step, {step}, is not one of its run")
    with error_context(f"cannot resume from {path}"):
        _require_same_recipe(state, saved_recipe, is_repaired)
    with reading(path, "checkpoint", KeyError):
        if metadata["format_version"] == "1":
            tensors = _from_version_1(state, tensors)
        wanted = _tensors(state)
        if name := misfit(wanted, tensors):
            raise ValueError(f"it does not fit the model, whose tensor {name} differs")
        if "digest" not in metadata:
            for sign in signs_of_damage(state, tensors, step, weights):
                raise ValueError(f"it is corrupt: {sign}")
    for name, tensor in wanted.items():
        tensor.copy_(tensors[name])
    state.step = step
    state.ema.trained_in_bf16 = metadata.get("precision") == "bf16"


def saved_config(path: Path, model: Model[Any]) -> Any:
    """The config of a checkpoint's model, or None if that is no config for this model's class."""
    with reading(path, "checkpoint", KeyError, RuntimeError):
        _, _, recipe = _read(path)
    try:
        return _config(type(model.config), recipe, "model")
    except msgspec.ValidationError:  # `load_checkpoint` says what is wrong
        return None


def _read(path: Path) -> tuple[dict[str, Tensor], dict[str, str], dict[str, Any]]:
    """A checkpoint's tensors, metadata and flat recipe. Call it within `reading`."""
    tensors, metadata = read_tensors(path, FORMAT_VERSION)
    if "step" not in metadata:
        raise ValueError("it holds weights alone, with no training state")
    return tensors, metadata, msgspec.convert(json.loads(metadata["recipe"]), dict)


def _flat_recipe(state: TrainState) -> dict[str, Any]:
    """The model's config, the training config and the data's description, by dotted names."""
    return _as_json({"model": state.model.config, "training": state.config, **state.data})


def _tensors(state: TrainState) -> dict[str, Tensor]:
    parts = {"model": state.model.state_dict(), "ema": state.ema.state_dict()}
    for name, optimizer in state.optimizers.items():
        parts[f"optimizer.{name}".rstrip(".")] = optimizer.state_dict()
    return _flattened(parts)


def _from_version_1(state: TrainState, saved: dict[str, Tensor]) -> dict[str, Tensor]:
    """Version 1 called the EMA "average", and numbered the optimisers' state by parameter."""
    saved = renamed(saved, state.model.version_1_names)
    tensors = {name: t for name, t in saved.items() if name.startswith("model.")}
    tensors |= {f"ema.{name}": t for name, t in _under("average.", saved).items()}
    (optimizer,) = state.optimizers.values()
    names: dict[Tensor, str] = {p: name for name, p in state.model.named_parameters()}
    numbered = [p for group in optimizer.fused.param_groups for p in group["params"]]
    for i, parameter in enumerate(numbered):
        for key, own in optimizer.fused.state[parameter].items():  # a frozen one has none saved
            given = saved.get(f"optimizer.{i}.{key}", torch.zeros_like(own))
            tensors[f"optimizer.{names[parameter]}.{key}"] = given
    for i, parameter in enumerate(optimizer.muon.parameters):
        tensors[f"optimizer.{names[parameter]}.momentum"] = saved[f"muon.{i}"]
    return tensors


def _require_same_recipe(state: TrainState, saved: dict[str, Any], is_repaired: bool) -> None:
    recipe = _flat_recipe(state)
    if "content" in saved and "content" in recipe:  # version 1 did not record it
        same_labels, _, same_images = map(
            eq, *(x["content"].partition(" ") for x in (saved, recipe))
        )
        if not (same_labels and (same_images or is_repaired)):
            raise InputError(
                f"it was trained on other data: the {'images' if same_labels else 'labels'} of "
                f"{recipe['data']} are not those that {saved['data']} had. To go on from its "
                "weights, start a run with --init"
            )
        saved |= {name: recipe[name] for name in ("data", "content")}
    may_change = (*MAY_CHANGE, *(f"model.{name}" for name in state.model.inference_fields))
    for name, value in recipe.items():
        if name not in may_change and saved.get(name, value) != value:
            raise InputError(f"it was trained with {name} = {saved[name]}, not {value}")
    if saved["training.steps"] > state.config.steps:
        raise InputError(
            f"its run has training.steps = {saved['training.steps']}, "
            f"which may grow but not fall to {state.config.steps}"
        )


def _with_defaults(config: Any, saved: dict[str, Any], prefix: str) -> dict[str, Any]:
    """The config that a checkpoint holds under `prefix`, with defaults for any newer fields."""
    if not is_dataclass(config):
        return {}
    return _as_json({prefix: asdict(_config(type(config), saved, prefix))})


def _config(kind: type, saved: dict[str, Any], prefix: str) -> Any:
    tree: dict[str, Any] = {}
    for name, value in _under(f"{prefix}.", saved).items():
        *groups, last = name.split(".")
        reduce(lambda node, group: node.setdefault(group, {}), groups, tree)[last] = value
    return msgspec.convert(tree, kind)


def _as_json(recipe: dict[str, Any]) -> dict[str, Any]:
    return _flattened(json.loads(msgspec.json.encode(recipe)))


def _flattened(tree: Any, prefix: str = "") -> dict[str, Any]:
    if not isinstance(tree, dict):
        return {prefix.lstrip("."): tree}
    return {k: v for key in tree for k, v in _flattened(tree[key], f"{prefix}.{key}").items()}


def _under(prefix: str, values: dict[str, Any]) -> dict[str, Any]:
    return {k.removeprefix(prefix): v for k, v in values.items() if k.startswith(prefix)}

"""Checkpoints: a `TrainState` as float32 safetensors, with the recipe that it must resume under."""

import json
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any

import msgspec
from torch import Tensor

from diffpillars.errors import InputError, error_context
from diffpillars.files import read_tensors, reading, write_tensors
from diffpillars.io.migrations.checkpoints import migrate_version_1
from diffpillars.io.migrations.models import migrate_config, migrate_tensors, stored_tags
from diffpillars.io.weights import misfit
from diffpillars.models.base import Model
from diffpillars.training.damage import signs_of_damage
from diffpillars.training.state import TrainState

FORMAT_VERSION = 3
MAY_CHANGE = (
    "training.steps",
    "training.checkpoint_every",
    "training.precision",
    "training.accumulate",
)


def save_checkpoint(state: TrainState, path: Path) -> None:
    """Writes everything that a run needs in order to go on from this step."""
    write_tensors(
        path,
        _tensors(state),
        format_version=FORMAT_VERSION,
        step=state.step,
        recipe=json.dumps(_flat_recipe(state)),
        model=type(state.model).__name__,
        tags=" ".join(sorted(state.ema.weights_tags)),
    )


def load_checkpoint(
    state: TrainState, path: Path, is_repaired: bool = False, weights: Path | None = None
) -> None:
    """Continues from a file. If the data `is_repaired`, only its labels must be as they were.

    A checkpoint without a digest is compared with the run's `weights` file.
    """
    with reading(path, "checkpoint", KeyError, RuntimeError):
        tensors, metadata, saved_recipe = _read(path, type(state.model))
        own = type(state.model).__name__
        saved = metadata.get("model", own)  # the first releases did not record it
        if saved != own:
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
            tensors = migrate_version_1(tensors, *_optimizer_layout(state))
        wanted = _tensors(state)
        if name := misfit(wanted, tensors):
            raise ValueError(f"it does not fit the model, whose tensor {name} differs")
        if "digest" not in metadata:
            sign = next(signs_of_damage(state, tensors, step, weights), None)
            if sign is not None:
                raise ValueError(f"it is corrupt: {sign}")
    for name, tensor in wanted.items():
        tensor.copy_(tensors[name])
    state.step = step
    state.ema.weights_tags = stored_tags(metadata)


def saved_config(path: Path, model: Model[Any]) -> Any:
    """The config of a checkpoint's model, or None if that is no config for this model's class."""
    with reading(path, "checkpoint", KeyError, RuntimeError):
        _, _, recipe = _read(path, type(model))
    try:
        return _config(type(model.config), recipe, "model")
    except msgspec.ValidationError:  # `load_checkpoint` says what is wrong
        return None


def _read(path: Path, kind: type) -> tuple[dict[str, Tensor], dict[str, str], dict[str, Any]]:
    """The tensors, metadata and flat recipe for a model of this class. Call it within `reading`."""
    tensors, metadata = read_tensors(path, FORMAT_VERSION)
    if "step" not in metadata:
        raise ValueError("it holds weights alone, with no training state")
    version = json.loads(metadata["format_version"])
    recipe = msgspec.convert(json.loads(metadata["recipe"]), dict)
    recipe |= flattened({"model": migrate_config(kind, _under("model.", recipe), version)})
    return migrate_tensors(kind, tensors, version), metadata, recipe


def _flat_recipe(state: TrainState) -> dict[str, Any]:
    """The model's config, the training config and the data's description, by dotted names."""
    return _as_json({"model": state.model.config, "training": state.config, **state.data})


def _tensors(state: TrainState) -> dict[str, Tensor]:
    """The tensors of the model, its EMA and its optimisers, by dotted names."""
    parts = {"model": state.model.state_dict(), "ema": state.ema.state_dict()}
    for name, optimizer in state.optimizers.items():
        parts[f"optimizer.{name}" if name else "optimizer"] = optimizer.state_dict()
    return flattened(parts)


def _optimizer_layout(state: TrainState) -> tuple[dict[str, dict[str, Tensor]], list[str]]:
    """AdamW's state by its parameters' names, and the names of Muon's parameters, both in order."""
    (optimizer,) = state.optimizers.values()
    names: dict[Tensor, str] = {p: name for name, p in state.model.named_parameters()}
    parameters = [p for group in optimizer.fused.param_groups for p in group["params"]]
    adam = {names[p]: optimizer.fused.state[p] for p in parameters}
    return adam, [names[p] for muon in optimizer.muons.values() for p in muon.parameters]


def _require_same_recipe(state: TrainState, saved: dict[str, Any], is_repaired: bool) -> None:
    """Raises if the run differs from the saved one in more than a resumed run may."""
    recipe = _flat_recipe(state)
    if "content" in saved and "content" in recipe:  # version 1 did not record it
        saved_labels, _, saved_images = saved["content"].partition(" ")
        labels, _, images = recipe["content"].partition(" ")
        same_labels = saved_labels == labels
        same_images = saved_images == images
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
    """The config of this class whose fields a flat recipe holds under `prefix`."""
    tree: dict[str, Any] = {}
    for name, value in _under(f"{prefix}.", saved).items():
        *groups, last = name.split(".")
        node = tree
        for group in groups:
            node = node.setdefault(group, {})
        node[last] = value
    return msgspec.convert(tree, kind)


def _as_json(recipe: dict[str, Any]) -> dict[str, Any]:
    """The recipe's values by dotted names, as they are after a round trip through JSON."""
    return flattened(json.loads(msgspec.json.encode(recipe)))


def flattened(tree: Any, prefix: str = "") -> dict[str, Any]:
    """The leaves of nested dictionaries, by dotted names."""
    if not isinstance(tree, dict):
        return {prefix.lstrip("."): tree}
    leaves: dict[str, Any] = {}
    for key, branch in tree.items():
        leaves |= flattened(branch, f"{prefix}.{key}")
    return leaves


def _under(prefix: str, values: dict[str, Any]) -> dict[str, Any]:
    """The values whose names start with `prefix`, by the rest of their names."""
    return {
        name.removeprefix(prefix): value
        for name, value in values.items()
        if name.startswith(prefix)
    }

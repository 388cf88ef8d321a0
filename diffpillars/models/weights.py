"""Weights files: safetensors that carry their config and a format version."""

import hashlib
import inspect
import json
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import SafetensorError
from torch import Tensor

from diffpillars.errors import InputError
from diffpillars.files import ASSETS, read_tensors, reading, write_tensors

FORMAT_VERSION = 2  # version 1 has other names for some tensors, and presets' caps on detections
BUNDLED_WEIGHTS = ASSETS / "clevr-small.safetensors"
BUNDLED_FINGERPRINT = "277d113555b18a84"
BUNDLED_PRIOR = ASSETS / "clevr-prior.safetensors"


def is_packaged(kind: type) -> bool:
    """Whether a model's class is one of this package's, and not a user's own."""
    return kind.__module__.startswith("diffpillars.")


def save_weights(model: Any, path: Path) -> None:
    """If the model `saves_float16`, so is every floating tensor that is not too large for it."""
    tensors = {name: t.cpu().contiguous() for name, t in model.state_dict().items()}
    buffers = dict(model.named_buffers(remove_duplicate=False))  # a mask may hold infinities
    for name, tensor in tensors.items():
        if tensor.isnan().any() or (name not in buffers and tensor.isinf().any()):
            raise FloatingPointError(f"cannot save the weights: {name} is not finite")
        if model.saves_float16 and tensor.is_floating_point() and tensor.half().isfinite().all():
            tensors[name] = tensor.half()
    origin = {} if is_packaged(type(model)) else {"module": type(model).__module__}
    write_tensors(
        path,
        tensors,
        format_version=FORMAT_VERSION,
        model=type(model).__name__,
        config=msgspec.json.encode(model.config).decode(),
        fingerprint=_fingerprint(tensors),
        precision="bf16" if model.trained_in_bf16 else "fp32",
        **origin,
    )


def load_weights(path: Path, find_class: Callable[[str, str | None], Any], into: Any = None) -> Any:
    """The model in a file, with the file's `fingerprint`. A new one is in evaluation mode.

    `find_class` maps the name of the file's class, and its module if it is a user's own, to a
    class, or raises ValueError. The model is built from the file's config, unless `into` is given.
    """
    with reading(path, "weights file"):
        try:
            tensors, metadata = read_tensors(path, FORMAT_VERSION)
        except SafetensorError as error:
            is_pickle = path.suffix.lower() in (".pth", ".pt")
            hint = ". `diffpillars import` converts a published checkpoint" * is_pickle
            raise ValueError(f"{error}{hint}") from error
        if "config" not in metadata:
            raise ValueError("it has no model config; a run's weights are in weights.safetensors")
        kind = find_class(metadata.get("model", ""), metadata.get("module"))
        is_version_1 = metadata["format_version"] == "1"
        if _fingerprint(tensors) != metadata.get("fingerprint"):
            raise ValueError("it is corrupt: its tensors do not match their fingerprint")
        tensors = renamed(tensors, kind.version_1_names if is_version_1 else {})

        # On the meta device, a config that lies about its sizes allocates nothing. A user's model
        # is built for real, since it may hold tensors that its file does not.
        is_meta = into is None and is_packaged(kind)
        with torch.device("meta") if is_meta else nullcontext():
            dropped = kind.version_1_caps * is_version_1
            model = _rebuilt(kind, metadata["config"], dropped).eval() if into is None else into
        wanted = model.state_dict()
        if misfit(wanted, tensors):
            raise ValueError("its tensors do not fit its config")
    is_bundled = metadata["fingerprint"] == BUNDLED_FINGERPRINT  # which predates "precision"
    model.trained_in_bf16 = is_bundled or metadata.get("precision") == "bf16"
    model.load_state_dict({n: t.to(wanted[n].dtype) for n, t in tensors.items()}, assign=is_meta)
    model.fingerprint = metadata["fingerprint"]
    model.weights_path = path.absolute()
    return to_preferred_layout(model)


def check_config(model: Any) -> None:
    """Raises unless the model's config can be written to a file and read back."""
    try:
        text = msgspec.json.encode(model.config)
        msgspec.json.decode(text, type=model.schema or type(None))
    except (TypeError, msgspec.ValidationError) as error:
        raise InputError(
            f"the config of {type(model).__name__} could not be read back from a file: {error}. It "
            "must be of the class that `schema` names, with finite values of the annotated types"
        ) from error


def to_preferred_layout(model: Any) -> Any:
    """The model, with channels-last weights if its class asks for them."""
    return model.to(memory_format=torch.channels_last) if model.channels_last else model


def misfit(wanted: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> str | None:
    """The name of a tensor that only one side has, or whose shape or kind of number differs."""
    for name in sorted(wanted.keys() | saved.keys()):
        if name not in wanted or name not in saved:
            return name
        own = wanted[name]
        given = saved[name]
        if own.shape != given.shape or own.is_floating_point() != given.is_floating_point():
            return name
    return None


def renamed(tensors: Mapping[str, Tensor], names: Mapping[str, str]) -> dict[str, Tensor]:
    """The tensors, with each dotted part of their names replaced if it is a key of `names`."""
    return {".".join(names.get(x, x) for x in name.split(".")): t for name, t in tensors.items()}


def _fingerprint(tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:16]


def _rebuilt(kind: Any, config: str, dropped: tuple[tuple[str, int], ...]) -> Any:
    """A new model. The config's fields that equal a pair in `dropped` take their defaults."""
    fields = json.loads(
        config, object_pairs_hook=lambda ps: dict(p for p in ps if p not in dropped)
    )
    arguments = [] if kind.schema is None else [msgspec.convert(fields, kind.schema)]
    parameters = [*inspect.signature(kind).parameters][len(arguments) :]
    if others := [name for name in parameters if name not in ("config", "args", "kwargs")]:
        raise ValueError(
            f"it does not hold the argument `{others[0]}` of {kind.__name__}. Build the model "
            "yourself, and call its `load` method"
        )
    return kind(*arguments)

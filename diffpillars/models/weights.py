"""Weights files: float16 safetensors that carry their config and a format version."""

import hashlib
import json
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from diffpillars.files import ASSETS, read_tensors, reading, write_tensors

FORMAT_VERSION = 2  # version 1 has other names for some tensors, and presets' caps on detections
BUNDLED_WEIGHTS = ASSETS / "clevr-small.safetensors"


def save_weights(model: Any, path: Path) -> None:
    """A floating tensor is saved in float16, or in float32 if it is too large for that."""
    tensors = {name: t.cpu().contiguous() for name, t in model.state_dict().items()}
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise FloatingPointError(f"cannot save the weights: {name} is not finite")
        if tensor.is_floating_point() and tensor.half().isfinite().all():
            tensors[name] = tensor.half()
    write_tensors(
        path,
        tensors,
        format_version=FORMAT_VERSION,
        model=type(model).__name__,
        config=msgspec.json.encode(model.config).decode(),
        fingerprint=_fingerprint(tensors),
    )


def load_weights(path: Path, find_class: Callable[[str], Any], expected: str) -> Any:
    """The model in a file, in float32 and in evaluation mode, with the file's `fingerprint`.

    `find_class` maps the name in the file to a class, or to None if that is not what is `expected`.
    """
    with reading(path, "weights file"):
        tensors, metadata = read_tensors(path, FORMAT_VERSION)
        if "config" not in metadata:
            raise ValueError("it has no model config; a run's weights are in weights.safetensors")
        if (kind := find_class(metadata.get("model", ""))) is None:
            raise ValueError(f"it holds a {metadata.get('model')}, not a {expected}")
        is_version_1 = metadata["format_version"] == "1"
        arguments = _read_config(metadata["config"], kind, kind.version_1_caps * is_version_1)
        if _fingerprint(tensors) != metadata.get("fingerprint"):
            raise ValueError("it is corrupt: its tensors do not match their fingerprint")
        tensors = renamed(tensors, kind.version_1_names if is_version_1 else {})

        # On the meta device, a config that lies about its sizes allocates nothing. A user's model
        # is built for real, since it may hold tensors that its file does not.
        is_ours = kind.__module__.startswith("diffpillars.")
        with torch.device("meta") if is_ours else nullcontext():
            model = kind(*arguments)
        wanted = model.state_dict()
        if {n: t.shape for n, t in wanted.items()} != {n: t.shape for n, t in tensors.items()}:
            raise ValueError("its tensors do not fit its config")
    model.load_state_dict({n: t.to(wanted[n].dtype) for n, t in tensors.items()}, assign=is_ours)
    model.fingerprint = metadata["fingerprint"]
    return to_preferred_layout(model.eval())


def to_preferred_layout(model: Any) -> Any:
    """The model, with channels-last weights if its class asks for them."""
    return model.to(memory_format=torch.channels_last) if model.channels_last else model


def renamed(tensors: Mapping[str, Tensor], names: Mapping[str, str]) -> dict[str, Tensor]:
    """The tensors, with each dotted part of their names replaced if it is a key of `names`."""
    return {".".join(names.get(x, x) for x in name.split(".")): t for name, t in tensors.items()}


def _fingerprint(tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:16]


def _read_config(text: str, kind: Any, dropped: tuple[tuple[str, int], ...]) -> list[Any]:
    """The constructor's arguments. Fields that equal a pair in `dropped` take their defaults."""
    fields = json.loads(text, object_pairs_hook=lambda ps: dict(p for p in ps if p not in dropped))
    if fields is not None and kind.schema is None:
        raise ValueError(
            f"it has a config, so {kind.__name__} must name that class as its `schema`"
        )
    return [] if kind.schema is None else [msgspec.convert(fields, kind.schema)]

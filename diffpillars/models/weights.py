"""Weights files: float16 safetensors that carry their config and a format version."""

import hashlib
import json
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from diffpillars.files import read_tensors, reading, write_tensors

FORMAT_VERSION = 1
CONFIG_VERSION = 2  # files without one are from when every preset capped its detections


def _fingerprint(tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:16]


def save_weights(model: nn.Module, config: Any, path: Path) -> None:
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
        config=msgspec.json.encode(config).decode(),
        config_version=CONFIG_VERSION,
        fingerprint=_fingerprint(tensors),
    )


def load_weights(path: Path, *kinds: Any) -> Any:
    """The model, in float32 and in evaluation mode, with the `fingerprint` of its weights.

    `kinds` are the classes that the file may name, each with the `schema` of its config.
    """
    with reading(path, "weights file"):
        tensors, metadata = read_tensors(path, FORMAT_VERSION)
        if "config" not in metadata:
            raise ValueError("it has no model config; a run's weights are in weights.safetensors")
        known = {kind.__name__: kind for kind in kinds}
        if (build := known.get(metadata.get("model", ""))) is None:
            raise ValueError(f"it holds a {metadata.get('model')}, not a {' or '.join(known)}")
        config = _read_config(metadata, build)
        if _fingerprint(tensors) != metadata.get("fingerprint"):
            raise ValueError("it is corrupt: its tensors do not match their fingerprint")

        with torch.device("meta"):  # a config that lies about its sizes allocates nothing
            model = build(config)
        wanted = model.state_dict()
        if {n: t.shape for n, t in wanted.items()} != {n: t.shape for n, t in tensors.items()}:
            raise ValueError("its tensors do not fit its config")
    model.load_state_dict({n: t.to(wanted[n].dtype) for n, t in tensors.items()}, assign=True)
    model.fingerprint = metadata["fingerprint"]
    return model.eval().to(memory_format=torch.channels_last)


def _read_config(metadata: dict[str, str], kind: Any) -> Any:
    """An older file's `former_caps` are left out, so that those fields take their defaults."""
    lifted = () if "config_version" in metadata else kind.former_caps
    fields = json.loads(
        metadata["config"],
        object_pairs_hook=lambda pairs: dict(p for p in pairs if p not in lifted),
    )
    return msgspec.convert(fields, kind.schema)


def borrow_weights(model: nn.Module, source: nn.Module) -> list[str]:
    """Copies the tensors whose names and shapes match. Returns the names of the model's others."""
    own = model.state_dict()
    fitting = {n: t for n, t in source.state_dict().items() if n in own and own[n].shape == t.shape}
    return model.load_state_dict(fitting, strict=False).missing_keys

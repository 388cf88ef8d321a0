"""Weights files: float16 safetensors that carry their config and a format version."""

import hashlib
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from diffpillars.files import read_tensors, reading, write_tensors

FORMAT_VERSION = 1


def _fingerprint(tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:16]


def save_weights(model: nn.Module, config: Any, path: Path) -> None:
    tensors = {
        name: (t.half() if t.is_floating_point() else t).cpu().contiguous()
        for name, t in model.state_dict().items()
    }
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise FloatingPointError(f"cannot save the weights: {name} is not finite in float16")
    write_tensors(
        path,
        tensors,
        format_version=FORMAT_VERSION,
        model=type(model).__name__,
        config=msgspec.json.encode(config).decode(),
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
        config = msgspec.json.decode(metadata["config"], type=build.schema)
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


def borrow_weights(model: nn.Module, source: nn.Module) -> list[str]:
    """Copies the tensors whose names and shapes match. Returns the names of the model's others."""
    own = model.state_dict()
    fitting = {n: t for n, t in source.state_dict().items() if n in own and own[n].shape == t.shape}
    return model.load_state_dict(fitting, strict=False).missing_keys

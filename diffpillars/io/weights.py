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
from diffpillars.io.migrations.models import lift_caps, migrate_config, migrate_tensors, stored_tags

FORMAT_VERSION = 3
BUNDLED_WEIGHTS = ASSETS / "clevr-small.safetensors"
BUNDLED_FINGERPRINT = "277d113555b18a84"
BUNDLED_PRIOR = ASSETS / "clevr-prior.safetensors"
NAMED_WEIGHTS = {"bundled": BUNDLED_WEIGHTS, "paper": ASSETS / "clevr-paper-small.safetensors"}
PAPER_FINGERPRINT = "9ef76e0d6281bf50"
BF16_TAG = "bf16"  # of weights that were trained under autocast


def weights_file(source: str | Path | None) -> Path:
    """The path of a weights file, or of the bundled weights that have this name."""
    path = Path(source or BUNDLED_WEIGHTS)
    return path if path.is_file() else NAMED_WEIGHTS.get(str(path), path)


def is_packaged(kind: type) -> bool:
    """Whether a model's class is one of this package's, and not a user's own."""
    return kind.__module__.startswith("diffpillars.")


def stored_tensors(model: Any) -> dict[str, Tensor]:
    """The tensors of a model's file: in float16 where it `saves_float16` and a tensor fits."""
    tensors = {name: t.cpu().contiguous() for name, t in model.state_dict().items()}
    buffers = dict(model.named_buffers(remove_duplicate=False))  # a mask may hold infinities
    for name, tensor in tensors.items():
        if tensor.isnan().any() or (name not in buffers and tensor.isinf().any()):
            raise FloatingPointError(f"cannot save the weights: {name} is not finite")
        if model.saves_float16 and tensor.is_floating_point() and tensor.half().isfinite().all():
            tensors[name] = tensor.half()
    return tensors


def save_weights(model: Any, path: Path, **notes: object) -> None:
    """Writes a weights file, with any `notes` among its metadata."""
    tensors = stored_tensors(model)
    origin = {} if is_packaged(type(model)) else {"module": type(model).__module__}
    write_tensors(
        path,
        tensors,
        format_version=FORMAT_VERSION,
        model=type(model).__name__,
        config=msgspec.json.encode(model.config).decode(),
        fingerprint=_fingerprint(tensors),
        tags=" ".join(sorted(model.weights_tags)),
        **origin,
        **notes,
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
            hint = ""
            if path.suffix.lower() in (".pth", ".pt"):
                hint = ". `diffpillars import` converts a published checkpoint"
            raise ValueError(f"{error}{hint}") from error
        if "config" not in metadata:
            raise ValueError("it has no model config; a run's weights are in weights.safetensors")
        kind = find_class(metadata.get("model", ""), metadata.get("module"))
        version = json.loads(metadata["format_version"])
        if _fingerprint(tensors) != metadata.get("fingerprint"):
            raise ValueError("it is corrupt: its tensors do not match their fingerprint")
        tensors = migrate_tensors(kind, tensors, version)

        # On the meta device, a config that lies about its sizes allocates nothing. A user's model
        # is built for real, since it may hold tensors that its file does not.
        is_meta = into is None and is_packaged(kind)
        model = into
        if model is None:
            fields = lift_caps(kind, json.loads(metadata["config"]), version)
            with torch.device("meta") if is_meta else nullcontext():
                model = rebuilt(kind, migrate_config(kind, fields, version)).eval()
        wanted = model.state_dict()
        if misfit(wanted, tensors):
            raise ValueError("its tensors do not fit its config")
    model.weights_tags = stored_tags(metadata)
    tensors = {name: tensor.to(wanted[name].dtype) for name, tensor in tensors.items()}
    model.load_state_dict(tensors, assign=is_meta)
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


def _fingerprint(tensors: dict[str, Tensor]) -> str:
    """A short digest of the tensors' names and bytes."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:16]


def rebuilt(kind: Any, fields: Any) -> Any:
    """A new model of this class, whose config has these fields."""
    arguments = [] if kind.schema is None else [msgspec.convert(fields, kind.schema)]
    parameters = [*inspect.signature(kind).parameters][len(arguments) :]
    if others := [name for name in parameters if name not in ("config", "args", "kwargs")]:
        raise ValueError(
            f"it does not hold the argument `{others[0]}` of {kind.__name__}. Build the model "
            "yourself, and call its `load` method"
        )
    return kind(*arguments)

"""The table of models. A new one is a folder that exports its class and `PRESETS`, and a row here.

A folder is imported only when one of its models or presets is asked for.
"""

from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import torch

from diffpillars.errors import InputError
from diffpillars.io.weights import (
    BF16_TAG,
    is_packaged,
    load_weights,
    to_preferred_layout,
    weights_file,
)
from diffpillars.models.base import Model
from diffpillars.models.detection import DetectionMixin
from diffpillars.models.recipe import Recipe
from diffpillars.runtime.devices import choose_device

MODELS = {  # each class's name, and its folder
    "DiffusionPillars": "scenes.diffusion_pillars",
    "ScenePrior": "scenes.prior",
    "CaDDN": "detectors.caddn",
    "RoiDetector": "detectors.roi",
    "DD3D": "detectors.dd3d",
    "MonoFlex": "detectors.monoflex",
    "Baam": "meshes.baam",
    "Gsnet": "meshes.gsnet",
    "BlobGan": "gans.blobgan",
    "Giraffe": "gans.giraffe",
}

Precision = Literal["auto", "bf16", "fp32"]


def presets() -> dict[str, Callable[[], Recipe]]:
    """Every preset by name, as a function that makes its recipe."""
    return {name: make for folder in _folders() for name, make in folder.PRESETS.items()}


def preset(name: str) -> Recipe:
    """The recipe of this name: a model's config, and how the model is trained."""
    for folder in _folders():
        if name in folder.PRESETS:
            return folder.PRESETS[name]()
    raise InputError(f"there is no preset {name!r}: the presets are {', '.join(presets())}")


def importers() -> dict[str, Callable[..., Model[Any]]]:
    """Each release's name, and the function that makes a model of its checkpoint's tensors."""
    table: dict[str, Callable[..., Model[Any]]] = {}
    for folder in _folders():
        table |= vars(folder).get("IMPORTERS", {})
    return table


def build_model(config: object) -> Model[Any]:
    """The model that a config such as `recipe.model` describes, with random weights.

    Its class is the subclass of `Model` whose own body names the config's class as `schema`.
    """
    kinds = [kind for kind in _subclasses(Model) if vars(kind).get("schema") is type(config)]
    names = sorted({f"{kind.__module__}.{kind.__name__}" for kind in kinds})
    if not names:
        raise InputError(f"no model has the schema {type(config).__name__}: give `recipe.model`")
    if len(names) > 1:
        raise InputError(
            f"{' and '.join(names)} have the same schema: build the one that you want yourself"
        )
    return to_preferred_layout(kinds[0](config))


def load_model(
    path: str | Path | None = None,
    device: str | torch.device = "cpu",
    precision: Precision = "auto",
) -> Model[Any]:
    """Whichever model a weights file holds, in evaluation mode. By default, the bundled one.

    Args:
        path: A weights file, or "paper" for the bundled weights of the paper's method. If the
            file's model is one of your own, import that class first.
        device: "cpu", "cuda", "cuda:N", or "auto" for a GPU if one is usable.
        precision: Of the networks. "auto" is float32, apart from a model on a GPU that was trained
            in bfloat16 and has `infers_in_float32` off, as most of the package's have. Renders use
            bfloat16 wherever the hardware has it.
    """
    if precision not in ("auto", "bf16", "fp32"):
        raise InputError(f"precision must be auto, bf16 or fp32, got {precision!r}")
    model = load_weights(weights_file(path), model_class)
    return set_up_inference(model, choose_device(device), precision)


def set_up_inference(
    model: Model[Any], device: torch.device, precision: Precision = "auto"
) -> Model[Any]:
    """Moves a model to a device, in evaluation mode and at the precision that suits it there."""
    is_trained_in_bf16 = BF16_TAG in model.weights_tags
    suits_bf16 = device.type == "cuda" and is_trained_in_bf16 and not model.infers_in_float32
    if precision != "auto":
        model.infers_in_bf16 = precision == "bf16"
    elif model.infers_in_bf16 is None and suits_bf16:
        model.infers_in_bf16 = True
    return model.to(device).eval()


def as_model(model: Model[Any] | str | Path | None) -> Model[Any]:
    """Keeps a model. Loads a weights file, or the bundled weights for None, on the best device."""
    if not isinstance(model, Model | str | Path | None):
        raise InputError(f"model must be a Model or a weights file, got {type(model).__name__}")
    return model if isinstance(model, Model) else load_model(model, "auto")


def as_detector(model: Model[Any] | str | Path | None) -> DetectionMixin:
    """Like `as_model`, but the model must find objects."""
    model = as_model(model)
    if not isinstance(model, DetectionMixin):
        raise InputError(f"{type(model).__name__} finds no objects: it has no `predict` method")
    return model


def _folders() -> Iterator[ModuleType]:
    return (import_module(f"diffpillars.models.{folder}") for folder in MODELS.values())


def model_class(name: str, module: str | None) -> type[Model[Any]]:
    """The class that a weights file names, which is this package's unless it names a `module`.

    That module is never imported, and the class may have moved to another.
    """
    if name in MODELS and module is None:
        return getattr(import_module(f"diffpillars.models.{MODELS[name]}"), name)
    kinds = [x for x in _subclasses(Model) if x.__name__ == name and not is_packaged(x)]
    if not kinds:
        origin = f" of the module {module}" if module else ""
        raise ValueError(
            f"its model is a {name}{origin}: import that class, and load the file from Python"
        )
    return next((kind for kind in kinds if kind.__module__ == module), kinds[0])


def _subclasses(kind: type[Model[Any]]) -> Iterator[type[Model[Any]]]:
    """Every subclass, newest first, so that one that a notebook defines again takes precedence."""
    for subclass in reversed(kind.__subclasses__()):
        yield subclass
        yield from _subclasses(subclass)

"""Every model and preset. A new model is a `Model` with presets, and a line in each table here."""

from pathlib import Path
from typing import Any

from diffpillars.models import baam, caddn, diffusion_pillars, roi
from diffpillars.models.base import Model
from diffpillars.models.weights import load_weights

MODELS: tuple[type[Model[Any]], ...] = (
    diffusion_pillars.DiffusionPillars,
    caddn.CaDDN,
    roi.RoiDetector,
    baam.Baam,
)
PRESETS = diffusion_pillars.PRESETS | caddn.PRESETS | roi.PRESETS | baam.PRESETS


def build_model(config: object) -> Model[Any]:
    """The model that this config describes, with random weights."""
    return {kind.schema: kind for kind in MODELS}[type(config)](config)


def load_model(path: str | Path) -> Model[Any]:
    """Whichever model a weights file holds, on the CPU and in evaluation mode."""
    return load_weights(Path(path), *MODELS)

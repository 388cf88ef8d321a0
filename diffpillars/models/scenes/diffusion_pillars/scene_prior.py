"""Finds the prior that draws new scenes for a set of DiffusionPillars weights."""

from functools import cache
from typing import Any

import torch

from diffpillars.errors import InputError
from diffpillars.io.weights import BUNDLED_PRIOR
from diffpillars.models.base import Model
from diffpillars.models.catalog import load_model
from diffpillars.models.protocols import SceneSampler


def prior_for(renderer: Model[Any], prior: Any) -> SceneSampler:
    """The bundled prior, this one, or that of this file, if the renderer can read its scenes."""
    if prior is None:
        prior = _bundled_prior(renderer.device)
    elif not isinstance(prior, Model):
        prior = load_model(prior, renderer.device)
    if not isinstance(prior, SceneSampler):
        raise InputError(f"the prior is a {type(prior).__name__}, which draws no scenes")
    if prior.config.weights != renderer.fingerprint:
        raise InputError(
            f"the prior draws appearances for weights {prior.config.weights}, which mean "
            "nothing to these weights: sample with the bundled ones"
        )
    return prior


@cache
def _bundled_prior(device: torch.device) -> Model[Any]:
    return load_model(BUNDLED_PRIOR, device)

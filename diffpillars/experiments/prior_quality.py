"""Scores a scene prior's samples against its training scenes, and through the renderer."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from diffpillars.api.rendering import as_renderer
from diffpillars.api.sampling import prior_of
from diffpillars.datasets.catalog import GENERATORS
from diffpillars.datasets.clevr.layouts import CLEVR_COUNTS
from diffpillars.errors import InputError
from diffpillars.metrics.detection import average_precision
from diffpillars.metrics.layouts import (
    compare_layouts,
    compare_values,
    interpenetrates,
    nearest_layouts,
)
from diffpillars.metrics.scenes import APS
from diffpillars.models.base import Model
from diffpillars.models.recipe import Recipe, TrainConfig
from diffpillars.runtime.console import progress_bar
from diffpillars.structures import Scene

COPY_DISTANCE = 0.1  # a layout whose every object lies this near to another's is a copy of it


def score_prior(
    prior: Model[Any] | str | Path | None = None,
    scenes: int = 500,
    *,
    seed: int = 0,
    training: Sequence[Scene] = (),
    unseen: Sequence[Scene] = (),
    render: bool = True,
    **options: Any,
) -> dict[str, Any]:
    """Samples scenes with consecutive seeds, and returns their figures.

    Args:
        prior: A prior, or its weights file. By default, the bundled one.
        scenes: How many scenes to sample.
        seed: The first scene's seed.
        training: The scenes that it learned from. By default, those of a run without data and with
            seed 0 are found again, which takes minutes.
        unseen: Like scenes that it did not learn from. By default, as many as are sampled.
        render: Whether to render each scene, and detect it again.
        options: The prior's `steps`, `sampler` and `redraw`.

    Returns:
        `valid`, the percentage of scenes with 3 to 10 objects of which none interpenetrate, and
        `valid_training`, the same for the training scenes; `tests`, as `compare_layouts` gives
        them; `copies`, their number; `nearest` and `nearest_unseen`, the median distance from a
        sampled and from an unseen layout to the training layouts, and `nearest_test`, which
        compares those distances; and if it renders, `ap_3d`.
    """
    if scenes < 2:
        raise InputError(f"scoring needs at least two scenes, got {scenes}")
    renderer = as_renderer(None)
    model = prior_of(renderer, prior)
    sampled = model.sample_scenes(range(seed, seed + scenes), **options)
    config = model.config

    def detected_scenes(count: int, split: str) -> Sequence[Scene]:
        """The scenes that the bundled detector finds in generated images."""
        images = GENERATORS[model.generated_data](count, split, Recipe(config, TrainConfig()))
        return model.training_data(images).scenes

    training = training or detected_scenes(config.scenes, "train")
    unseen = unseen or detected_scenes(scenes, "val")
    nearest = nearest_layouts(sampled, training)
    nearest_unseen = nearest_layouts(unseen, training)
    figures = {
        "valid": valid_percentage(sampled, config.round_classes),
        "valid_training": valid_percentage(training, config.round_classes),
        "tests": compare_layouts(sampled, training),
        "copies": int((nearest < COPY_DISTANCE).sum()),
        "nearest": float(nearest.median()),
        "nearest_unseen": float(nearest_unseen.median()),
        "nearest_test": compare_values(nearest.numpy(), nearest_unseen.numpy()),
    }
    if render:
        figures["ap_3d"] = round_trip_ap(renderer, sampled)
    return figures


def valid_percentage(scenes: Sequence[Scene], round_classes: Sequence[str]) -> float:
    """The percentage of scenes with 3 to 10 objects, of which none interpenetrate."""
    fewest, most = CLEVR_COUNTS
    return 100 * fmean(
        fewest <= len(scene.objects) <= most and not interpenetrates(scene, round_classes)
        for scene in scenes
    )


def round_trip_ap(model: Any, scenes: Sequence[Scene]) -> float:
    """The AP 3D of what the model detects in its renders of the scenes. Hidden objects count."""
    found = [
        model.reconstruct(model.render(scene), scene.camera, force=True)
        for scene in progress_bar(scenes, "render and detect", "scene")
    ]
    labels = {label for scene in scenes for label in scene.labels}
    return fmean(average_precision(found, scenes, label, *APS["ap_3d"]) for label in labels)

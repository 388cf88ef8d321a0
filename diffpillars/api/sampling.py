"""`sample_files`: draws new scenes from a scene prior, and writes each with its picture."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from diffpillars.api.rendering import as_renderer
from diffpillars.errors import InputError, error_context
from diffpillars.images import save_image
from diffpillars.io.locks import claim
from diffpillars.io.staging import staging
from diffpillars.models.base import Model
from diffpillars.models.protocols import HasScenePrior
from diffpillars.runtime.console import progress_bar
from diffpillars.structures import Renderer, Scene

MAX_SAMPLES = 10**6
SAMPLE_NAME = re.compile(r"sample_(\d{6,})\.(?:png|json)", re.IGNORECASE)


def prior_of(renderer: Any, prior: Model[Any] | str | Path | None = None) -> Any:
    """The scene prior whose scenes the renderer can draw: this one, or else the bundled one."""
    if not isinstance(renderer, HasScenePrior):
        raise InputError(f"the model is a {type(renderer).__name__}, which has no scene prior")
    return renderer.scene_prior(prior)


def sample_files(
    model: Model[Any] | str | Path | None = None,
    *,
    out: str | Path,
    seed: int = 0,
    scenes: int = 1,
    keep: str | Path | None = None,
    objects: Sequence[int] = (),
    prior: Model[Any] | str | Path | None = None,
    overwrite: bool = False,
    **options: Any,
) -> list[Path]:
    """Draws new scenes, and writes a picture and a scene file of each. Returns the pictures' paths.

    The arguments are the options of `diffpillars sample`.
    """
    if seed < 0:
        raise InputError(f"--seed must not be negative, got {seed}")
    if not 1 <= scenes <= MAX_SAMPLES:
        raise InputError(f"--scenes must be between 1 and {MAX_SAMPLES:,}, got {scenes}")
    if objects and keep is None:
        raise InputError("--objects goes with --keep")
    renderer = as_renderer(model)
    sampler = prior_of(renderer, prior)
    kept = None if keep is None else _kept_scene(renderer, keep, objects)
    out = Path(out)
    seeds = range(seed, seed + scenes)
    sources = keep, renderer.weights_path, sampler.weights_path
    pictures = []
    # The folder is listed once it is locked, which is quicker than asking for a million names.
    with claim(out, [], overwrite), claim(out, _earlier_samples(out, seeds), overwrite, sources):
        for scene_seed in progress_bar(seeds, "sample", "scene"):
            scene, image = renderer.sample(scene_seed, kept, prior=sampler, **options)
            stem = f"sample_{scene_seed:06}"
            with staging(out) as staged:
                save_image(image, staged / f"{stem}.png")
                scene.save(staged / f"{stem}.json")
            pictures.append(out / f"{stem}.png")
    return pictures


def _kept_scene(renderer: Renderer, path: str | Path, objects: Sequence[int]) -> Scene:
    """The scene of a file with only these objects, or with all if none is named."""
    scene = Scene.load(path)
    with error_context(path):
        scene = renderer.adopt(scene)
        for index in objects:
            scene.object(index)  # which raises if there is no such object
    if not objects:
        return scene
    chosen = sorted({index % len(scene.objects) for index in objects})
    return replace(scene, objects=tuple(scene.objects[index] for index in chosen))


def _earlier_samples(folder: Path, seeds: range) -> list[Path]:
    """The pictures and scene files of these seeds that the folder holds."""
    matches = (SAMPLE_NAME.fullmatch(path.name) for path in sorted(folder.glob("*")))
    return [folder / match[0] for match in matches if match and int(match[1]) in seeds]

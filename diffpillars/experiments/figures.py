"""`draw_figures`: the figures of results in DiffusionPillars' supplement that need no training."""

import random
from pathlib import Path
from typing import Any

from diffpillars.datasets.catalog import GENERATORS, as_dataset
from diffpillars.datasets.clevr.records import OFFICIAL_SIZE
from diffpillars.errors import InputError
from diffpillars.images import save_animation, save_image
from diffpillars.io.locks import claim
from diffpillars.io.staging import staging
from diffpillars.models.base import Model
from diffpillars.models.catalog import as_model
from diffpillars.models.protocols import LayoutSampler, inference_options
from diffpillars.models.recipe import Recipe, TrainConfig
from diffpillars.runtime.console import progress_bar

TEST_SCENES = 5500  # as many as the paper has
MAX_ROWS = 20
FRAMES_PER_SECOND = 3
STILL = "denoising.jpg"
ANIMATION = "denoising.gif"


def draw_figures(
    model: Model[Any] | str | Path | None,
    data: Any = None,
    split: str = "val",
    *,
    out: str | Path = "out/figures",
    rows: int = 4,
    overwrite: bool = False,
    **sampling: Any,
) -> list[Path]:
    """Reconstructs random test scenes, and draws the supplement's Figures 3 to 6 and 8 of them.

    It also draws each scene with several seeds, and the first as it is denoised.

    Args:
        model: A `DiffusionPillars`, its weights file, "paper", or None for the bundled weights.
        data: A data set's folder, or any `Dataset` of `Sample`s. By default, generated test scenes.
        split: The split, if `data` is a folder.
        out: The folder for the pictures.
        rows: The number of scenes in each figure.
        overwrite: Replace pictures that already exist.
        sampling: steps, sampler and seed. The seed also chooses the scenes and the edits.

    Returns:
        The pictures' paths.
    """
    # These are slow to import.
    from diffpillars.experiments.denoising_figures import denoising_figures
    from diffpillars.experiments.reconstruction_figures import FIGURES, Reconstructor

    model = as_model(model)
    if not isinstance(model, LayoutSampler):
        raise InputError(f"these are DiffusionPillars' figures, and not a {type(model).__name__}'s")
    reconstructor = Reconstructor(model, inference_options(model, **sampling))
    if data is None:
        recipe = Recipe(model.config, TrainConfig()).override({"model.image_size": OFFICIAL_SIZE})
        data = GENERATORS["clevr"](TEST_SCENES, "test", recipe)
    dataset = as_dataset(data, split, model.classes)
    most_rows = min(len(dataset), MAX_ROWS)
    if not 1 <= rows <= most_rows:
        raise InputError(f"--rows must be between 1 and {most_rows}, got {rows}")
    paths = [Path(out, name) for name in (*FIGURES, STILL, ANIMATION)]
    sources = model.weights_path, *dataset.source_files()
    with claim(Path(out), paths, overwrite, sources), staging(Path(out)) as staged:
        indices = random.Random(reconstructor.seed).sample(range(len(dataset)), rows)
        scenes = [reconstructor.reconstruct(dataset, index) for index in indices]
        for name, draw in progress_bar(FIGURES.items(), "figures", "figure"):
            save_image(draw(reconstructor, scenes), staged / name)
        still, frames = denoising_figures(reconstructor, dataset, indices[0])
        save_image(still, staged / STILL)
        save_animation(frames, staged / ANIMATION, FRAMES_PER_SECOND)
    return paths

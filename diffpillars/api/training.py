"""`train`: trains a preset, a recipe or a model of one's own."""

from pathlib import Path
from typing import Any

from diffpillars.models.base import Model
from diffpillars.models.recipe import Recipe
from diffpillars.training.options import make_run
from diffpillars.training.run import execute


def train(
    recipe: str | Recipe | Model[Any],
    *,
    out: str | Path | None = None,
    data: Any = None,
    **options: Any,
) -> Model[Any]:
    """Trains a model, and returns it with the weights that it saved, in evaluation mode.

    Args:
        recipe: A preset's name, a `Recipe`, or a `Model`. A model starts from its present weights,
            unless `imagenet=True` or `init` is passed. It is given the saved ones at the end, or
            its first ones again if the run fails or is stopped.
        out: The run's folder. By default, ``runs/<the preset's or the class's name>``.
        data: A data set's folder, or any `Dataset` of `Sample`s. Without it, a preset for
            generated scenes makes new ones at every step.
        options: The other options of `diffpillars train`: split, classes, init, imagenet, resume,
            overwrite, compile, cuda_graph, workers, device and bca. Any field of `TrainConfig`,
            such as steps, batch_size or learning_rate, replaces the recipe's.

    Raises:
        InputError: if an option, a file or the data cannot be used.
        TrainingStopped: after Ctrl-C or SIGTERM, once the last step is saved.
        FloatingPointError: if a loss or a gradient is not finite.
    """
    return execute(make_run(recipe, out=out, data=data, **options))

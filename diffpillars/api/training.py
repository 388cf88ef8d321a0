"""`train`: trains a preset, a recipe or a model of one's own."""

import inspect
import textwrap
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from diffpillars.errors import InputError
from diffpillars.models.base import Model
from diffpillars.models.recipe import Recipe, TrainConfig
from diffpillars.training.callbacks import Callback
from diffpillars.training.options import Run, make_run
from diffpillars.training.run import execute


def train(
    recipe: str | Path | Recipe | Model[Any],
    *,
    out: str | Path | None = None,
    callbacks: Sequence[Callback] = (),
    **options: Any,
) -> Model[Any]:
    """Trains a model, and returns it with the last weights that it saved, in evaluation mode.

    `data` and `val_data` are each a data set's folder, or any `Dataset` of `Sample`s. Without
    `data`, a preset for generated scenes makes new ones at every step. Any of `val_data`,
    `val_split` and `eval_every` turns on validation, which keeps the best weights as
    best.safetensors.

    Args:
        recipe: A preset's name, a run's recipe.yaml, a `Recipe`, or a `Model`. A model starts from
            its present weights, unless `imagenet=True` or `init` is passed. It is given the saved
            ones at the end, or its first ones again if the run fails or is interrupted.
        out: The run's folder. By default, ``runs/<the preset's or the class's name>``.
        callbacks: Functions that are given a `TrainingStep` after each step, in every process. If
            one returns True, the run saves and ends.
        options: The other named arguments are the options of `diffpillars train`. Any field of
            `TrainConfig` replaces the recipe's. A `Model` has no recipe, and gets these:
            {defaults}

    Raises:
        InputError: if an option, a file or the data cannot be used.
        TrainingStopped: after Ctrl-C or SIGTERM, once the last step is saved.
        FloatingPointError: if a loss or a gradient is not finite.
    """
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise InputError(f"callbacks must be a list of functions, got {callbacks!r:.200}")
    return execute(make_run(recipe, out=out, **options), callbacks=callbacks)


def _show_defaults(function: Any) -> None:
    """Has `help` and a notebook's completion show the fields of `Run` and `TrainConfig`."""
    signature = inspect.signature(function)
    *named, rest = signature.parameters.values()
    for field in fields(Run):
        if field.kw_only and field.name not in signature.parameters:
            named.append(inspect.Parameter(field.name, named[-1].kind, default=field.default))
    function.__signature__ = signature.replace(parameters=[*named, rest])
    defaults = ", ".join(f"{field.name}={field.default!r}" for field in fields(TrainConfig))
    lines = ("\n" + " " * 12).join(textwrap.wrap(defaults, 88))
    function.__doc__ = (function.__doc__ or "").replace("{defaults}", lines)


_show_defaults(train)

"""The options of a training run, and their checks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from diffpillars.errors import InputError
from diffpillars.io.locks import claim
from diffpillars.models.base import Model
from diffpillars.models.catalog import preset
from diffpillars.models.recipe import Recipe, TrainConfig
from diffpillars.training.folder import CHECKPOINT, WEIGHTS

MAX_WORKERS = 256


@dataclass(frozen=True, kw_only=True)
class Run(Recipe):
    """A recipe, and where and how it is carried out."""

    out: Path = Path("runs")
    """The folder for the checkpoint, the weights and TensorBoard's logs."""
    data: Path | None = None
    """A data set's folder. It is required unless the preset generates its own scenes."""
    split: str = "train"
    """The split of the data set."""
    classes: tuple[str, ...] = ()
    """Learn these classes in place of the preset's, with their mean sizes from the labels. They
    must be all of the data's, unless it has KITTI's layout."""
    init: Path | None = None
    """Start from a weights file, or from "bundled", wherever its tensors fit the model."""
    imagenet: bool = True
    """The backbone starts from ImageNet's weights, which are downloaded, unless this is given."""
    resume: bool = False
    """Continue from the checkpoint in --out, or start if the run has saved none yet."""
    overwrite: bool = False
    """Start again. The run in --out is kept until this one has finished."""
    compile: bool = False
    """Run the networks under torch.compile. The first step then takes minutes."""
    cuda_graph: bool | None = None
    """Replay the whole step as one CUDA graph. By default, every run of a preset that can does,
    and goes on without one if the capture fails."""
    workers: int | None = None
    """Processes that prepare batches. By default, up to 8 for a GPU, and none for the CPU."""
    device: str = "auto"
    """cpu, cuda, cuda:N, or auto for a GPU if one is usable."""
    bca: bool = False
    """Add bi-contextual attention to GUPNet, DEVIANT or DID-M3D. It sets --model.bca."""


def make_run(recipe: str | Recipe | Model[Any], **options: Any) -> Run:
    """The `Run` that `train` carries out for these arguments."""
    if isinstance(recipe, Model):
        name = type(recipe).__name__
        recipe = Recipe(recipe, TrainConfig())
        options = {"imagenet": False} | options
    elif isinstance(recipe, str):
        name = recipe
        recipe = preset(name)
    elif isinstance(recipe, Recipe):
        name = type(recipe.model).__name__.removesuffix("Config")
    else:
        raise InputError(
            f"train takes a preset's name, a Recipe or a Model, got {type(recipe).__name__}"
        )
    run_options = [field.name for field in fields(Run) if field.kw_only]
    training_options = [field.name for field in fields(TrainConfig)]
    known = run_options + training_options
    if unknown := options.keys() - set(known):
        raise InputError(
            f"there is no option {min(unknown)}: the options are {', '.join(known)}. "
            "To change the model, see `Recipe.override`"
        )
    changes = {f"training.{key}": options.pop(key) for key in training_options if key in options}
    options["out"] = Path(options.get("out") or Path("runs", name))
    return Run(recipe.model, recipe.override(changes).training, **options)


@contextmanager
def claim_run(run: Run) -> Iterator[bool]:
    """Checks the options, and locks the run's folder. Yields whether it holds an earlier run."""
    if run.resume and run.overwrite:
        raise InputError("pass --resume or --overwrite, not both")
    if run.compile and run.cuda_graph:
        raise InputError("--compile makes its own graphs, so leave out --cuda-graph True")
    if run.workers is not None and not 0 <= run.workers <= MAX_WORKERS:
        raise InputError(f"--workers must be between 0 and {MAX_WORKERS}, got {run.workers}")
    with claim(run.out, [run.out / WEIGHTS], overwrite=True):
        saved = [path for path in (run.out / CHECKPOINT, run.out / WEIGHTS) if path.exists()]
        if saved and not (run.resume or run.overwrite):
            raise InputError(
                f"{saved[0]} already exists: choose another --out, or pass --resume or --overwrite"
            )
        yield bool(saved)

"""The options of a training run, and their checks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, get_type_hints

from diffpillars.errors import InputError, require_count
from diffpillars.io.locks import claim
from diffpillars.models.base import Model
from diffpillars.models.catalog import preset
from diffpillars.models.recipe import Recipe, TrainConfig
from diffpillars.training.folder import BEST, CHECKPOINT, LINES, WEIGHTS
from diffpillars.training.recipe_file import SUFFIXES, read_recipe

MAX_WORKERS = 256
VALIDATION = (
    "val_data",
    "val_split",
    "eval_every",
    "val_metric",
    "val_limit",
    "val_iou",
    "val_all_objects",
)
RECORDED = ("data", "split", "classes", "init", "imagenet", "bca", *VALIDATION)


@dataclass(frozen=True, kw_only=True)
class Run(Recipe):
    """A recipe, and where and how it is carried out."""

    out: Path = Path("runs")
    """The folder for the checkpoint, the weights, the recipe and the logs."""
    data: Path | None = None
    """A data set's folder. It is required unless the preset generates its own scenes."""
    split: str = "train"
    """The split of the data set."""
    classes: tuple[str, ...] = ()
    """Learn these classes in place of the preset's, with their mean sizes from the labels. They
    must be all of the data's, unless it has KITTI's layout."""
    init: Path | None = None
    """Start from a weights file, "bundled" or "paper", wherever its tensors fit the model."""
    imagenet: bool = True
    """Whether the backbone starts from ImageNet's weights, which are downloaded."""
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
    val_data: Path | None = None
    """Validate on this data set. By default it is --data, or else 100 generated scenes."""
    val_split: str | None = None
    """Validate on this split. By default it is val."""
    eval_every: int | None = None
    """Validate after this many steps, and at the end. By default, at each checkpoint. Any of the
    options of validation turns it on."""
    val_metric: str | None = None
    """The figure that chooses best.safetensors, such as ap_bev or min:position_error. By default,
    the data set's own."""
    val_limit: int | None = None
    """Validate on only this many images, from the first."""
    val_iou: float | None = None
    """The overlap that a match must exceed in validation. By default, the data set's own."""
    val_all_objects: bool = False
    """Validate on every KITTI-format object, with no difficulty rule and no need for 2D boxes."""

    @property
    def validates(self) -> bool:
        given = (getattr(self, name) for name in VALIDATION)
        return any(value is not None and value is not False for value in given)

    def recorded(self) -> dict[str, Any]:
        """The options that its recipe file holds. Data that is no folder is only named there."""
        options = {name: getattr(self, name) for name in RECORDED}
        if isinstance(self.classes, str):
            options["classes"] = [self.classes]
        if isinstance(self.model, Model) and self.model.fingerprint and not self.init:
            options["init"] = self.model.weights_path
        for name in ("data", "val_data", "init"):
            value = options[name]
            if not isinstance(value, str | Path | None):
                options[name] = f"<a {type(value).__name__} that was given in Python>"
            elif name == "init" and value is not None and not Path(value).is_file():
                continue  # the name of bundled weights, even if a folder has that name too
            elif value is not None and Path(value).exists():
                options[name] = Path(value).absolute()
        return options


def load_run(path: Path) -> Run:
    """The run of a recipe file. Its folder is the file's own, if a run has started there."""
    types = {name: kind for name, kind in get_type_hints(Run).items() if name in RECORDED}
    recipe, options = read_recipe(path, types)
    has_run = any((path.parent / name).exists() for name in (CHECKPOINT, LINES))
    out = path.parent if has_run else Path("runs", path.stem)
    return Run(recipe.model, recipe.training, out=out, **options)


def is_recipe_file(name: object) -> bool:
    return isinstance(name, str | Path) and Path(name).suffix.lower() in SUFFIXES


def make_run(recipe: str | Path | Recipe | Model[Any], **options: Any) -> Run:
    """The `Run` that `train` carries out for these arguments."""
    if isinstance(recipe, str | Path) and is_recipe_file(recipe):
        recipe = load_run(Path(recipe))
        name = recipe.out.name
        given = {key: value for key, value in options.items() if key != "out" or value}
        options = {key: getattr(recipe, key) for key in (*RECORDED, "out")} | given
    elif isinstance(recipe, Model):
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
            "train takes a preset's name, a .yaml file, a Recipe or a Model, "
            f"got {type(recipe).__name__}"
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
    for option, count in {"--eval-every": run.eval_every, "--val-limit": run.val_limit}.items():
        if count is not None:
            require_count(option, count)
    with claim(run.out, [run.out / WEIGHTS], overwrite=True):
        saved = [run.out / x for x in (CHECKPOINT, WEIGHTS, BEST) if (run.out / x).exists()]
        if saved and not (run.resume or run.overwrite):
            raise InputError(
                f"{saved[0]} already exists: choose another --out, or pass --resume or --overwrite"
            )
        yield bool(saved)

"""`train`: sets a run up from its recipe and data, starts or resumes it, and runs the loop."""

import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any

import torch

from diffpillars.console import log
from diffpillars.datasets.base import DetectionDataset
from diffpillars.datasets.catalog import GENERATORS, as_dataset
from diffpillars.devices import CaptureError, running_on
from diffpillars.errors import InputError, TrainingStopped
from diffpillars.files import WriteError
from diffpillars.locks import claim
from diffpillars.models.base import Model
from diffpillars.models.catalog import build_model, load_model, preset, set_up_inference
from diffpillars.models.recipe import Recipe, TrainConfig
from diffpillars.models.weights import check_config, is_packaged, load_weights, to_preferred_layout
from diffpillars.seeding import preserving_random_state
from diffpillars.signals import deferred_signals
from diffpillars.training.batches import Batches
from diffpillars.training.checkpoint import load_checkpoint, saved_config
from diffpillars.training.distributed import ProcessGroup, join_processes
from diffpillars.training.folder import CHECKPOINT, UNREADABLE, WEIGHTS, RunFolder
from diffpillars.training.loop import train_loop
from diffpillars.training.prefetch import default_workers, prefetched
from diffpillars.training.state import TrainState
from diffpillars.training.step import GraphedStep, graph_obstacle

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


def make_run(recipe: str | Recipe | Model[Any], **options: Any) -> Run:
    """The `Run` that `train` carries out for these arguments."""
    if isinstance(recipe, Model):
        name, recipe = type(recipe).__name__, Recipe(recipe, TrainConfig())
        options = {"imagenet": False} | options
    elif isinstance(recipe, str):
        name, recipe = recipe, preset(recipe)
    elif isinstance(recipe, Recipe):
        name = type(recipe.model).__name__.removesuffix("Config")
    else:
        raise InputError(
            f"train takes a preset's name, a Recipe or a Model, got {type(recipe).__name__}"
        )
    own, schedule = ([x.name for x in fields(kind)] for kind in (Run, TrainConfig))
    if unknown := options.keys() - {*own[2:], *schedule}:
        raise InputError(
            f"there is no option {min(unknown)}: the options are {', '.join(own[2:] + schedule)}. "
            "To change the model, see `Recipe.override`"
        )
    changes = {f"training.{key}": options.pop(key) for key in schedule if key in options}
    options["out"] = Path(options.get("out") or Path("runs", name))
    return Run(recipe.model, recipe.override(changes).training, **options)


@contextmanager
def claim_run(run: Run) -> Iterator[bool]:
    """Checks the options, and locks the run's folder. Yields whether it holds an earlier run."""
    if run.resume and run.overwrite:
        raise InputError("pass --resume or --overwrite, not both")
    if run.compile and run.cuda_graph:
        raise InputError("--compile makes its own graphs, so leave out --cuda-graph True")
    if not 0 <= (run.workers or 0) <= MAX_WORKERS:
        raise InputError(f"--workers must be between 0 and {MAX_WORKERS}, got {run.workers}")
    with claim(run.out, [run.out / WEIGHTS], overwrite=True):
        saved = [path for path in (run.out / CHECKPOINT, run.out / WEIGHTS) if path.exists()]
        if saved and not (run.resume or run.overwrite):
            raise InputError(
                f"{saved[0]} already exists: choose another --out, or pass --resume or --overwrite"
            )
        yield bool(saved)


@preserving_random_state()
def execute(run: Run, stale_runs: Sequence[Path] = ()) -> Model[Any]:
    """Trains to the last step. The first save marks the runs in `stale_runs` as outdated."""
    # The folder is checked before the processes meet, when none of them can yet have written it.
    with claim_run(run) as exists:
        group, device = join_processes(run.device)
        is_built = isinstance(run.model, Model)
        gpus = [device] if device.type == "cuda" else []
        with (
            running_on(device),
            torch.random.fork_rng(gpus),
            _borrowing(run.model, run.compile) if is_built else nullcontext(),
        ):
            state, dataset = _start(run, run.resume and exists, group, device)
            init = Path(run.init) if run.init else None
            folder = RunFolder(run.out, run.overwrite and exists, stale_runs, init)
            _fit(run, state, dataset, folder)
        if not is_built:
            model = load_weights(run.out / WEIGHTS, lambda name, module: type(state.model))
            return set_up_inference(model, device)
        model = state.model.load(run.out / WEIGHTS)
        if model.infers_in_bf16 and not model.trained_in_bf16:  # which suited its earlier weights
            model.infers_in_bf16 = None
        return set_up_inference(model, device)


@contextmanager
def _borrowing(model: Model[Any], compiles: bool) -> Iterator[None]:
    """Lets a run train the caller's own model, and gives it back as it was if the run fails.

    A copy would lose the parameters' hooks, and its closures would still read the original.
    """
    device = model.device
    attributes = {x: getattr(model, x) for x in ("fingerprint", "trained_in_bf16")}
    was_training = model.training
    tensors = {name: t.to("cpu", copy=True) for name, t in model.state_dict().items()}
    try:
        yield
    except BaseException:
        model.to(device).train(was_training).load_state_dict(tensors, strict=False)
        vars(model).update(attributes)
        raise
    finally:
        model.zero_grad()
        for network in model.networks() if compiles else ():
            network._compiled_call_impl = None  # torch has no public way to undo `Module.compile`


def _model_and_data(
    run: Run, source: Model[Any] | None = None, resumes: bool = False
) -> tuple[Model[Any], DetectionDataset]:
    """A model with random weights, and its data. What it cannot learn is found now.

    The model takes any conventions that `source`, or the checkpoint that it `resumes`, needs.
    """
    config, is_built = run.model, isinstance(run.model, Model)
    if is_built and (run.classes or run.bca):
        raise InputError("classes and bca change a recipe: build this model with them instead")
    if run.bca:
        if not hasattr(config, "bca"):
            raise InputError("--bca goes with GUPNet, DEVIANT and DID-M3D")
        config = run.override({"model.bca": True}).model

    def build(config: Any) -> Model[Any]:
        torch.default_generator.manual_seed(run.training.seed)
        return to_preferred_layout(config) if is_built else build_model(config)

    model, classes = build(config), [run.classes] if isinstance(run.classes, str) else run.classes
    if run.data is not None:
        dataset = as_dataset(run.data, run.split, classes or model.classes, model.needs_depth)
    elif classes or model.generated_data is None:
        reason = "--classes needs it" if classes else "no generated scenes suit this model"
        raise InputError(f"give --data: {reason}")
    else:
        count = run.training.steps * run.training.batch_size
        dataset = GENERATORS[model.generated_data](
            count, run.split, Recipe(model.config, run.training)
        )
    is_pretrained = run.imagenet or run.init is not None
    if not is_built and (fitted := model.fit_config(dataset, classes, is_pretrained)) != config:
        model = build(config := fitted)
    earlier = (
        saved_config(run.out / CHECKPOINT, model) if resumes else getattr(source, "config", None)
    )
    if (
        not is_built
        and type(earlier) is type(config)
        and (new := model.config_after(earlier)) != config
    ):
        log(f"The model takes from {run.out if resumes else run.init}: {_changes(config, new)}.")
        model = build(config := new)
    if not is_built:
        suited = model.config_for(dataset, earlier if resumes else None)
        if suited != config:
            model = build(suited)
    check_config(model)  # now, and not at the first checkpoint
    model.prepare(dataset := model.training_data(dataset, run.device))
    return model, dataset


def _changes(old: Any, new: Any) -> str:
    """The fields of a config that differ from an older one's, with their values."""
    return ", ".join(
        _changes(before, value) if is_dataclass(value) else f"{name} = {value}"
        for name, value in vars(new).items()
        if value != (before := getattr(old, name))
    )


def _start(
    run: Run, resumes: bool, group: ProcessGroup, device: torch.device
) -> tuple[TrainState, DetectionDataset]:
    source = None
    if run.init and not resumes:
        source = load_model(None if str(run.init) == "bundled" else run.init)
    model, dataset = _model_and_data(run, source, resumes)
    if source is not None:
        if fresh := model.load_matching(source):
            log(
                f"{run.init} has nothing for {len(fresh)} tensors, such as {fresh[0]}: "
                "they start anew."
            )
    elif not resumes:
        if not isinstance(run.model, Model):
            model.check_new_start()
        if run.imagenet:
            model.load_imagenet()

    data: dict[str, object] = {"data": "freshly traced scenes", "split": run.split}
    if run.data is not None:
        data = {"data": dataset.name, "scenes": len(dataset), "content": dataset.fingerprint()}
    state = TrainState(model.to(device), run.training, data, group)
    if resumes:
        is_repaired = (run.out / UNREADABLE).exists()
        load_checkpoint(state, run.out / CHECKPOINT, is_repaired, run.out / WEIGHTS)
        if group.is_main:  # the run may have been killed between writing its two files
            state.ema.save(run.out / WEIGHTS)
    if not group.all_equal(state.step):
        raise InputError(
            f"the processes see different checkpoints in {run.out}: they must share it"
        )
    if run.resume:
        start = (
            f"Continuing from step {state.step}" if resumes else "Starting: there is no checkpoint"
        )
        log(f"{start} in {run.out}.")
    return state, dataset


def _uses_graph(run: Run, state: TrainState) -> bool:
    """A graph would freeze any choice that Python makes, so a user's own model must ask for one."""
    if run.cuda_graph is not None:
        return run.cuda_graph
    is_ours = is_packaged(type(state.model)) and not isinstance(run.model, Model)
    return is_ours and not run.compile and not graph_obstacle(state)


def _fit(run: Run, state: TrainState, dataset: DetectionDataset, folder: RunFolder) -> None:
    group, preview = state.group, dataset[0]
    batches = Batches(dataset, run.training, state.model, state.device, group)
    take_step = None
    if _uses_graph(run, state):
        take_step = GraphedStep(state, is_required=run.cuda_graph is not None)
    if run.compile:
        state.model.compile_networks()
    workers = default_workers(state.device) if run.workers is None else run.workers
    with deferred_signals() as received, prefetched(batches, state.step, workers) as ready:
        try:
            train_loop(state, ready, folder, preview, lambda: bool(received), take_step)
        except (InputError, OSError) as error:
            is_the_datas = not (isinstance(error, WriteError | CaptureError) or folder.replaces)
            if is_the_datas and (run.out / CHECKPOINT).exists():
                (run.out / UNREADABLE).write_text(f"{error}\nFix it, and pass --resume.\n", "utf-8")
            raise
        finally:
            for earlier in folder.earlier_runs():
                log(f"The run that this one replaces stays in {earlier} until it finishes.")
        stopped = group.any(bool(received))  # this also waits for the main process's files
    if stopped:
        raise TrainingStopped(
            f"Stopped at step {state.step}, and saved it. Pass --resume to continue.",
            received[0] if received else signal.SIGTERM,
        )

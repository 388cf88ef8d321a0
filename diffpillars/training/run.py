"""Carries out a training run: locks its folder, starts it, and runs the loop."""

import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch

from diffpillars.datasets.derived import TrainingData
from diffpillars.errors import InputError, TrainingStopped
from diffpillars.files import WriteError
from diffpillars.io.weights import BF16_TAG, is_packaged, load_weights
from diffpillars.models.base import Model
from diffpillars.models.catalog import set_up_inference
from diffpillars.models.protocols import Visualizer
from diffpillars.runtime.console import log
from diffpillars.runtime.devices import running_on
from diffpillars.runtime.graphs import CaptureError
from diffpillars.runtime.seeding import preserving_random_state
from diffpillars.runtime.signals import deferred_signals
from diffpillars.training.batches import make_batches
from diffpillars.training.callbacks import Callback
from diffpillars.training.description import describe, introduction
from diffpillars.training.distributed import join_processes
from diffpillars.training.folder import (
    CHECKPOINT,
    RECIPE,
    UNREADABLE,
    WEIGHTS,
    FirstSaveCallback,
    RunFolder,
)
from diffpillars.training.loop import train_loop
from diffpillars.training.options import Run, claim_run
from diffpillars.training.prefetch import default_workers, prefetched
from diffpillars.training.recipe_file import recipe_text, recorded_start
from diffpillars.training.start import start
from diffpillars.training.state import TrainState
from diffpillars.training.step import GraphedStep, compile_networks, graph_obstacle
from diffpillars.training.validation import Validation


@preserving_random_state()
def execute(
    run: Run, on_first_save: FirstSaveCallback | None = None, callbacks: Sequence[Callback] = ()
) -> Model[Any]:
    """Trains until the last step, or a callback's stop. Returns the model that it saved."""
    options = run.recorded()  # while a given model still knows the file that it came from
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
            state, dataset = start(run, run.resume and exists, group, device)
            validation = Validation(run, state.ema) if run.validates else None
            if validation:
                validation.start(state)
            init = Path(options["init"]) if options["init"] else None
            folder = RunFolder(run.out, run.overwrite and exists, init, on_first_save)
            folder.recipe = partial(recipe_text, run, type(state.model))
            folder.options = options | (recorded_start(run.out / RECIPE) if state.step else {})
            folder.facts = describe(run, state, dataset, validation)
            _fit(run, state, dataset, folder, validation, callbacks)
        if not is_built:
            model = load_weights(run.out / WEIGHTS, lambda name, module: type(state.model))
            return set_up_inference(model, device)
        model = state.model.load(run.out / WEIGHTS)
        if model.infers_in_bf16 and BF16_TAG not in model.weights_tags:
            model.infers_in_bf16 = None  # the setting suited its earlier weights
        return set_up_inference(model, device)


@contextmanager
def _borrowing(model: Model[Any], compiles: bool) -> Iterator[None]:
    """Lets a run train the caller's own model, and gives it back as it was if the run fails.

    A copy would lose the parameters' hooks, and its closures would still read the original.
    """
    device = model.device
    fingerprint = model.fingerprint
    tags = model.weights_tags
    was_training = model.training
    tensors = {name: t.to("cpu", copy=True) for name, t in model.state_dict().items()}
    try:
        yield
    except BaseException:
        model.to(device).train(was_training).load_state_dict(tensors, strict=False)
        model.fingerprint = fingerprint
        model.weights_tags = tags
        raise
    finally:
        model.zero_grad()
        if compiles:  # torch has no public way to undo `Module.compile`
            for network in model.networks():
                network._compiled_call_impl = None


def _uses_graph(run: Run, state: TrainState) -> bool:
    """Whether the run replays its steps as a CUDA graph.

    A graph would freeze any choice that Python makes, so a user's own model must ask for one.
    """
    if run.cuda_graph is not None:
        return run.cuda_graph
    is_ours = is_packaged(type(state.model)) and not isinstance(run.model, Model)
    return is_ours and not run.compile and not graph_obstacle(state)


def _fit(
    run: Run,
    state: TrainState,
    dataset: TrainingData,
    folder: RunFolder,
    validation: Validation | None,
    callbacks: Sequence[Callback],
) -> None:
    """Runs the loop. Raises `TrainingStopped` if a signal ends it, once its step is saved."""
    group = state.group
    preview = dataset[0] if isinstance(state.model, Visualizer) else None
    batches = make_batches(dataset, run.training, state.model, state.device, group)
    take_step = None
    if _uses_graph(run, state):
        take_step = GraphedStep(state, is_required=run.cuda_graph is not None)
    if run.compile:
        compile_networks(state.model)
    workers = default_workers(state.device) if run.workers is None else run.workers
    log(introduction(folder.facts))
    with deferred_signals() as received, prefetched(batches, state.step, workers) as ready:
        try:
            train_loop(
                state,
                ready,
                folder,
                preview,
                lambda: bool(received),
                take_step,
                validation,
                callbacks,
            )
        except (InputError, OSError) as error:
            is_data_error = not isinstance(error, WriteError | CaptureError)
            if is_data_error and not folder.replaces and (run.out / CHECKPOINT).exists():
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
    if state.step < run.training.steps:
        log(f"A callback stopped the run at step {state.step}.")

"""Carries a run out: its data, its start or its checkpoint, and the loop."""

import signal
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from diffpillars.cli.claims import claim
from diffpillars.cli.options import choose_device
from diffpillars.cli.runs import Run
from diffpillars.errors import InputError
from diffpillars.models.baam import Baam
from diffpillars.models.base import Model
from diffpillars.models.catalog import build_model, load_model
from diffpillars.models.diffusion_pillars import DiffusionPillars
from diffpillars.models.weights import borrow_weights
from diffpillars.signals import deferred_signals
from diffpillars.training.batches import Batches
from diffpillars.training.folder import CHECKPOINT, UNREADABLE, WEIGHTS, RunFolder, save_average
from diffpillars.training.loop import train
from diffpillars.training.prefetch import default_workers, prefetched
from diffpillars.training.sources import fit_config, generated_source, stored_source
from diffpillars.training.state import TrainState
from diffpillars.training.step import GraphedStep
from diffpillars.training.team import Team, joined
from diffpillars.viz.boxes import boxes_figure
from diffpillars.viz.cars import overlay
from diffpillars.viz.figure import pipeline_figure

PICTURE_STEPS = 4


def teamed(run: Run) -> AbstractContextManager[tuple[Team, torch.device]]:
    return joined(choose_device(run.device))


def saved_files(run: Run) -> list[Path]:
    """What an earlier run left in this one's folder. Raises if the run may not touch it."""
    if run.resume and run.overwrite:
        raise InputError("pass --resume or --overwrite, not both")
    claim(run.out, [run.out / WEIGHTS], overwrite=True)
    saved = [path for path in (run.out / CHECKPOINT, run.out / WEIGHTS) if path.exists()]
    if saved and not (run.resume or run.overwrite):
        raise InputError(
            f"{saved[0]} already exists: choose another --out, or pass --resume or --overwrite"
        )
    return saved


def execute(run: Run, team: Team, device: torch.device, others: Sequence[Path] = ()) -> None:
    """Trains to the last step. After a signal to stop it saves, and exits as the signal would.

    With --overwrite, its first save marks the runs in the folders `others` as outdated.
    """
    saved = saved_files(run)
    torch.manual_seed(run.training.seed)
    model: Any = build_model(fit_config(run.model, run.data, run.split, run.classes, team.say))
    source: Any = (
        stored_source(model, run.data, run.split, team.say)
        if run.data
        else generated_source(model, run.training, run.split)
    )
    if isinstance(model, Baam):
        model.heads.adopt(source.templates)
    shown, resumes = source[0].view, run.resume and bool(saved)
    batches = Batches(source, run.training, model, device, team)
    if not resumes and (fresh := _initialize(model, run)):
        team.say(
            f"{run.init} has nothing for {len(fresh)} tensors, such as {fresh[0]}: they start anew."
        )

    data: dict[str, object] = {"data": "freshly traced scenes", "split": run.split}
    if run.data:
        data = {"data": f"{run.data.resolve().name}/{run.split}", "scenes": len(source)}
        data["content"] = source.fingerprint()
    state = TrainState(
        model.to(device, memory_format=torch.channels_last), run.training, data, team
    )
    take_step = GraphedStep(state) if run.cuda_graph else None
    if resumes:
        state.load(run.out / CHECKPOINT, is_mended=(run.out / UNREADABLE).exists())
        if team.leads:  # the run may have been killed between its two files
            save_average(state, run.out / WEIGHTS)
    if not team.agree(state.step):
        raise InputError(
            f"the processes see different checkpoints in {run.out}: they must share it"
        )
    if run.resume:
        start = (
            f"Continuing from step {state.step}" if resumes else "Starting: there is no checkpoint"
        )
        team.say(f"{start} in {run.out}.")
    if run.compile:
        state.compile()
    folder = RunFolder(run.out, run.overwrite and bool(saved), others if run.overwrite else ())

    def draw(model: Model[Any]) -> Tensor:
        image, camera = shown.image, shown.truth.camera
        if isinstance(model, DiffusionPillars):
            return pipeline_figure(model, image, camera, steps=PICTURE_STEPS)[0]
        if isinstance(model, Baam):
            return overlay(image, camera, model.find_cars(image, camera), model.templates.faces)
        return boxes_figure(image, model.reconstruct(image, camera), model.classes, shown.truth)

    workers = default_workers(device) if run.workers is None else run.workers
    with deferred_signals() as received, prefetched(batches, state.step, workers) as ready:
        try:
            train(state, ready, draw, folder, lambda: bool(received), take_step)
        except InputError as error:
            if (run.out / CHECKPOINT).exists() and not folder.replaces:
                (run.out / UNREADABLE).write_text(
                    f"{error}\nMend it, and pass --resume.\n", "utf-8"
                )
            raise
        finally:
            for earlier in folder.earlier_runs() if team.leads else ():
                team.say(f"The run that this one replaces stays in {earlier} until it finishes.")
        stopped = team.any(bool(received))  # this also waits for the leader's files
    if stopped:
        team.say(f"Stopped at step {state.step}, and saved it. Pass --resume to continue.")
        sys.exit(128 + (received[0] if received else signal.SIGTERM))
    if team.leads:
        with suppress(OSError):  # as in `Team.say`
            print(f"Trained {state.step} steps. The weights are in {run.out / WEIGHTS}", flush=True)


def _initialize(model: Model[Any], run: Run) -> list[str]:
    """Returns the names of the tensors that --init could not supply."""
    if run.init:
        is_bundled = str(run.init) == "bundled"
        source = DiffusionPillars.from_pretrained() if is_bundled else load_model(run.init)
        if isinstance(source, Baam) and isinstance(model, Baam):
            if not source.templates.matches(model.templates):
                del source.heads.shape  # all that it knows is of other cars
            source.heads.templates, source.heads.faces = model.templates
        return borrow_weights(model, source)
    if not run.no_imagenet:
        model.load_imagenet()
    return []

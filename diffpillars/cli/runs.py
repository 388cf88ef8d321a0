"""A training run, as the commands `train` and `ablate` describe and carry it out."""

import shutil
import signal
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import tyro
from torch import Tensor

from diffpillars.cli.options import STYLE, Device, choose_device, claim
from diffpillars.data.samples import Source
from diffpillars.data.splits import Split, open_split
from diffpillars.data.synthetic import SyntheticClevr
from diffpillars.errors import InputError
from diffpillars.models.diffusion_pillars import PRESETS, DiffusionPillars, Recipe
from diffpillars.models.weights import borrow_weights
from diffpillars.training.batches import Batches
from diffpillars.training.loop import CHECKPOINT, LOGS, WEIGHTS, save_average, train
from diffpillars.training.signals import deferred_signals
from diffpillars.training.state import TrainState
from diffpillars.training.team import Team, joined
from diffpillars.viz.figure import pipeline_figure

TRACED_SAMPLES = 8  # paths per pixel, when scenes are traced during training
PICTURE_STEPS = 4


@dataclass(frozen=True)
class Run(Recipe):
    out: Path = Path("runs")
    """The folder for the checkpoint, the weights and TensorBoard's logs."""
    data: Path | None = None
    """In CLEVR's layout, or images with scene files. Without any, each step traces new scenes."""
    split: str = "train"
    init: Path | None = None
    """Start from a weights file, or from "bundled", wherever its tensors fit the model."""
    no_imagenet: bool = False
    """Start the backbone from random weights, and download nothing."""
    resume: bool = False
    """Continue from the checkpoint in --out, or start if the run has saved none yet."""
    overwrite: bool = False
    """Discard the run in --out, and start again."""
    compile: bool = False
    """Run the networks under torch.compile. The first step then takes minutes."""
    device: Device = "auto"


AnyRun = TypeVar("AnyRun", bound=Run)


def parse(command: str, kind: type[AnyRun], args: Sequence[str]) -> AnyRun:
    """A preset's run, with the fields that the arguments change."""
    folder = Path("runs") if command == "train" else Path("runs", command)
    runs = {
        name: (recipe.__doc__ or "", kind(**vars(recipe()), out=folder / name))
        for name, recipe in PRESETS.items()
    }
    return tyro.extras.overridable_config_cli(
        runs, args=args, prog=f"diffpillars {command}", config=STYLE
    )


def teamed(run: Run) -> AbstractContextManager[tuple[Team, torch.device]]:
    return joined(choose_device(run.device))


def saved_files(run: Run) -> list[Path]:
    """What an earlier run left in this one's folder. Raises if the run may not touch it."""
    if run.resume and run.overwrite:
        raise InputError("pass --resume or --overwrite, not both")
    claim([run.out / WEIGHTS], overwrite=True)
    saved = [path for path in (run.out / CHECKPOINT, run.out / WEIGHTS) if path.exists()]
    if saved and not (run.resume or run.overwrite):
        raise InputError(
            f"{saved[0]} already exists: choose another --out, or pass --resume or --overwrite"
        )
    return saved


def execute(run: Run, team: Team, device: torch.device, others: Sequence[Path] = ()) -> None:
    """Trains to the last step. After SIGTERM or Ctrl-C it saves, and exits as the signal would.

    --overwrite discards the runs in the folders `others` along with this one.
    """
    saved, source = saved_files(run), _source(run, team, device)
    shown, resumes = source[0].view, run.resume and bool(saved)
    width, classes = run.model.image_size[0], run.model.layout.classes
    batches = Batches(source, run.training, classes, width, device, team)
    torch.manual_seed(run.training.seed)
    model: Any = DiffusionPillars(run.model)
    if not resumes and (fresh := _initialize(model, run)):
        team.say(
            f"{run.init} has nothing for {len(fresh)} tensors, such as {fresh[0]}: they start anew."
        )

    data: dict[str, object] = {"data": "freshly traced scenes"}
    if run.data:
        data = {"data": f"{run.data.resolve().name}/{run.split}", "scenes": len(source)}
    state = TrainState(
        model.to(device, memory_format=torch.channels_last), run.training, data, team
    )
    if resumes:
        state.load(run.out / CHECKPOINT)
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
        model.compile_networks()
    if run.overwrite and team.leads:
        batches(0)  # data that does not suit the model should fail before anything is deleted
        for folder in (run.out, *others):
            _discard(folder)

    def draw(model: DiffusionPillars) -> Tensor:
        return pipeline_figure(model, shown.image, shown.truth.camera, steps=PICTURE_STEPS)[0]

    with deferred_signals() as received:
        train(state, batches, draw, run.out, lambda: bool(received))
        stopped = team.any(bool(received))  # this also waits for the leader's files
    if stopped:
        team.say(f"Stopped at step {state.step}, and saved it. Pass --resume to continue.")
        sys.exit(128 + (received[0] if received else signal.SIGTERM))
    if team.leads:
        print(f"Trained {state.step} steps. The weights are in {run.out / WEIGHTS}", flush=True)


def _discard(folder: Path) -> None:
    for name in (WEIGHTS, CHECKPOINT):
        (folder / name).unlink(missing_ok=True)
    shutil.rmtree(folder / LOGS, ignore_errors=True)


def _source(run: Run, team: Team, device: torch.device) -> Source:
    if run.data:
        dataset = open_split(run.data, run.split)
        _check_objects(dataset, run, team)
        return dataset
    config = run.training
    count, edits = config.steps * config.batch_size, config.edit_share > 0
    size = run.model.image_size
    return SyntheticClevr(count, run.split, config.seed, size, TRACED_SAMPLES, edits, device)


def _check_objects(dataset: Split, run: Run, team: Team) -> None:
    """Finds labels and places that the model cannot learn before it trains, not hours later."""
    objects, classes, grid = dataset.objects(), run.model.layout.classes, run.model.encoder.grid
    if unknown := sorted({item.label for item in objects} - set(classes)):
        raise InputError(
            f"unknown label {unknown[0]!r}: --model.layout.classes has {', '.join(classes)}"
        )
    outside = sum(
        not all(grid.lower[k] <= item.box[k] <= grid.upper[k] for k in (0, 1)) for item in objects
    )
    message = (
        f"{outside} of {len(objects)} boxes lie outside the grid, from {grid.lower[:2]} to "
        f"{grid.upper[:2]}, and cannot be learned: see --model.encoder.grid.lower and .upper"
    )
    if 2 * outside > len(objects):
        raise InputError(message)
    if outside:
        team.say(message)
    solids = run.model.solids
    if solids.bevels and (hidden := sum(solids.buries(item.box[:3]) for item in objects)):
        raise InputError(
            f"{hidden} boxes lie below z = 0 or behind --model.solids.backdrop, where the renderer "
            "cannot see them: move the backdrop, or use clevr-tiny, which assumes no ground"
        )


def _initialize(model: DiffusionPillars, run: Run) -> list[str]:
    """Returns the names of the tensors that --init could not supply."""
    if run.init:
        path = None if str(run.init) == "bundled" else run.init
        return borrow_weights(model, DiffusionPillars.from_pretrained(path))
    if not run.no_imagenet:
        model.encoder.load_imagenet_backbone()
    return []

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import tyro
from torch import Tensor

from diffpillars.cli.options import STYLE, Device, choose_device, claim
from diffpillars.data.clevr import Clevr
from diffpillars.data.samples import Source
from diffpillars.data.synthetic import SyntheticClevr
from diffpillars.errors import InputError
from diffpillars.models.diffusion_pillars import PRESETS, DiffusionPillars, Recipe
from diffpillars.training.batches import Batches
from diffpillars.training.loop import CHECKPOINT, LOGS, WEIGHTS, train
from diffpillars.training.state import TrainState
from diffpillars.viz.figure import pipeline_figure

TRACED_SAMPLES = 8  # paths per pixel, when scenes are traced during training
PICTURE_STEPS = 4


@dataclass(frozen=True)
class Run(Recipe):
    out: Path = Path("runs")
    """The folder for the checkpoint, the weights and TensorBoard's logs."""
    data: Path | None = None
    """A data set in CLEVR's layout. Without one, every step traces fresh scenes."""
    split: str = "train"
    no_imagenet: bool = False
    """Start the backbone from random weights, and download nothing."""
    resume: bool = False
    """Continue from the checkpoint in --out."""
    overwrite: bool = False
    """Discard the run in --out, and start again."""
    compile: bool = False
    """Run the networks under torch.compile. The first step then takes minutes."""
    device: Device = "auto"


def main(args: Sequence[str]) -> None:
    runs = {
        name: (recipe.__doc__ or "", Run(**vars(recipe()), out=Path("runs", name)))
        for name, recipe in PRESETS.items()
    }
    run = tyro.extras.overridable_config_cli(
        runs, args=args, prog="diffpillars train", config=STYLE
    )
    if run.resume and run.overwrite:
        raise InputError("pass --resume or --overwrite, not both")
    saved = [path for path in (run.out / CHECKPOINT, run.out / WEIGHTS) if path.exists()]
    if saved and not (run.resume or run.overwrite):
        raise InputError(
            f"{saved[0]} already exists: choose another --out, or pass --resume or --overwrite"
        )

    claim([run.out / WEIGHTS], overwrite=True)
    device = choose_device(run.device)
    source = _source(run, device)
    shown = source[0].view
    state = _start(run, device)
    width, classes = run.model.image_size[0], run.model.layout.classes
    batches = Batches(source, run.training, classes, width, device)
    if run.overwrite:
        batches(0)  # data that does not suit the model should fail before anything is deleted
        for path in saved:
            path.unlink()
        shutil.rmtree(run.out / LOGS, ignore_errors=True)

    def draw(model: DiffusionPillars) -> Tensor:
        return pipeline_figure(model, shown.image, shown.truth.camera, steps=PICTURE_STEPS)[0]

    train(state, batches, draw, run.out)
    print(f"Trained {state.step} steps. The weights are in {run.out / WEIGHTS}")


def _source(run: Run, device: torch.device) -> Source:
    if run.data:
        return Clevr(run.data, run.split)
    config = run.training
    count, edits = config.steps * config.batch_size, config.edit_share > 0
    size = run.model.image_size
    return SyntheticClevr(count, run.split, config.seed, size, TRACED_SAMPLES, edits, device)


def _start(run: Run, device: torch.device) -> TrainState:
    torch.manual_seed(run.training.seed)
    model: Any = DiffusionPillars(run.model)
    if not (run.resume or run.no_imagenet):
        model.encoder.load_imagenet_backbone()
    data = f"{run.data.resolve().name}/{run.split}" if run.data else "freshly traced scenes"
    state = TrainState(model.to(device, memory_format=torch.channels_last), run.training, data)
    if run.resume:
        state.load(run.out / CHECKPOINT)
    if run.compile:
        model.compile_networks()
    return state

"""A training run, as `train` and the commands that train several describe it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

import tyro

from diffpillars.cli.options import STYLE, Device
from diffpillars.errors import InputError
from diffpillars.models.baam import BaamConfig
from diffpillars.models.recipe import Recipe

MAX_WORKERS = 256


@dataclass(frozen=True)
class Run(Recipe):
    out: Path = Path("runs")
    """The folder for the checkpoint, the weights and TensorBoard's logs."""
    data: Path | None = None
    """CLEVR, KITTI, ApolloCar3D, or images with scene files. By default, newly made scenes."""
    split: str = "train"
    classes: tuple[str, ...] = field(default=(), kw_only=True)
    """Learn these classes of --data in place of the preset's, with their sizes from the labels."""
    init: Path | None = None
    """Start from a weights file, or from "bundled", wherever its tensors fit the model."""
    no_imagenet: bool = False
    """Start the backbone from random weights, and download nothing."""
    resume: bool = False
    """Continue from the checkpoint in --out, or start if the run has saved none yet."""
    overwrite: bool = False
    """Start again. The run in --out is kept until this one has finished."""
    compile: bool = False
    """Run the networks under torch.compile. The first step then takes minutes."""
    cuda_graph: bool = field(default=False, kw_only=True)
    """Replay the whole step, with the optimiser, as one CUDA graph. No real GPU has tried this."""
    workers: int | None = field(default=None, kw_only=True)
    """Processes that prepare batches. By default, up to 8 for a GPU, and none for the CPU."""
    device: Device = "auto"
    bca: bool = False
    """Add bi-contextual attention to GUPNet, DEVIANT or DID-M3D."""


AnyRun = TypeVar("AnyRun", bound=Run)


def parse(
    command: str,
    kind: type[AnyRun],
    presets: Mapping[str, Callable[[], Recipe]],
    args: Sequence[str],
) -> AnyRun:
    """A preset's run, with the fields that the arguments change."""
    folder = Path("runs") if command == "train" else Path("runs", command)
    runs = {
        name: (recipe.__doc__ or "", kind(**vars(recipe()), out=folder / name))
        for name, recipe in presets.items()
    }
    prog = f"diffpillars {command}"
    run = tyro.extras.overridable_config_cli(runs, args=args, prog=prog, config=STYLE)
    if isinstance(run.model, BaamConfig) and run.no_imagenet and not run.init:
        rcnn = run.model.rcnn  # random weights must not stay frozen
        rcnn = replace(rcnn, backbone=replace(rcnn.backbone, frozen=False))
        run = replace(run, model=replace(run.model, rcnn=rcnn))
    if run.bca and not hasattr(run.model, "bca"):
        raise InputError("--bca goes with GUPNet, DEVIANT and DID-M3D")
    if run.compile and run.cuda_graph:
        raise InputError("pass --compile or --cuda-graph, not both: --compile makes its own graphs")
    if not 0 <= (run.workers or 0) <= MAX_WORKERS:
        raise InputError(f"--workers must be between 0 and {MAX_WORKERS}, got {run.workers}")
    return replace(run, model=replace(run.model, bca=True)) if run.bca else run

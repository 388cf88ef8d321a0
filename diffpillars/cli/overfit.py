"""A check from pixels to KITTI's scorer: small detectors must learn a few real frames by heart."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import tyro

from diffpillars.cli.options import ModelOptions, Seed, command
from diffpillars.cli.runs import Run
from diffpillars.cli.studies import StudyOptions, publish, table_paths, train_all
from diffpillars.data.kitti import Kitti
from diffpillars.data.kitti_files import DIFFICULTIES
from diffpillars.errors import InputError, require_among
from diffpillars.evaluation import score_frames
from diffpillars.models.budgets import OVERFITTING
from diffpillars.models.catalog import PRESETS
from diffpillars.training.folder import WEIGHTS

MAX_FRAMES = 64
RUNS = "caddn", *(name + bca for name in ("gupnet", "deviant", "did-m3d") for bca in ("", "-bca"))


def overfit(
    data: Path,
    split: str,
    options: Annotated[StudyOptions, tyro.conf.arg(name="")],
    models: tuple[str, ...] = RUNS,
    steps: int = OVERFITTING.steps,
    seed: Seed = 0,
    out: Path = Path("runs/overfit"),
) -> None:
    """Trains each overfit- preset on a few KITTI frames, and counts the cars that it finds in them.

    Args:
        data: KITTI's folder.
        split: A list in its ImageSets, of about ten frames. They make up every batch.
        models: Some of the default ones.
        steps: For each model.
        out: The folder for the runs and the table.
    """
    require_among("--models", models, RUNS)
    frames, outputs = Kitti(data, split), table_paths(out, data, split)
    if len(frames) > MAX_FRAMES:
        raise InputError(f"the split may have {MAX_FRAMES} frames at most, and has {len(frames)}")
    cars = (frames.labels.names == "car") & frames.labels.within(DIFFICULTIES["moderate"])
    if not cars.any():
        raise InputError("the split has no Moderate car to find")
    budget = replace(OVERFITTING, steps=steps, batch_size=len(frames), seed=seed)
    runs = {}
    for name in models:
        model = PRESETS[f"overfit-{name.removesuffix('-bca')}"]().model
        model = replace(model, bca=True) if name.endswith("-bca") else model
        runs[name] = Run(model, budget, out / name, data, split, **vars(options))
    if not train_all(list(runs.values()), outputs):
        return

    results, wanted = {}, ("strict", "Car", "3d", "moderate")
    for name, run in runs.items():
        curves = score_frames(frames, ModelOptions(run.out / WEIGHTS, device=options.device).load())
        counts = [
            (c.hits, c.false_positives)
            for c in curves.curves
            if (c.setting, c.name, c.metric, c.difficulty) == wanted
        ]
        results[name] = dict(zip(("found", "false_positives"), (*counts, (0, 0))[0], strict=True))
    header = "Model", f"Found, of {cars.sum()} Moderate cars", "False positives"
    note = (
        f"Each model took {steps:,} steps on these {len(frames)} frames, with the true boxes' "
        "faces as depth. A match needs a 3D IoU above 0.7."
    )
    rows = [header, *((name, *row.values()) for name, row in results.items())]
    publish(outputs, rows, note, training=budget, cars=int(cars.sum()), results=results)


main = command("overfit", overfit)

"""A check from pixels to KITTI's scorer: small detectors must learn a few real frames by heart."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from diffpillars.api.evaluation import evaluate
from diffpillars.datasets.catalog import open_dataset
from diffpillars.datasets.kitti.moderate_cars import count_moderate_cars, moderate_car_matches
from diffpillars.errors import InputError
from diffpillars.experiments import tables
from diffpillars.models.catalog import presets
from diffpillars.training.options import make_run

MAX_FRAMES = 64


def rows() -> dict[str, str]:
    """Each row's name and its `overfit-` preset. A model that can have BCA gets a second row."""
    return {
        name.removeprefix("overfit-") + suffix: name
        for name, make in presets().items()
        if name.startswith("overfit-")
        for suffix in (("", "-bca") if hasattr(make().model, "bca") else ("",))
    }


def overfit(
    data: str | Path,
    split: str,
    *,
    models: Sequence[str] = (),
    out: str | Path = "runs/overfit",
    **options: Any,
) -> tables.Table:
    """Trains the `models`, or all, on a few KITTI frames, and counts the cars that each finds.

    Every batch holds the whole split. The `options` are those of `train`, such as steps and seed.
    """
    chosen = tables.choose_rows("--models", models, rows())
    frames = open_dataset(data, split, depth=False)
    if len(frames) > MAX_FRAMES:
        raise InputError(f"the split may have {MAX_FRAMES} frames at most, and has {len(frames)}")
    if not (cars := count_moderate_cars(frames)):
        raise InputError("the split has no Moderate car to find")
    options |= {"data": frames, "batch_size": len(frames)}
    runs = {
        name: make_run(preset, out=Path(out, name), bca=name.endswith("-bca"), **options)
        for name, preset in chosen.items()
    }
    with tables.train_all(
        [*runs.values()], path := tables.table_path(Path(out), frames.name)
    ) as is_main:
        if not is_main:
            return tables.Table()
        results = {
            name: moderate_car_matches(evaluate(tables.model_of(run), frames).evaluator)
            for name, run in runs.items()
        }
        training = next(iter(runs.values())).training
        note = (
            f"Each model took {training.steps:,} steps on these {len(frames)} frames, with the "
            "true boxes' faces as depth. A match needs a 3D IoU above 0.7."
        )
        header = "Model", f"Found, of {cars} Moderate cars", "False positives"
        lines = [header, *((name, *row.values()) for name, row in results.items())]
        return tables.write_table(path, lines, note, training=training, cars=cars, results=results)

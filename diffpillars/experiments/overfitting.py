"""A check from pixels to KITTI's scorer: small detectors must learn a few real frames by heart."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

from diffpillars.api.evaluation import evaluate
from diffpillars.datasets.base import DetectionDataset
from diffpillars.datasets.catalog import open_dataset
from diffpillars.datasets.kitti.moderate_cars import count_moderate_cars, moderate_car_matches
from diffpillars.errors import InputError
from diffpillars.experiments import tables
from diffpillars.models.base import Model
from diffpillars.models.catalog import presets
from diffpillars.training.options import make_run

MAX_FRAMES = 64
PRESET_PREFIX = "overfit-"


@runtime_checkable
class HasBcaOption(Protocol):
    """A config whose model can have bi-contextual attention."""

    bca: bool


class Row(NamedTuple):
    preset: str
    bca: bool = False


def rows() -> dict[str, Row]:
    """The table's rows by name: one for each `overfit-` preset, and another if it can have BCA."""
    found = {}
    for preset, make_recipe in presets().items():
        if preset.startswith(PRESET_PREFIX):
            name = preset.removeprefix(PRESET_PREFIX)
            found[name] = Row(preset)
            if isinstance(make_recipe().model, HasBcaOption):
                found[f"{name}-bca"] = Row(preset, bca=True)
    return found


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
    cars = count_moderate_cars(frames)
    if not cars:
        raise InputError("the split has no Moderate car to find")
    options |= {"data": frames, "batch_size": len(frames)}
    runs = {
        name: make_run(row.preset, out=Path(out, name), bca=row.bca, **options)
        for name, row in chosen.items()
    }
    training = tables.first_run(runs).training
    spec = tables.TableSpec(
        out=Path(out),
        runs=runs,
        test=frames,
        score=_count_matches,
        header=("Model", f"Found, of {cars} Moderate cars", "False positives"),
        cells=lambda name, counts: (name, *counts.values()),
        note=(
            f"Each model took {training.steps:,} steps on these {len(frames)} frames, with the "
            "true boxes' faces as depth. A match needs a 3D IoU above 0.7."
        ),
        record={"training": training, "cars": cars},
    )
    return tables.run_table(spec)


def _count_matches(name: str, model: Model[Any], frames: DetectionDataset) -> dict[str, int]:
    return moderate_car_matches(evaluate(model, frames).evaluator)

"""Table S-3 of BAAM's supplement, with its figures: GSNet and BAAM, trained at one budget."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from diffpillars.api.evaluation import Metrics, evaluate
from diffpillars.errors import require_among
from diffpillars.experiments import tables
from diffpillars.experiments.car_figures import FIGURES
from diffpillars.metrics.a3dp import LOOSE, STRICT
from diffpillars.models.catalog import preset
from diffpillars.training.options import make_run

PRESET_FAMILIES = "pascal", "apollo", "streets"
HEADER = (
    *("Model", "A3DP-Abs", "c-l", "c-s", "A3DP-Rel", "c-l", "c-s"),
    *("Table S-3's A3DP-Abs", "Table S-3's A3DP-Rel"),
)
NOT_COMPARABLE = (
    "Table S-3 is on Pascal3D+, with a split, a scale and templates that are not public."
)


class Row(NamedTuple):
    title: str
    paper: tuple[float, float]  # the supplement's mean A3DP-Abs and A3DP-Rel


ROWS = {  # by the second half of their presets' names
    "gsnet": Row("GSNet", (13.83, 4.42)),
    "baam": Row("BAAM", (20.73, 8.17)),
}


def compare_cars(
    presets: str,
    *,
    test_data: Any = None,
    test_split: str = "val",
    models: Sequence[str] = (),
    out: str | Path | None = None,
    **options: Any,
) -> tables.Table:
    """Trains the `models`, or all, on the same batches with the same optimiser, and scores them.

    Figures S-3 to S-5 are saved beside the table. All need BAAM, and S-3 also needs GSNet.

    Args:
        presets: "pascal", "apollo" or "streets". Every model takes the schedule of BAAM's preset.
        test_data: By default, the training `data`, or else 300 generated streets.
        test_split: The split to score on.
        models: Some of "gsnet" and "baam".
        out: The folder for the runs and the table. By default, ``runs/compare-<presets>``.
        options: Those of `train`, such as data, steps, batch_size and seed.
    """
    require_among("presets", [presets], PRESET_FAMILIES)
    chosen = tables.choose_rows("--models", models, ROWS)
    training = preset(f"{presets}-baam").training
    out = Path(out or f"runs/compare-{presets}")
    runs = {}
    for name in chosen:
        recipe = replace(preset(f"{presets}-{name}"), training=training)
        runs[name] = make_run(recipe, out=out / name, **options)
    first = tables.first_run(runs)
    test = tables.cars_to_score(first, test_data, test_split)
    budget = tables.budget_note("model", first.training, test)
    spec = tables.TableSpec(
        out=out,
        runs=runs,
        test=test,
        score=lambda name, model, test: evaluate(model, test),
        header=HEADER,
        cells=_cells,
        note=f"{budget}\n{NOT_COMPARABLE}",
        record={
            "models": {name: run.model for name, run in runs.items()},
            "training": first.training,
            "imagenet": first.imagenet,
        },
        pictures={name: draw for name, (draw, needs) in FIGURES.items() if needs <= runs.keys()},
    )
    return tables.run_table(spec)


def _cells(name: str, figures: Metrics) -> list[object]:
    aps = []
    for metric in figures["baam"].values():  # A3DP-Abs, and then A3DP-Rel
        aps += [100 * metric[level] for level in ("mean", LOOSE, STRICT)]
    return [ROWS[name].title, *aps, *ROWS[name].paper]

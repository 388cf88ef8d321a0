"""Table S-2 of BAAM's supplement: DEVIANT without and with BCA, over several seeds."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from diffpillars.api.evaluation import Metrics
from diffpillars.datasets.kitti.moderate_cars import count_moderate_cars
from diffpillars.errors import InputError, require_among, require_count
from diffpillars.experiments import tables
from diffpillars.training.options import make_run

SEEDS = 3
PLAIN = "DEVIANT"
WITH_BCA = "DEVIANT + BCA"
DIFFERENCE = "Difference"
DIFFICULTIES = "easy", "moderate", "hard"
SPREAD = "A cell is their mean ± standard deviation, and the difference is taken seed by seed."
KITTI_CAVEATS = (
    "AP is R40 for cars, at IoU 0.7. Table S-2 is on KITTI's test set, whose labels are not public."
)
CLEVR_CAVEATS = (
    "This DEVIANT is a small variant that is given the ground plane, which the published model is "
    "not. Table S-2 is on KITTI's test set, so its figures cannot be compared with these. There, "
    "BCA raises the Moderate AP 3D from 14.46 to 14.52."
)


class Benchmark(NamedTuple):
    """The columns of the table for one kind of data."""

    columns: Sequence[str]
    read: Callable[[Metrics], list[float]]  # gives a run's value in each column
    caveats: str
    published: Mapping[str, Sequence[float]]  # the supplement's rows, by their titles


def _car_aps(figures: Metrics) -> list[float]:
    car = figures["strict"]["Car"]
    return [car[metric]["R40"][level] for metric in ("3d", "bev") for level in DIFFICULTIES]


def _scene_scores(figures: Metrics) -> list[float]:
    error = figures["position_error"]  # None if no box is near a true one
    centimetres = math.nan if error is None else 100 * error
    return [figures["ap_bev"], figures["ap_3d"], figures["ap_3d_90"], centimetres]


KITTI = Benchmark(
    [f"AP {metric}, {level.title()}" for metric in ("3D", "BEV") for level in DIFFICULTIES],
    _car_aps,
    KITTI_CAVEATS,
    {
        f"Table S-2's {PLAIN}": (21.88, 14.46, 11.89, 29.65, 20.44, 17.43),
        f"Table S-2's {WITH_BCA}": (21.82, 14.52, 11.99, 30.03, 20.75, 17.60),
    },
)
BENCHMARKS = {  # by the first half of their presets' names
    "kitti": KITTI,
    "overfit": KITTI._replace(
        caveats=f"This DEVIANT is a small variant, made to overfit a few frames. {KITTI_CAVEATS}"
    ),
    "clevr": Benchmark(
        ["AP BEV", "AP 3D", "AP 3D at IoU 0.9", "Position error, cm"],
        _scene_scores,
        CLEVR_CAVEATS,
        {},
    ),
}


def compare_bca(
    presets: str,
    data: Any,
    *,
    test_data: Any = None,
    test_split: str = "val",
    seeds: int = SEEDS,
    seed: int = 0,
    out: str | Path | None = None,
    **options: Any,
) -> tables.Table:
    """Trains DEVIANT without and with BCA, once for each seed, and tabulates their mean AP.

    Args:
        presets: "kitti" for the published model, "overfit" for a small one on KITTI's layout, or
            "clevr" for a small one on generated scenes.
        data: The data set to train on.
        test_data: The data set to score on. By default, `data`.
        test_split: The split to score on.
        seeds: The number of runs of each model. The two runs of one seed take the same batches.
        seed: The first seed. The others count up from it.
        out: The folder for the runs and the table. By default, ``runs/compare-bca-<presets>``.
        options: Those of `train`, such as split, steps and batch_size.

    Returns:
        The table, whose `results` hold each run's figures, as "plain-0" and "bca-0" for the seed 0.
    """
    require_among("presets", [presets], BENCHMARKS)
    require_count("--seeds", seeds)
    benchmark = BENCHMARKS[presets]
    out = Path(out or f"runs/compare-bca-{presets}")
    run_of = partial(make_run, f"{presets}-deviant", data=data, **options)
    all_seeds = range(seed, seed + seeds)
    runs = {}
    for each in all_seeds:
        runs[f"plain-{each}"] = run_of(out=out / f"plain-{each}", seed=each)
        runs[f"bca-{each}"] = run_of(out=out / f"bca-{each}", seed=each, bca=True)
    test = tables.open_test_data(data if test_data is None else test_data, test_split)
    if benchmark.read is _car_aps and not count_moderate_cars(test):
        raise InputError(f"{test.name} has no Moderate car to score")
    first = tables.first_run(runs)
    budget = tables.budget_note("run", first.training, test)
    spread = f"Each model has {seeds} seeds. {SPREAD}"
    if seeds == 1:
        spread = "Each model has one seed, so the difference may be noise."
    spec = tables.TableSpec(
        out=out,
        runs=runs,
        test=test,
        score=tables.score_boxes,
        pool=partial(_pool_seeds, benchmark, all_seeds),
        header=("Model", *benchmark.columns),
        cells=_cells,
        note=f"{budget} {spread}\n{benchmark.caveats}",
        record={
            "model": first.model,
            "training": first.training,
            "imagenet": first.imagenet,
            "seeds": list(all_seeds),
        },
    )
    return tables.run_table(spec)


def _pool_seeds(
    benchmark: Benchmark, seeds: range, results: Mapping[str, Metrics]
) -> dict[str, np.ndarray]:
    """Each row's values ``[seeds, columns]``, by its title."""
    plain = np.array([benchmark.read(results[f"plain-{seed}"]) for seed in seeds])
    with_bca = np.array([benchmark.read(results[f"bca-{seed}"]) for seed in seeds])
    published = {title: np.array([row]) for title, row in benchmark.published.items()}
    return {PLAIN: plain, WITH_BCA: with_bca, DIFFERENCE: with_bca - plain, **published}


def _cells(title: str, values: np.ndarray) -> list[str]:
    sign = "+" if title == DIFFERENCE else ""
    cells = [title]
    for column in values.T:
        spread = f" ± {column.std(ddof=1):.2f}" if len(column) > 1 else ""
        cells.append(f"{column.mean():{sign}.2f}{spread}")
    return cells

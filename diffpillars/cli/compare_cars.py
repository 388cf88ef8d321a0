from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro

from diffpillars import experiments
from diffpillars.cli.tables import TableOptions, table_command


@dataclass(frozen=True, kw_only=True)
class Options(TableOptions):
    """Trains GSNet and BAAM on the same batches with one optimiser, and tabulates their A3DP.

    Beside the table, it draws Figures S-3 to S-5 of BAAM's supplement: both models' failures,
    BAAM's attention between the cars, and 2D NMS against 3D NMS.
    """

    presets: tyro.conf.Positional[Literal["pascal", "apollo", "streets"]]
    """Whose presets to train: those for Pascal3D+, ApolloCar3D or generated streets."""
    data: Path | None = None
    """The data set to train on. Without it, the streets' presets generate their own."""
    split: str = "train"
    """The split to train on."""
    test_data: Path | None = None
    """The data set to score on. By default, --data, or else 300 generated streets."""
    test_split: str = "val"
    """The split to score on."""
    models: tuple[str, ...] = tuple(experiments.car_comparison.ROWS)
    """The models to train."""
    steps: int | None = None
    """The number of steps that each model takes. By default, as in BAAM's preset."""
    batch_size: int | None = None
    """The number of images in each step. By default, as in BAAM's preset."""
    out: Path | None = None
    """The folder for the runs, the table and the figures. By default, runs/compare-PRESETS."""


main = table_command("compare-cars", Options, experiments.compare_cars)

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro

from diffpillars import experiments
from diffpillars.cli.tables import TableOptions, table_command


@dataclass(frozen=True, kw_only=True)
class Options(TableOptions):
    """Trains DEVIANT without and with BCA, once for each seed, and tabulates their mean AP."""

    presets: tyro.conf.Positional[Literal["kitti", "overfit", "clevr"]]
    """Which DEVIANT to train: the published one, a small one for KITTI's layout, or a small one
    for generated scenes."""
    data: Path
    """The data set to train on."""
    split: str = "train"
    """The split to train on."""
    test_data: Path | None = None
    """The data set to score on. By default, --data."""
    test_split: str = "val"
    """The split to score on."""
    seeds: int = experiments.bca_comparison.SEEDS
    """The number of runs of each model. Their seeds count up from --seed."""
    steps: int | None = None
    """The number of steps that each run takes. By default, as in the preset."""
    batch_size: int | None = None
    """The number of images in each step. By default, as in the preset."""
    out: Path | None = None
    """The folder for the runs and the table. By default, runs/compare-bca-PRESETS."""


main = table_command("compare-bca", Options, experiments.compare_bca)

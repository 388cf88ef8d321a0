from dataclasses import dataclass
from pathlib import Path

from diffpillars import experiments
from diffpillars.cli.tables import TableOptions, table_command
from diffpillars.models.detectors.schedules import OVERFITTING


@dataclass(frozen=True, kw_only=True)
class Options(TableOptions):
    """Trains each overfit- preset on a few KITTI frames, and counts the cars that it finds."""

    data: Path
    """KITTI's folder."""
    split: str
    """A list in its ImageSets, of about ten frames. They make up every batch."""
    models: tuple[str, ...] = ()
    """The models to train, such as caddn, gupnet or gupnet-bca. By default, all."""
    steps: int = OVERFITTING.steps
    """The number of steps that each model takes."""
    out: Path = Path("runs/overfit")
    """The folder for the runs and the table."""


main = table_command("overfit", Options, experiments.overfit)

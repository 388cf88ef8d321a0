from dataclasses import dataclass
from pathlib import Path

from diffpillars import experiments
from diffpillars.cli.tables import TableOptions, table_command
from diffpillars.models.detectors.schedules import COMPARISON


@dataclass(frozen=True, kw_only=True)
class Options(TableOptions):
    """Trains each model on the same batches with the same optimiser, and writes a table of AP."""

    test_data: Path
    """The data set to score on, such as CLEVR_v1.0."""
    test_split: str = "val"
    """The split to score on."""
    data: Path | None = None
    """Generated scenes to train on. By default, each step traces new ones."""
    split: str = "train"
    """The split of --data."""
    models: tuple[str, ...] = tuple(experiments.comparison.ROWS)
    """The models to train."""
    steps: int = COMPARISON.steps
    """The number of steps that each model takes."""
    batch_size: int = COMPARISON.batch_size
    """The number of images in each step."""
    out: Path = Path("runs/compare")
    """The folder for the runs and the table."""


main = table_command("compare", Options, experiments.compare)

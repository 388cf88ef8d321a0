from dataclasses import dataclass
from pathlib import Path

from diffpillars import experiments
from diffpillars.cli.tables import TableOptions, table_command


@dataclass(frozen=True, kw_only=True)
class Options(TableOptions):
    """Trains BlobGAN and GIRAFFE, and compares them with the prior in a table and in figures."""

    data: Path | None = None
    """Generated scenes to train on. By default, each step traces new ones."""
    split: str = "train"
    """The split of --data."""
    steps: int | None = None
    """The number of steps that each GAN takes. By default, its preset's."""
    encoder_steps: int | None = None
    """The number of steps that BlobGAN's encoder takes. By default, its preset's."""
    images: int = 500
    """The number of images of each model, and of traced ones, that KID compares."""
    edits: int = 200
    """The number of those images in which an object is moved."""
    prior: Path | None = None
    """A scene prior's weights file, in place of the bundled one."""
    out: Path = Path("runs/generators")
    """The folder for the runs, the table and the figures."""


main = table_command("compare-generators", Options, experiments.compare_generators)

from pathlib import Path

from diffpillars import experiments
from diffpillars.cli.options import ExperimentOptions, command
from diffpillars.models.detectors.schedules import OVERFITTING


def overfit(
    data: Path,
    split: str,
    options: ExperimentOptions,
    models: tuple[str, ...] = (*experiments.overfitting.rows(),),
    steps: int = OVERFITTING.steps,
    out: Path = Path("runs/overfit"),
) -> None:
    """Trains each overfit- preset on a few KITTI frames, and counts the cars that it finds in them.

    Args:
        data: KITTI's folder.
        split: A list in its ImageSets, of about ten frames. They make up every batch.
        models: The models to train.
        steps: The number of steps that each model takes.
        out: The folder for the runs and the table.
    """
    table = experiments.overfit(data, split, models=models, out=out, steps=steps, **vars(options))
    print(table.markdown)


main = command("overfit", overfit)

from pathlib import Path

from diffpillars import experiments
from diffpillars.cli.options import ExperimentOptions, command
from diffpillars.models.detectors.schedules import COMPARISON


def compare(
    test_data: Path,
    options: ExperimentOptions,
    test_split: str = "val",
    data: Path | None = None,
    split: str = "train",
    models: tuple[str, ...] = (*experiments.comparison.ROWS,),
    steps: int = COMPARISON.steps,
    batch_size: int = COMPARISON.batch_size,
    out: Path = Path("runs/compare"),
) -> None:
    """Trains each model on the same batches with the same optimiser, and writes a table of AP.

    Args:
        test_data: The data set to score on, such as CLEVR_v1.0.
        test_split: The split to score on.
        data: Generated scenes to train on. By default, each step traces new ones.
        split: The split of --data.
        models: The models to train.
        steps: The number of steps that each model takes.
        batch_size: The number of images in each step.
        out: The folder for the runs and the table.
    """
    training = {"data": data, "split": split, "steps": steps, "batch_size": batch_size}
    table = experiments.compare(
        test_data, test_split=test_split, models=models, out=out, **training | vars(options)
    )
    print(table.markdown)


main = command("compare", compare)

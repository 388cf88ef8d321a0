from pathlib import Path
from typing import Literal

from diffpillars import experiments
from diffpillars.cli.options import ExperimentOptions, command


def compare_cars(
    presets: Literal["pascal", "apollo", "streets"],
    /,
    options: ExperimentOptions,
    data: Path | None = None,
    split: str = "train",
    test_data: Path | None = None,
    test_split: str = "val",
    models: tuple[str, ...] = (*experiments.car_comparison.ROWS,),
    steps: int | None = None,
    batch_size: int | None = None,
    out: Path | None = None,
) -> None:
    """Trains GSNet and BAAM on the same batches with the same optimiser, and tabulates their A3DP.

    Args:
        presets: Whose presets to train: those for Pascal3D+, ApolloCar3D or generated streets.
        data: The data set to train on. Without it, the streets' presets generate their own.
        split: The split to train on.
        test_data: The data set to score on. By default, --data, or else 300 generated streets.
        test_split: The split to score on.
        models: The models to train.
        steps: The number of steps that each model takes. By default, as in BAAM's preset.
        batch_size: The number of images in each step. By default, as in BAAM's preset.
        out: The folder for the runs and the table. By default, runs/compare-PRESETS.
    """
    budget = {"steps": steps, "batch_size": batch_size}
    table = experiments.compare_cars(
        presets,
        data=data,
        split=split,
        test_data=test_data,
        test_split=test_split,
        models=models,
        out=out,
        **{name: value for name, value in budget.items() if value is not None} | vars(options),
    )
    print(table.markdown)


main = command("compare-cars", compare_cars)

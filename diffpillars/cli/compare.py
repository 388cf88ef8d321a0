"""DiffusionPillars' Table 2: detectors trained on generated CLEVR at one budget."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, NamedTuple

import tyro

from diffpillars.cli.options import ModelOptions, Seed, command
from diffpillars.cli.runs import Run
from diffpillars.cli.studies import TEST_SETS_DIFFER, StudyOptions, publish, table_paths, train_all
from diffpillars.data.splits import open_split
from diffpillars.errors import require_among
from diffpillars.evaluation import score_scenes
from diffpillars.models.budgets import COMPARISON
from diffpillars.models.catalog import PRESETS
from diffpillars.training.folder import WEIGHTS


class Entrant(NamedTuple):
    title: str
    preset: str
    paper: tuple[float, float] | tuple[str, str] = "", ""  # AP BEV and AP 3D


ENTRANTS = {
    "caddn": Entrant("CaDDN", "clevr-caddn", (92.46, 79.41)),
    "gupnet": Entrant("GUPNet", "clevr-gupnet"),
    "deviant": Entrant("DEVIANT", "clevr-deviant", (94.86, 86.08)),
    "did-m3d": Entrant("DID-M3D", "clevr-did-m3d"),
    "diffusion-pillars": Entrant("DiffusionPillars", "clevr-tiny", (96.41, 80.57)),
}


def compare(
    test_data: Path,
    options: Annotated[StudyOptions, tyro.conf.arg(name="")],
    test_split: str = "val",
    data: Path | None = None,
    split: str = "train",
    models: tuple[str, ...] = (*ENTRANTS,),
    steps: int = COMPARISON.steps,
    batch_size: int = COMPARISON.batch_size,
    seed: Seed = 0,
    out: Path = Path("runs/compare"),
) -> None:
    """Trains each model on the same batches with the same optimiser, and writes a table of AP.

    Args:
        test_data: The data set to score on, such as CLEVR_v1.0.
        test_split: Its split.
        data: Generated scenes. Without any, each step traces new ones.
        split: The split of --data.
        models: Some of the default ones.
        steps: For each model.
        batch_size: For each model.
        out: The folder for the runs and the table.
    """
    require_among("--models", models, ENTRANTS)
    budget = replace(COMPARISON, steps=steps, batch_size=batch_size, seed=seed)
    runs = {}
    for name in models:
        recipe = PRESETS[ENTRANTS[name].preset]()
        training = replace(budget, edit_share=recipe.training.edit_share)
        runs[name] = Run(recipe.model, training, out / name, data, split, **vars(options))
    test, outputs = open_split(test_data, test_split), table_paths(out, test_data, test_split)
    if not train_all(list(runs.values()), outputs):
        return

    rows: list[tuple[object, ...]] = [("Model", "AP BEV", "AP 3D", "AP 3D at IoU 0.9")]
    rows[0] += "Paper's AP BEV", "Paper's AP 3D"
    results = {}
    for name, run in runs.items():
        trained = ModelOptions(run.out / WEIGHTS, device=options.device)
        results[name] = score_scenes(test, trained.load(), {}, None, False, 0)
        figures = (results[name][key] for key in ("ap_bev", "ap_3d", "ap_3d_90"))
        rows.append((ENTRANTS[name].title, *figures, *ENTRANTS[name].paper))
    note = (
        f"Each model took {steps:,} steps of batch {batch_size}, and was scored on {len(test):,} "
        f"images of {outputs[0].stem}.\n{TEST_SETS_DIFFER}"
    )
    configs = {name: run.model for name, run in runs.items()}
    imagenet = not options.no_imagenet
    publish(
        outputs, rows, note, models=configs, training=budget, imagenet=imagenet, results=results
    )


main = command("compare", compare)

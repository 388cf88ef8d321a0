"""DiffusionPillars' Table 2: detectors trained on generated CLEVR at one budget."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from diffpillars.api.evaluation import Metrics
from diffpillars.experiments import tables
from diffpillars.models.catalog import preset
from diffpillars.models.detectors.schedules import COMPARISON
from diffpillars.training.options import make_run

HEADER = "Model", "AP BEV", "AP 3D", "AP 3D at IoU 0.9", "Paper's AP BEV", "Paper's AP 3D"
CAVEATS = (
    "DD3D, MonoFlex, GUPNet, DEVIANT and DID-M3D are small variants that are given the ground "
    "plane, which the published models are not. CaDDN and DID-M3D also learn from true depth."
)


class Row(NamedTuple):
    title: str
    preset: str
    paper: tuple[float, float] | tuple[str, str] = "", ""  # the paper's AP BEV and AP 3D


ROWS = {
    "caddn": Row("CaDDN", "clevr-caddn", (92.46, 79.41)),
    "dd3d": Row("DD3D", "clevr-dd3d", (98.20, 83.23)),
    "monoflex": Row("MonoFlex", "clevr-monoflex", (95.97, 82.20)),
    "gupnet": Row("GUPNet", "clevr-gupnet"),
    "deviant": Row("DEVIANT", "clevr-deviant", (94.86, 86.08)),
    "did-m3d": Row("DID-M3D", "clevr-did-m3d"),
    "diffusion-pillars": Row("DiffusionPillars", "clevr-tiny", (96.41, 80.57)),
}


def compare(
    test_data: Any,
    *,
    test_split: str = "val",
    models: Sequence[str] = (),
    out: str | Path = "runs/compare",
    **options: Any,
) -> tables.Table:
    """Trains the `models`, or all, on the same batches with the same optimiser, and scores them.

    The `options` are those of `train`, such as data, steps, batch_size and seed.
    """
    chosen = tables.choose_rows("--models", models, ROWS)
    runs = {}
    for name, row in chosen.items():
        recipe = preset(row.preset)
        training = replace(COMPARISON, edit_share=recipe.training.edit_share)
        runs[name] = make_run(replace(recipe, training=training), out=Path(out, name), **options)
    test = tables.open_test_data(test_data, test_split)
    first = tables.first_run(runs)
    budget = tables.budget_note("model", first.training, test)
    spec = tables.TableSpec(
        out=Path(out),
        runs=runs,
        test=test,
        score=tables.score_boxes,
        header=HEADER,
        cells=_cells,
        note=f"{budget}\n{CAVEATS}\n{tables.TEST_SETS_DIFFER}",
        record={
            "models": {name: run.model for name, run in runs.items()},
            "training": replace(first.training, edit_share=0.0),
            "imagenet": first.imagenet,
        },
    )
    return tables.run_table(spec)


def _cells(name: str, figures: Metrics) -> list[object]:
    row = ROWS[name]
    return [row.title, figures["ap_bev"], figures["ap_3d"], figures["ap_3d_90"], *row.paper]

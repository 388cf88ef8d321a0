"""The ablations of BAAM's supplement: its shape heads, the rotation's input, and its NMS."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from diffpillars.api.evaluation import Metrics, evaluate
from diffpillars.datasets.base import DetectionDataset
from diffpillars.experiments import tables
from diffpillars.metrics.a3dp import LOOSE, STRICT
from diffpillars.models.base import Model
from diffpillars.models.recipe import Recipe
from diffpillars.training.options import make_run

HEADER = (
    *("Variant", "A3DP-Abs", "c-l", "c-s", "A3DP-Rel"),
    *("Translation, m", "Rotation, °", "Vertex, cm", "Mean shape's, cm"),
)
ERROR_SCALES = 1, 1, 100, 100  # from the evaluator's units to the header's


class Variant(NamedTuple):
    title: str
    changes: dict[str, Any]  # to the recipe that is trained
    nms: str | None = None  # this changes no weights, so it needs no run of its own


VARIANTS = {
    "baam": Variant("BAAM", {}),
    "regression": Variant("Regression head", {"model.shape_head": "regression"}),
    "pca": Variant("PCA-basis head", {"model.shape_head": "pca"}),
    "divided": Variant("Divide-and-conquer head", {"model.shape_head": "divided"}),
    "bca-rotation": Variant("Rotation from BCA", {"model.rotation_from": "bca"}),
    "2d-nms": Variant("2D NMS", {}, "2d"),
}


def ablate_baam(
    recipe: str | Recipe,
    *,
    test_data: Any = None,
    test_split: str = "val",
    variants: Sequence[str] = (),
    **options: Any,
) -> tables.Table:
    """Trains and scores the `variants`, or all, of a BAAM recipe.

    `test_data` defaults to the training data, or else to 300 generated streets. The `options` are
    those of `train`.
    """
    plan = make_run(recipe, **options)
    chosen = tables.choose_rows("--variants", variants, VARIANTS)
    test = tables.cars_to_score(plan, test_data, test_split)
    runs = {}
    for name, variant in chosen.items():
        folder = name if variant.changes else "baam"
        runs[name] = replace(plan.override(variant.changes), out=plan.out / folder)
    budget = tables.budget_note("variant", plan.training, test)
    spec = tables.TableSpec(
        out=plan.out,
        runs=runs,
        test=test,
        score=_score,
        header=HEADER,
        cells=_cells,
        note=f"{budget} The errors are means over the loose matches.",
        record={"model": plan.model, "training": plan.training},
    )
    return tables.run_table(spec)


def _score(name: str, model: Model[Any], test: DetectionDataset) -> Metrics:
    model.config = replace(model.config, nms=VARIANTS[name].nms or model.config.nms)
    return evaluate(model, test)


def _cells(name: str, figures: Metrics) -> list[object]:
    absolute, relative = figures["baam"].values()
    aps = absolute["mean"], absolute[LOOSE], absolute[STRICT], relative["mean"]
    cells: list[object] = [VARIANTS[name].title, *(100 * ap for ap in aps)]
    for error, scale in zip(figures["errors"].values(), ERROR_SCALES, strict=True):
        cells.append("" if error is None else error * scale)
    return cells

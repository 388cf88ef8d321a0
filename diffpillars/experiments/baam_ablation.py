"""The ablations of BAAM's supplement: its shape heads, the rotation's input, and its NMS."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from diffpillars.api.evaluation import evaluate
from diffpillars.experiments import tables
from diffpillars.metrics.a3dp import LOOSE, STRICT
from diffpillars.models.recipe import Recipe
from diffpillars.training.options import make_run

HEADER = (
    *("Variant", "A3DP-Abs", "c-l", "c-s", "A3DP-Rel"),
    *("Translation, m", "Rotation, °", "Vertex, cm", "Mean shape's, cm"),
)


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
    runs = {
        name: replace(
            plan.override(each.changes), out=plan.out / (name if each.changes else "baam")
        )
        for name, each in chosen.items()
    }
    distinct = {run.out: run for run in runs.values()}.values()
    with tables.train_all([*distinct], path := tables.table_path(plan.out, test.name)) as is_main:
        if not is_main:
            return tables.Table()
        rows: list[Sequence[object]] = [HEADER]
        results = {}
        for name, variant in chosen.items():
            model = tables.model_of(runs[name])
            model.config = replace(model.config, nms=variant.nms or model.config.nms)
            figures = results[name] = evaluate(model, test)
            absolute, relative = figures["baam"].values()
            aps = absolute["mean"], absolute[LOOSE], absolute[STRICT], relative["mean"]
            errors = zip(figures["errors"].values(), (1, 1, 100, 100), strict=True)
            cells = *(100 * ap for ap in aps), *("" if x is None else x * k for x, k in errors)
            rows.append((variant.title, *cells))
        note = tables.budget_note("variant", plan.training, len(test), path)
        note += " The errors are means over the loose matches."
        return tables.write_table(
            path, rows, note, model=plan.model, training=plan.training, results=results
        )

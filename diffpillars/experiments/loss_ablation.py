"""DiffusionPillars' Table 1: five choices of loss terms, trained and scored alike."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from diffpillars.api.evaluation import evaluate
from diffpillars.datasets.catalog import as_dataset
from diffpillars.errors import InputError
from diffpillars.experiments import tables
from diffpillars.models.recipe import Recipe
from diffpillars.training.options import make_run

DETECTION = "box", "direction", "focal"


class Variant(NamedTuple):
    title: str
    without: tuple[str, ...]  # the loss terms that are switched off
    paper: tuple[float, float]  # the paper's AP BEV and AP 3D


VARIANTS = {
    "all": Variant("All three losses", (), (96.41, 80.57)),
    "detector": Variant("Detector trained alone", ("image",), (90.37, 72.47)),
    "l2-image": Variant("L₂ + image loss", DETECTION, (76.18, 46.53)),
    "detection-image": Variant("Detection + image loss", ("layout",), (0.0, 0.0)),
    "image": Variant("Image loss alone", ("layout", *DETECTION), (0.0, 0.0)),
}


def ablate_losses(
    recipe: str | Recipe,
    *,
    test_data: Any = None,
    test_split: str = "val",
    variants: Sequence[str] = (),
    **options: Any,
) -> tables.Table:
    """Trains and scores the `variants`, or all, of a DiffusionPillars recipe.

    `test_data` defaults to the training data. The `options` are those of `train`.
    """
    plan = make_run(recipe, **options)
    chosen = tables.choose_rows("--variants", variants, VARIANTS)
    if (data := plan.data if test_data is None else test_data) is None:
        raise InputError("give --test-data, a data set to score the variants on")
    if plan.init:
        raise InputError("--init would give every variant a trained detector, whatever its losses")
    # The renderer sees predicted boxes, as in the paper: true ones would tell it the layout.
    plan = plan.override({"model.pillar_boxes": "predicted", "training.edit_share": 0.0})
    runs = {
        name: replace(
            plan.override({f"model.losses.{term}": 0.0 for term in variant.without}),
            out=plan.out / name,
        )
        for name, variant in chosen.items()
    }
    test = as_dataset(data, test_split)
    with tables.train_all(
        [*runs.values()], path := tables.table_path(plan.out, test.name)
    ) as is_main:
        if not is_main:
            return tables.Table()
        results = {x: evaluate(tables.model_of(run), test, render=False) for x, run in runs.items()}
        rows = [
            ("Variant", "AP BEV", "AP 3D", "Paper's AP BEV", "Paper's AP 3D"),
            *(
                (v.title, results[x]["ap_bev"], results[x]["ap_3d"], *v.paper)
                for x, v in chosen.items()
            ),
        ]
        note = tables.budget_note("variant", plan.training, len(test), path)
        record = {"model": plan.model, "training": plan.training, "imagenet": plan.imagenet}
        note = f"{note}\n{tables.TEST_SETS_DIFFER}"
        return tables.write_table(path, rows, note, **record, results=results)

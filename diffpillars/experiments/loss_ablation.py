"""DiffusionPillars' Table 1: five choices of loss terms, trained and scored alike."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from diffpillars.api.evaluation import Metrics
from diffpillars.errors import InputError
from diffpillars.experiments import tables
from diffpillars.models.recipe import Recipe
from diffpillars.training.options import make_run

HEADER = "Variant", "AP BEV", "AP 3D", "Paper's AP BEV", "Paper's AP 3D"
DETECTION = "box", "direction", "focal"  # the terms of the detection loss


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
    data = plan.data if test_data is None else test_data
    if data is None:
        raise InputError("give --test-data, a data set to score the variants on")
    if plan.init:
        raise InputError("--init would give every variant a trained detector, whatever its losses")
    # The renderer sees predicted boxes, as in the paper: true ones would tell it the layout.
    plan = plan.override({"model.pillar_boxes": "predicted", "training.edit_share": 0.0})
    runs = {}
    for name, variant in chosen.items():
        switched_off = {f"model.losses.{term}": 0.0 for term in variant.without}
        runs[name] = replace(plan.override(switched_off), out=plan.out / name)
    test = tables.open_test_data(data, test_split)
    budget = tables.budget_note("variant", plan.training, test)
    spec = tables.TableSpec(
        out=plan.out,
        runs=runs,
        test=test,
        score=tables.score_boxes,
        header=HEADER,
        cells=_cells,
        note=f"{budget}\n{tables.TEST_SETS_DIFFER}",
        record={"model": plan.model, "training": plan.training, "imagenet": plan.imagenet},
    )
    return tables.run_table(spec)


def _cells(name: str, figures: Metrics) -> list[object]:
    variant = VARIANTS[name]
    return [variant.title, figures["ap_bev"], figures["ap_3d"], *variant.paper]

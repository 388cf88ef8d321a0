"""DiffusionPillars' Table 1 and Figures 1 and 2: five choices of loss terms, trained alike."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from diffpillars.api.evaluation import Metrics, evaluate
from diffpillars.datasets.base import DetectionDataset
from diffpillars.errors import InputError
from diffpillars.experiments import tables
from diffpillars.models.base import Model
from diffpillars.models.recipe import Recipe
from diffpillars.training.options import make_run

CHAINS = 1, 100  # sampling steps that are also scored, since a model may fail at either end
HEADER = (
    *("Variant", "AP BEV", "AP 3D"),
    *(f"AP 3D, steps = {steps}" for steps in CHAINS),
    *("Paper's AP BEV", "Paper's AP 3D"),
)
FIGURES = {"figure-1": "detection-image", "figure-2": "image"}  # each one's variant
FIGURE_ROWS = 3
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

    The two variants without L₂ are also drawn, on the first test scenes, as Figures 1 and 2.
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
    sampling = (
        f"Where a column names no other count, sampling takes {plan.model.detector.steps} steps."
    )
    spec = tables.TableSpec(
        out=plan.out,
        runs=runs,
        test=test,
        score=_score,
        header=HEADER,
        cells=_cells,
        note=f"{budget}\n{sampling}\n{tables.TEST_SETS_DIFFER}",
        pictures={title: partial(_draw, name) for title, name in FIGURES.items() if name in chosen},
        record={"model": plan.model, "training": plan.training, "imagenet": plan.imagenet},
    )
    return tables.run_table(spec)


def _score(name: str, model: Model[Any], test: DetectionDataset) -> Metrics:
    """The metrics with the config's sampling steps, and under `chains` the AP 3D with others."""
    figures = tables.score_boxes(name, model, test)
    figures["chains"] = {
        str(steps): evaluate(model, test, render=False, steps=steps)["ap_3d"] for steps in CHAINS
    }
    return figures


def _cells(name: str, figures: Metrics) -> list[object]:
    variant = VARIANTS[name]
    chains = figures["chains"].values()
    return [variant.title, figures["ap_bev"], figures["ap_3d"], *chains, *variant.paper]


def _draw(name: str, models: Mapping[str, Any], test: DetectionDataset) -> Tensor:
    """A variant's layouts, pillars and renders."""
    from diffpillars.experiments import reconstruction_figures  # slow to import

    model = models[name]
    reconstructor = reconstruction_figures.Reconstructor(model, model.inference_options())
    scenes = [reconstructor.reconstruct(test, i) for i in range(min(len(test), FIGURE_ROWS))]
    return reconstruction_figures.stages_figure(reconstructor, scenes)

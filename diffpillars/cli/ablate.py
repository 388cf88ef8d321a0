"""DiffusionPillars' Table 1: five choices of loss terms, trained and scored alike."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from diffpillars.cli import ablate_baam
from diffpillars.cli.options import ModelOptions
from diffpillars.cli.runs import Run, parse
from diffpillars.cli.studies import TEST_SETS_DIFFER, Ablation, publish, table_paths, train_all
from diffpillars.data.splits import open_split
from diffpillars.errors import InputError
from diffpillars.evaluation import score_scenes
from diffpillars.models import baam
from diffpillars.models.diffusion_pillars import PRESETS
from diffpillars.training.folder import WEIGHTS

DETECTION = "box", "direction", "focal"


class Variant(NamedTuple):
    title: str
    without: tuple[str, ...]  # loss terms
    paper: tuple[float, float]  # AP BEV and AP 3D


VARIANTS = {
    "all": Variant("All three losses", (), (96.41, 80.57)),
    "detector": Variant("Detector trained alone", ("image",), (90.37, 72.47)),
    "l2-image": Variant("L₂ + image loss", DETECTION, (76.18, 46.53)),
    "detection-image": Variant("Detection + image loss", ("layout",), (0, 0)),
    "image": Variant("Image loss alone", ("layout", *DETECTION), (0, 0)),
}


def main(args: Sequence[str]) -> None:
    plan = parse("ablate", Ablation, PRESETS | baam.PRESETS, args)
    (ablate_baam.ablate if isinstance(plan.model, baam.BaamConfig) else _ablate)(plan)


def _ablate(plan: Ablation) -> None:
    variants = plan.chosen(VARIANTS)
    if (root := plan.test_data or plan.data) is None:
        raise InputError("give --test-data, a data set to score the variants on")
    if plan.init:
        raise InputError("--init would give every variant a trained detector, whatever its losses")
    test, runs = open_split(root, plan.test_split), {n: _run(plan, n) for n in variants}
    outputs = table_paths(plan.out, root, plan.test_split)
    if not train_all(list(runs.values()), outputs):
        return
    results = {
        name: score_scenes(
            test, ModelOptions(run.out / WEIGHTS, device=plan.device).load(), {}, None, False, 0
        )
        for name, run in runs.items()
    }
    rows: list[tuple[object, ...]] = [
        ("Variant", "AP BEV", "AP 3D", "Paper's AP BEV", "Paper's AP 3D")
    ]
    for name, variant in variants.items():
        ours = results[name]["ap_bev"], results[name]["ap_3d"]
        rows.append((variant.title, *ours, *map(float, variant.paper)))
    first = next(iter(runs.values()))
    budget = first.training
    note = (
        f"Each variant took {budget.steps:,} steps of batch {budget.batch_size}, and was scored on "
        f"{len(test):,} images of {outputs[0].stem}.\n{TEST_SETS_DIFFER}"
    )
    recipe = {"model": first.model, "training": budget, "imagenet": not plan.no_imagenet}
    publish(outputs, rows, note, **recipe, results=results)


def _run(plan: Ablation, name: str) -> Run:
    """The renderer sees predicted boxes, as in the paper: true ones would tell it the layout."""
    losses = replace(plan.model.losses, **dict.fromkeys(VARIANTS[name].without, 0.0))
    model = replace(plan.model, losses=losses, pillar_boxes="predicted")
    return replace(
        plan, model=model, training=replace(plan.training, edit_share=0.0), out=plan.out / name
    )

"""The supplement's Table 1: five choices of loss terms, trained and scored alike."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from diffpillars.cli.evaluate import score
from diffpillars.cli.options import ModelOptions, claim
from diffpillars.cli.runs import Run, execute, parse, saved_files, teamed
from diffpillars.data.splits import open_split
from diffpillars.errors import InputError
from diffpillars.files import atomic, write_json
from diffpillars.training.loop import WEIGHTS

FORMAT_VERSION = 1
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


@dataclass(frozen=True)
class Ablation(Run):
    test_data: Path | None = None
    """The data set to score on. By default, --data."""
    test_split: str = "val"


def main(args: Sequence[str]) -> None:
    plan = parse("ablate", Ablation, args)
    if (root := plan.test_data or plan.data) is None:
        raise InputError("give --test-data, a data set to score the variants on")
    if plan.init:
        raise InputError("--init would give every variant a trained detector, whatever its losses")
    test, runs = open_split(root, plan.test_split), {n: _run(plan, n) for n in VARIANTS}
    tested = f"{root.resolve().name}-{plan.test_split}"
    outputs = plan.out / f"{tested}.md", plan.out / f"{tested}.json"
    claim(outputs, plan.resume or plan.overwrite)
    first, *rest = runs.values()
    for run in (first, *rest):
        saved_files(run)

    with teamed(plan) as (team, device):
        execute(first, team, device, [run.out for run in rest])  # so old and new runs never mix
        for run in rest:
            execute(run, team, device)
    if not team.leads:
        return
    results = {
        name: score(test, ModelOptions(run.out / WEIGHTS, device=plan.device), None, False, 0)
        for name, run in runs.items()
    }
    table = _table(plan, results, tested)
    with atomic(outputs[0]) as partial:
        partial.write_text(table + "\n", encoding="utf-8")
    recipe = {
        "model": runs["all"].model,
        "training": first.training,
        "imagenet": not plan.no_imagenet,
    }
    write_json(
        outputs[1], {"format_version": FORMAT_VERSION, **recipe, "results": results}, indent=1
    )
    print(f"\n{table}")


def _run(plan: Ablation, name: str) -> Run:
    """The renderer sees predicted boxes, as in the paper: true ones would tell it the layout."""
    losses = replace(plan.model.losses, **dict.fromkeys(VARIANTS[name].without, 0.0))
    model = replace(plan.model, losses=losses, pillar_boxes="predicted")
    return replace(
        plan, model=model, training=replace(plan.training, edit_share=0.0), out=plan.out / name
    )


def _table(plan: Ablation, results: dict[str, dict[str, Any]], test: str) -> str:
    lines = ["| Variant | AP BEV | AP 3D | Paper's AP BEV | Paper's AP 3D |", "|---" * 5 + "|"]
    for name, variant in VARIANTS.items():
        figures = results[name]["ap_bev"], results[name]["ap_3d"], *variant.paper
        lines.append(f"| {variant.title} | " + " | ".join(f"{x:.2f}" for x in figures) + " |")
    budget, images = plan.training, results["all"]["images"]
    note = (
        f"Each variant took {budget.steps:,} steps of batch {budget.batch_size}, and was scored on "
        f"{images:,} images of {test}.\n"
        "The test sets differ: the paper's 5,500 scenes are not public."
    )
    return "\n".join([*lines, "", note])

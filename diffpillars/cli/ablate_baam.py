"""The ablations of BAAM's supplement: its shape heads, the rotation's input, and its NMS."""

from dataclasses import replace
from typing import Any, NamedTuple

from diffpillars.cli.options import ModelOptions
from diffpillars.cli.studies import Ablation, publish, table_paths, train_all
from diffpillars.data.apollo import Apollo
from diffpillars.data.streets import Streets
from diffpillars.evaluation import score_streets
from diffpillars.metrics.a3dp import LOOSE, STRICT
from diffpillars.models.baam import Baam
from diffpillars.training.folder import WEIGHTS

TEST_STREETS = 300


class Variant(NamedTuple):
    title: str
    changes: dict[str, Any]  # to the model that is trained
    nms: str | None = None  # which changes no weights, so it needs no run of its own


VARIANTS = {
    "baam": Variant("BAAM", {}),
    "regression": Variant("Regression head", {"shape_head": "regression"}),
    "pca": Variant("PCA-basis head", {"shape_head": "pca"}),
    "divided": Variant("Divide-and-conquer head", {"shape_head": "divided"}),
    "bca-rotation": Variant("Rotation from BCA", {"rotation_from": "bca"}),
    "2d-nms": Variant("2D NMS", {}, "2d"),
}


def ablate(plan: Ablation) -> None:
    root, variants = plan.test_data or plan.data, plan.chosen(VARIANTS)
    size, seed = plan.model.image_size, plan.training.seed
    test = (
        Apollo(root, plan.test_split)
        if root
        else Streets(TEST_STREETS, plan.test_split, seed, size)
    )
    outputs = table_paths(plan.out, root or plan.out / "streets", plan.test_split)
    folders = {
        name: plan.out / (name if each.changes else "baam") for name, each in variants.items()
    }
    runs = {
        folders[name]: replace(plan, model=replace(plan.model, **each.changes), out=folders[name])
        for name, each in variants.items()
    }
    if not train_all(list(runs.values()), outputs):
        return

    header = "Variant", "A3DP-Abs", "c-l", "c-s", "A3DP-Rel", "Translation, m", "Rotation, °"
    rows: list[tuple[object, ...]] = [(*header, "Vertex, cm", "Mean shape's, cm")]
    results = {}
    for name, variant in variants.items():
        model = ModelOptions(folders[name] / WEIGHTS, device=plan.device).load()
        assert isinstance(model, Baam)
        model.config = replace(model.config, nms=variant.nms or model.config.nms)  # type: ignore[arg-type]
        figures = results[name] = score_streets(test, model)
        absolute, relative = figures["baam"].values()
        aps = absolute["mean"], absolute[LOOSE], absolute[STRICT], relative["mean"]
        errors = zip(figures["errors"].values(), (1, 1, 100, 100), strict=True)
        rows.append(
            (
                variant.title,
                *(100 * ap for ap in aps),
                *("" if x is None else x * k for x, k in errors),
            )
        )
    budget = plan.training
    note = (
        f"Each variant took {budget.steps:,} steps of batch {budget.batch_size}, and was scored on "
        f"{len(test):,} images of {outputs[0].stem}. The errors are means over the loose matches."
    )
    publish(outputs, rows, note, model=plan.model, training=budget, results=results)

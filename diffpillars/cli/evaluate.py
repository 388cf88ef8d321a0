import sys
from json import dumps
from pathlib import Path
from typing import Any

from diffpillars.cli.options import Model, command
from diffpillars.cli.score import AllObjects, Classes, a3dp_table, print_kitti
from diffpillars.data.apollo import ONLY_BAAM, Apollo
from diffpillars.data.clevr import Clevr
from diffpillars.data.kitti import Kitti
from diffpillars.data.splits import open_split
from diffpillars.errors import InputError
from diffpillars.evaluation import score_frames, score_scenes, score_streets
from diffpillars.metrics.images import Quality
from diffpillars.metrics.report import APS
from diffpillars.models.baam import Baam
from diffpillars.models.diffusion_pillars import DiffusionPillars

NO_EDITS = "Edits were not scored: that needs records with lamps, as `generate` writes them."


def evaluate(
    data: Path,
    options: Model,
    split: str = "val",
    limit: int | None = None,
    no_render: bool = False,
    edits: int = 50,
    classes: Classes = (),
    all_objects: AllObjects = False,
    json: bool = False,
) -> None:
    """Scores boxes (AP in percent, R40), and renders and edits (PSNR and SSIM at 192 x 128).

    KITTI and ApolloCar3D are scored by their own rules, as `diffpillars score` does.

    Args:
        data: A data set in CLEVR's, KITTI's or ApolloCar3D's layout, or images with scene files.
        split: The split to score.
        limit: Score only this many images, from the first.
        no_render: Skip the renders and the edits.
        edits: In generated data, edit this many scenes, from the first, and trace their truth.
        json: Print JSON in place of a table.
    """
    if limit is not None and limit < 1:
        raise InputError(f"--limit must be at least 1, got {limit}")
    if edits < 0:
        raise InputError(f"--edits must be at least 0, got {edits}")
    dataset, model = open_split(data, split), options.load()
    sampling = options.sampling(model)
    if (classes or all_objects) and not isinstance(dataset, Kitti):
        raise InputError(f"--classes and --all-objects are for KITTI's layout, which {data} lacks")
    if isinstance(dataset, Apollo) != isinstance(model, Baam):
        raise InputError(f"{data}: {ONLY_BAAM}")
    if isinstance(dataset, Apollo) and isinstance(model, Baam):
        figures = score_streets(dataset, model, limit)
        print(dumps(figures, indent=2) if json else a3dp_table(figures))
        return
    if isinstance(dataset, Kitti):
        rules: dict[str, Any] = {"classes": classes, "all_objects": all_objects}
        print_kitti(score_frames(dataset, model, limit, **rules, **sampling), json)
        return
    if isinstance(dataset, Clevr) and dataset.split != split:
        print(f"{data} has no splits, so all of its scenes are scored.", file=sys.stderr)
    renders = isinstance(model, DiffusionPillars) and not no_render
    figures = score_scenes(dataset, model, sampling, limit, renders, edits)
    print(dumps(figures, indent=2) if json else _table(figures))
    if unknown := [label for label in figures["classes"] if label not in model.classes]:
        known = ", ".join(model.classes)
        print(f"These weights know {known}, not {unknown[0]}: see --weights.", file=sys.stderr)
    if edits and renders and isinstance(dataset, Clevr) and not (json or figures["edits"]):
        print(f"\n{NO_EDITS}")


def _table(figures: dict[str, Any]) -> str:
    width = max([10, *map(len, figures["classes"])])
    lines = [f"{figures['images']} images", " " * width + "".join(f"{name:>11}" for name in APS)]
    for label, row in (figures["classes"] | {"mean": figures}).items():
        lines.append(f"{label:{width}}" + "".join(f"{row[name]:11.2f}" for name in APS))
    if figures["psnr"] is not None:
        lines += ["", f"{'against the input':32}" + "".join(f"{n:>14}" for n in Quality._fields)]
        lines += [_row("model", figures)]
    if figures["mean_image"]["psnr"] is not None:
        lines += [_row("mean image", figures["mean_image"])]
    if figures["edits"]:
        lines += ["", f"against the tracer, in {figures['edited_scenes']} scenes"]
    for kind, pictures in figures["edits"].items():
        for i, (name, row) in enumerate(pictures.items()):
            lines.append(_row(f"{'' if i else kind:16}{name}".replace("_", " "), row))
    return "\n".join(lines)


def _row(title: str, row: dict[str, Any]) -> str:
    cells = [
        "" if row[name] is None else f"{row[name]:.{2 if 'psnr' in name else 3}f}"
        for name in Quality._fields
    ]
    return f"{title:32}" + "".join(f"{cell:>14}" for cell in cells)


main = command("evaluate", evaluate)

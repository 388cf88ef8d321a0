from collections.abc import Iterator
from json import dumps
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import trange

from diffpillars.cli.options import Model, command
from diffpillars.cli.score import a3dp_table, kitti_table
from diffpillars.data.apollo import Apollo
from diffpillars.data.clevr import Clevr
from diffpillars.data.kitti import Kitti, as_results
from diffpillars.data.samples import View
from diffpillars.data.splits import Split, open_split
from diffpillars.data.streets import Streets
from diffpillars.data.true_edits import true_edits
from diffpillars.errors import InputError, concerning
from diffpillars.geometry import Scene
from diffpillars.geometry.cars import Cars
from diffpillars.metrics.cars import score_cars
from diffpillars.metrics.images import HEIGHT, WIDTH, Quality, box_filtered
from diffpillars.metrics.kitti import KittiScores, precision_curves
from diffpillars.metrics.report import APS, Report
from diffpillars.models import base
from diffpillars.models.baam import Baam
from diffpillars.models.diffusion_pillars import DiffusionPillars

MEAN_OF = range(10, 201)  # so many first images give the mean; fewer would give themselves away
NO_EDITS = "Edits were not scored: that needs the lamps which `generate` records since 0.3.0."


def evaluate(
    data: Path,
    options: Model,
    split: str = "val",
    limit: int | None = None,
    no_render: bool = False,
    edits: int = 50,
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
    if isinstance(dataset, Apollo) != isinstance(model, Baam):
        raise InputError(
            f"BAAM, and no other model, is scored on ApolloCar3D's layout: {data} does not suit these weights"
        )
    if isinstance(dataset, Apollo) and isinstance(model, Baam):
        figures = score_streets(dataset, model, limit)
        print(dumps(figures, indent=2) if json else a3dp_table(figures))
        return
    if isinstance(dataset, Kitti):
        scores = score_frames(dataset, model, limit, **sampling)
        print(dumps(scores.figures(), indent=2) if json else kitti_table(scores))
        return
    renders = isinstance(model, DiffusionPillars) and not no_render
    figures = score(dataset, model, sampling, limit, renders, edits)
    print(dumps(figures, indent=2) if json else _table(figures))
    if edits and renders and not (json or figures["edits"]):
        print(f"\n{NO_EDITS}")


def _reconstructions(
    dataset: Split, model: base.Model[Any], limit: int | None, sampling: dict[str, Any]
) -> Iterator[tuple[View, Scene]]:
    count = min(len(dataset), limit or len(dataset))
    for index in trange(count, desc="evaluate", unit="image", disable=None):
        view = dataset.view(index)
        with concerning(dataset.paths[index]):
            scene = model.reconstruct(view.image, view.truth.camera, **sampling)
        yield view, scene


def score_frames(
    frames: Kitti, model: base.Model[Any], limit: int | None = None, **sampling: Any
) -> KittiScores:
    if not frames.is_labelled:
        raise InputError("KITTI's test frames have no labels: `detect` writes files for its server")
    scenes = [scene for _, scene in _reconstructions(frames, model, limit, sampling)]
    true = frames.labels.only(frames.labels.frames < len(scenes))
    return KittiScores(len(scenes), list(precision_curves(true, as_results(scenes))))


def score_streets(data: Apollo | Streets, model: Baam, limit: int | None = None) -> dict[str, Any]:
    def frames() -> Iterator[tuple[Cars, Cars]]:
        for index in trange(min(len(data), limit or len(data)), desc="evaluate", disable=None):
            if (view := data.view(index)).cars is None:
                raise InputError("these frames have no labels: `detect` writes their result files")
            found = model.find_cars(view.image, view.truth.camera)
            if isinstance(data, Apollo):
                found = data.counted(index, found, view.truth.camera)
            yield view.cars, found

    if data.templates.vertices.shape[1] != model.config.templates[1]:
        raise InputError("the data's templates have another topology than the model's meshes")
    return score_cars(frames(), data.templates, model.templates.faces)


def score(
    dataset: Split,
    model: Any,
    sampling: dict[str, Any],
    limit: int | None,
    renders: bool,
    edits: int,
) -> dict[str, Any]:
    report = Report(_mean_image(dataset) if renders else None)
    traceable = dataset.traceable()[:edits] if isinstance(dataset, Clevr) else []
    for index, (view, scene) in enumerate(_reconstructions(dataset, model, limit, sampling)):
        rendered = model.render(scene, **sampling) if renders else None
        report.add(view, scene, rendered)
        if rendered is not None and index < len(traceable):
            truths = true_edits(traceable[index], scene, (WIDTH, HEIGHT), model.device)
            for kind, (edited, truth) in truths.items():
                picture = rendered if edited is scene else model.render(edited, **sampling)
                report.add_edit(kind, truth, picture, view.image)
    return report.figures() | {"weights": model.fingerprint}


def _mean_image(dataset: Split) -> Tensor | None:
    if (count := min(len(dataset), MEAN_OF[-1])) not in MEAN_OF:
        return None
    return torch.as_tensor(sum(box_filtered(dataset.view(i).image) for i in range(count)) / count)


def _table(figures: dict[str, Any]) -> str:
    lines = [f"{figures['images']} images", f"{'':10}" + "".join(f"{name:>11}" for name in APS)]
    for label, row in (figures["classes"] | {"mean": figures}).items():
        lines.append(f"{label:10}" + "".join(f"{row[name]:11.2f}" for name in APS))
    if figures["psnr"] is not None:
        lines += ["", f"{'against the input':32}" + "".join(f"{n:>14}" for n in Quality._fields)]
        lines += [_row("model", figures), _row("mean image", figures["mean_image"])]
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

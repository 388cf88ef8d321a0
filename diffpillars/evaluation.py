"""Runs a model over a labelled split, and scores it by that data set's rules."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from tqdm import trange

from diffpillars.data.apollo import Apollo
from diffpillars.data.clevr import Clevr
from diffpillars.data.kitti import Kitti, as_results
from diffpillars.data.kitti_files import class_key
from diffpillars.data.samples import View
from diffpillars.data.splits import Split
from diffpillars.data.streets import Streets
from diffpillars.data.true_edits import true_edits
from diffpillars.errors import InputError, concerning
from diffpillars.geometry import Scene
from diffpillars.geometry.cars import Cars
from diffpillars.metrics.cars import score_cars
from diffpillars.metrics.images import HEIGHT, WIDTH, box_filtered
from diffpillars.metrics.kitti import Classes, KittiScores, categories, score_objects
from diffpillars.metrics.kitti_checks import check_difficulties, check_labelled
from diffpillars.metrics.report import Report
from diffpillars.models import base
from diffpillars.models.baam import Baam

MEAN_OF = range(10, 201)  # so many first images give the mean; fewer would give themselves away


def _reconstructions(
    dataset: Split, model: base.Model[Any], limit: int | None, sampling: dict[str, Any]
) -> Iterator[tuple[View, Scene]]:
    count = min(len(dataset), limit or len(dataset))
    for index in trange(count, desc="evaluate", unit="image", disable=None):
        view = dataset.view(index)
        with concerning(dataset.paths[index]):
            scene = model.reconstruct(view.image, view.truth.camera, **sampling)
        yield replace(view, truth=view.truth.spelled_as(model.classes)), scene


def score_frames(
    frames: Kitti,
    model: base.Model[Any],
    limit: int | None = None,
    *,
    classes: Classes | None = None,
    all_objects: bool = False,
    **sampling: Any,
) -> KittiScores:
    """KITTI's AP for the model's classes. `classes` and `all_objects` are as in `score_kitti`."""
    if not frames.is_labelled:
        raise InputError(
            f"{frames.folder} has no labels in label_2, as KITTI's test frames have none: "
            "`detect` writes result files for them"
        )
    count, chosen = min(len(frames), limit or len(frames)), categories(classes or model.classes)
    true, known = frames.labels.only(frames.labels.frames < count), ", ".join(model.classes)
    if unknown := [x for x in chosen if class_key(x) not in map(class_key, model.classes)]:
        raise InputError(f"these weights know {known}, not {unknown[0]}: see --weights")
    with concerning(f"these weights know {known}"):
        check_labelled(true, [*chosen], each=bool(classes))
    if not all_objects:
        check_difficulties(true, [*chosen])
    scenes = [scene for _, scene in _reconstructions(frames, model, limit, sampling)]
    return score_objects(true, as_results(scenes), count, chosen, all_objects)


def score_streets(data: Apollo | Streets, model: Baam, limit: int | None = None) -> dict[str, Any]:
    def frames() -> Iterator[tuple[Cars, Cars]]:
        for index in trange(min(len(data), limit or len(data)), desc="evaluate", disable=None):
            if (view := data.view(index)).cars is None:
                raise InputError("these frames have no labels: `detect` writes their result files")
            found = model.find_cars(view.image, view.truth.camera)
            if isinstance(data, Apollo):
                found = data.counted(index, found, view.truth.camera)
            yield view.cars, found

    return score_cars(frames(), data.templates, model.templates.faces)


def score_scenes(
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

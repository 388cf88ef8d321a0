"""Figures S-3 to S-5 of BAAM's supplement. Rules choose their images and their marks."""

from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import dp_kernels
from diffpillars.datasets.apollo.evaluation import A3dpEvaluator
from diffpillars.datasets.base import DetectionDataset
from diffpillars.metrics.a3dp import ABS, STRICT_LEVEL
from diffpillars.structures import Prediction, Sample
from diffpillars.structures.meshes import Mesh, upright_boxes
from diffpillars.viz.meshes import MarkedCars, confident_cars

IMAGES = 3  # in each figure
SEARCHED = 100  # the number of test images, from the first, among which they are chosen
DRAWN = "Cars that score under a fifth of their image's best are left out."


def failures_figure(models: Mapping[str, Any], test: DetectionDataset) -> Tensor:
    """Figure S-3: GSNet beside BAAM, with the failures of both.

    Each model shows as many of its best cars as there are true ones. The models' scores have
    different scales, so a cut at one score would favour one of them.
    """
    from diffpillars.viz.cars import comparison_figure  # matplotlib is slow to import

    scenes = []
    for index in most_crowded(test):
        sample = test.read(index)
        count = sample.instances.count
        panels = {}
        for model in (models["gsnet"], models["baam"]):
            found = _predict(model, test, index, sample)
            best = found.select(torch.arange(found.instances.count) < count)
            cars = mark_failures(sample, best, _templates(test))
            panels[f"{model.title}: {int((~cars.is_missed).sum())} of {count} matched"] = cars
        scenes.append((test.source(index).stem, sample, panels))
    negated_similarity, metres, degrees = ABS[STRICT_LEVEL]
    caption = (
        "A red oval marks a car that matches no true one at A3DP-Abs's strict level: within "
        f"{metres:.1f} m and {degrees:.0f}°, and with a shape similarity of "
        f"{-negated_similarity:.2f}.\nDots are true centres, and a red cross is one that nothing "
        f"matches. Lines are 10 m apart.\n{_crowd_rule(test)} Each model shows as many of its "
        "best cars as there are true ones."
    )
    return comparison_figure(scenes, caption, boxes=False)


def attention_figure(models: Mapping[str, Any], test: DetectionDataset) -> Tensor:
    """Figure S-4: BAAM's relation scores, from each image's nearest car and from its farthest."""
    from diffpillars.viz.cars import relations_figure  # matplotlib is slow to import

    model = models["baam"]
    scenes = []
    for index in most_crowded(test):
        sample = test.read(index)
        cars = model.find_cars(sample.image, sample.camera)
        relations = model.relations(sample.image, sample.camera)
        is_drawn = confident_cars(cars)
        shown = F.normalize(relations[is_drawn][:, is_drawn], p=1, dim=1)
        scenes.append((test.source(index).stem, sample, cars.select(is_drawn), shown))
    caption = (
        "The numbers are the red car's relation-aware attention scores, as a mean over BCA's "
        f"heads. They are scaled to sum to 1 over the cars shown.\n{_crowd_rule(test)} {DRAWN}"
    )
    return relations_figure(scenes, caption)


def nms_figure(models: Mapping[str, Any], test: DetectionDataset) -> Tensor:
    """Figure S-5: BAAM's cars after 2D NMS and after 3D NMS, with the duplicates of both."""
    from diffpillars.viz.cars import comparison_figure  # matplotlib is slow to import

    variants = {}
    for nms in ("2d", "3d"):
        model = copy(models["baam"])  # which shares the weights
        model.config = replace(model.config, nms=nms)
        variants[f"{nms.upper()} NMS"] = model

    def marked(index: int, sample: Sample) -> list[MarkedCars]:
        panels = []
        for model in variants.values():
            found = _predict(model, test, index, sample)
            drawn = found.select(confident_cars(found.instances))
            panels.append(mark_duplicates(sample, drawn, _templates(test)))
        return panels

    searched = min(len(test), SEARCHED)
    duplicates = torch.zeros(searched, len(variants), dtype=torch.int64)
    missed = torch.zeros_like(duplicates)
    for index in range(searched):
        for column, cars in enumerate(marked(index, test.read(index))):
            duplicates[index, column] = cars.is_marked.sum()
            missed[index, column] = cars.is_missed.sum()
    differences = (duplicates[:, 0] - duplicates[:, 1]).abs()
    scenes = []
    for index in _largest(differences):
        sample = test.read(index)
        panels = {}
        for name, cars in zip(variants, marked(index, sample), strict=True):
            panels[f"{name}: {int(cars.is_marked.sum())} duplicated"] = cars
        scenes.append((test.source(index).stem, sample, panels))
    duplicates_2d, duplicates_3d = duplicates.sum(dim=0).tolist()
    missed_2d, missed_3d = missed.sum(dim=0).tolist()
    caption = (
        "A car belongs to the true one that its footprint overlaps most. A red oval marks a "
        "duplicate. Dots are true centres, and a red cross is one that was missed.\n"
        f"In the first {searched} test images, 2D NMS leaves {duplicates_2d} duplicates and misses "
        f"{missed_2d} cars, and 3D NMS leaves {duplicates_3d} and misses {missed_3d}.\n"
        f"These are the images whose two numbers of duplicates differ most. {DRAWN}"
    )
    return comparison_figure(scenes, caption, boxes=True)


def mark_failures(sample: Sample, prediction: Prediction, templates: Mesh) -> MarkedCars:
    """Marks the found cars and the true ones that have no match at A3DP-Abs's strict level."""
    assert prediction.faces is not None
    scorer = A3dpEvaluator(templates, prediction.faces).scorer
    is_wrong = torch.ones(prediction.instances.count, dtype=torch.bool)
    is_missed = torch.ones(sample.instances.count, dtype=torch.bool)
    for found, true, _, _ in scorer.add(sample.instances, prediction.instances, STRICT_LEVEL):
        is_wrong[found] = False
        is_missed[true] = False
    return MarkedCars(prediction, is_wrong, is_missed)


def mark_duplicates(sample: Sample, prediction: Prediction, templates: Mesh) -> MarkedCars:
    """Marks each found car whose true car, by the IoU of their footprints, has a better one."""
    true = sample.instances
    projections = sample.camera.projection()[None]
    true_boxes = upright_boxes(templates.vertices[true.ids][None], true.poses[None], projections)[0]
    overlaps = dp_kernels.box_iou_bev(prediction.instances.boxes, true_boxes)
    is_duplicate = torch.zeros(prediction.instances.count, dtype=torch.bool)
    is_missed = torch.ones(true.count, dtype=torch.bool)
    for found, row in enumerate(overlaps):  # by falling score
        if row.any():
            is_duplicate[found] = not is_missed[row.argmax()]
            is_missed[row.argmax()] = False
    return MarkedCars(prediction, is_duplicate, is_missed)


def most_crowded(test: DetectionDataset) -> list[int]:
    """The indices of the images with the most true cars, among the first of the test set."""
    searched = range(min(len(test), SEARCHED))
    return _largest(torch.tensor([test.read(index).instances.count for index in searched]))


def _largest(values: Tensor) -> list[int]:
    """The indices of the largest values. The earlier of two equal ones wins."""
    return values.argsort(descending=True, stable=True)[:IMAGES].tolist()


def _crowd_rule(test: DetectionDataset) -> str:
    searched = min(len(test), SEARCHED)
    return f"These images have the most true cars among the first {searched} test images."


def _predict(model: Any, test: DetectionDataset, index: int, sample: Sample) -> Prediction:
    """The cars that the benchmark accepts in a test image."""
    return test.postprocess(index, *model.predict_images([sample.image], sample.camera))


def _templates(test: DetectionDataset) -> Mesh:
    assert test.templates is not None  # or A3DP could not have scored it
    return test.templates


FIGURES = {  # each figure's name, the function that draws it, and the models that it needs
    "s3": (failures_figure, {"gsnet", "baam"}),
    "s4": (attention_figure, {"baam"}),
    "s5": (nms_figure, {"baam"}),
}

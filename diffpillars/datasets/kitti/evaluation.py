"""Turns a model's scenes into KITTI's results, to score them or to write its result files."""

from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diffpillars.datasets.base import EvaluationOptions
from diffpillars.datasets.kitti.checks import check_difficulties, check_labelled
from diffpillars.datasets.kitti.labels import (
    KittiObjects,
    class_key,
    make_objects,
    write_results,
)
from diffpillars.datasets.kitti.scores import KittiScores
from diffpillars.datasets.kitti.scoring import categories, score_objects
from diffpillars.errors import InputError, error_context
from diffpillars.metrics.evaluator import Evaluator
from diffpillars.runtime.console import log
from diffpillars.structures import Prediction, Predictor, Sample, Scene
from diffpillars.structures.geometry import project_boxes, wrapped
from dp_kernels.convert import to_kitti_camera


class KittiEvaluator(Evaluator):
    """KITTI's AP for the model's classes. It checks the `labels` before any image is read."""

    reads_images = False

    def __init__(self, labels: KittiObjects, model: Predictor, options: EvaluationOptions) -> None:
        self.true = labels.of_frames(options.indices)
        self.scenes: list[Scene] = []
        self.boxes_2d: list[Tensor | None] = []
        self.classes = categories(options.classes or model.classes, options.iou)
        self.all_objects = options.all_objects
        self.metric = f"strict.*.3d.R40.{'all' if self.all_objects else 'moderate'}"
        known = ", ".join(model.classes)
        keys = [*map(class_key, model.classes)]
        if unknown := [name for name in self.classes if class_key(name) not in keys]:
            raise InputError(f"these weights know {known}, not {unknown[0]}: see --weights")
        with error_context(f"these weights know {known}"):
            check_labelled(self.true, [*self.classes], each=bool(options.classes))
        if not options.all_objects:
            check_difficulties(self.true, [*self.classes])

    def update(self, sample: Sample, prediction: Prediction) -> None:
        self.scenes.append(prediction.scene)
        self.boxes_2d.append(_boxes_2d(prediction))

    def compute(self) -> dict[str, Any]:
        """The APs. It also sets `scores`, which has the precision-recall curves."""
        results = as_results(self.scenes, self.boxes_2d)
        count = len(self.scenes)
        true = self.true.only(self.true.frames < count)
        self.scores: KittiScores = score_objects(
            true, results, count, self.classes, self.all_objects, expects_all=True
        )
        for note in self.scores.notes:
            log(note)
        return self.scores.figures()

    def format(self, figures: dict[str, Any]) -> str:
        return self.scores.table()


def as_results(scenes: Sequence[Scene], boxes_2d: Sequence[Tensor | None] = ()) -> KittiObjects:
    """Scenes in KITTI's world as its result lines.

    If a scene has `boxes_2d`, alpha is measured from the ray through each one's centre. Otherwise a
    2D box is the 3D box's outline, and the ray goes through the 3D centre.
    """
    rows = []
    for scene, outlines in zip_longest(scenes, boxes_2d):
        boxes = scene.boxes.double()
        camera = scene.camera
        camera_boxes = to_kitti_camera(boxes)
        if outlines is None:
            outlines = project_boxes(boxes[None], camera.projection()[None], camera.size)[0]
            azimuth = torch.atan2(camera_boxes[:, 3], camera_boxes[:, 5])
        else:
            across = outlines[:, ::2].mean(dim=1) + 0.5 - camera.principal[0]
            azimuth = (across / camera.focal[0]).atan()
        columns = (
            torch.full((len(boxes), 2), -1.0),
            wrapped(camera_boxes[:, 6] - azimuth)[:, None],
            outlines,
            camera_boxes,
            scene.scores[:, None],
        )
        rows.append(torch.cat(columns, dim=1).numpy())
    return make_objects(
        np.repeat(np.arange(len(scenes)), [len(scene.objects) for scene in scenes]),
        [label for scene in scenes for label in scene.labels],
        np.concatenate(rows),
    )


def _boxes_2d(prediction: Prediction) -> Tensor | None:
    """The 2D boxes of the scene's objects, if the model predicts any."""
    found = prediction.instances
    return None if found.boxes_2d is None else found.boxes_2d[found.boxes[:, 3:6].any(dim=1)]


def _write_result_file(sample: Sample, prediction: Prediction, path: Path) -> None:
    write_results(as_results([prediction.scene], [_boxes_2d(prediction)]), path)


RESULT_FILES = {"data/{}.txt": _write_result_file}

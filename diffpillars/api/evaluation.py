"""`evaluate`: runs a model over a labelled split, and scores it by that data set's rules."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from diffpillars.datasets.base import EvaluationOptions
from diffpillars.datasets.catalog import as_dataset
from diffpillars.errors import InputError
from diffpillars.metrics.evaluator import Evaluator
from diffpillars.models.base import Model
from diffpillars.models.catalog import as_detector
from diffpillars.models.dataset_inference import predict_dataset
from diffpillars.models.detection import score_cut
from diffpillars.models.protocols import inference_options
from diffpillars.runtime.console import progress_bar
from diffpillars.structures import Camera, Prediction
from diffpillars.structures.geometry import rotate_z


class Metrics(dict[str, Any]):
    """An evaluator's results, as a dictionary that JSON can hold."""

    def __init__(self, evaluator: Evaluator) -> None:
        super().__init__(evaluator.compute())
        self.evaluator = evaluator

    def table(self) -> str:
        """The metrics as text for a terminal."""
        return self.evaluator.format(self)

    def __repr__(self) -> str:
        return self.table()

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        """A notebook would otherwise print it as a dictionary."""
        printer.text(self.table())

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles are plain dictionaries, as the evaluator holds the model."""
        return dict, (dict(self),)


def evaluate(
    model: Model[Any] | str | Path | None,
    data: Any,
    split: str = "val",
    *,
    limit: int | None = None,
    render: bool = True,
    edits: int = 50,
    classes: Mapping[str, float | None] | Sequence[str] = (),
    iou: float | None = None,
    all_objects: bool = False,
    cameras: bool = True,
    min_score: float | None = None,
    **sampling: Any,
) -> Metrics:
    """Scores a model on labelled images. Returns what `diffpillars evaluate --json` prints.

    Args:
        model: A model, a weights file, or None for the bundled weights.
        data: A data set's folder, or any `Dataset` of `Sample`s.
        split: The split, if `data` is a folder.
        limit: Score only this many images, from the first.
        render: Also score the model's pictures, if it can render.
        edits: In generated data, the number of scenes whose edits are scored.
        classes: The classes to score, each with any overlap of its own, as ``{"crate": 0.5}``.
        iou: The overlap that a match must exceed, in place of the data set's.
        all_objects: For KITTI's layout, count every object, with no difficulty rule.
        cameras: False hides the images' cameras from the model, and scores its boxes alone. A scene
            with an estimated camera is first turned about the origin to the true camera's azimuth.
        min_score: Score the boxes that score above this, in place of the model's own cut.
        sampling: For a diffusion model, steps, sampler and seed.
    """
    if limit is not None and limit < 1:
        raise InputError(f"--limit must be at least 1, got {limit}")
    if edits < 0:
        raise InputError(f"--edits must be at least 0, got {edits}")
    detector = as_detector(model)
    dataset = as_dataset(data, split, detector.classes)
    options = inference_options(detector, **sampling)
    count = min(len(dataset), limit or len(dataset))
    scoring = EvaluationOptions(
        indices=range(count),
        render=render and cameras,
        edits=edits,
        classes=classes,
        all_objects=all_objects,
        inference=options,
        iou=iou,
    )
    evaluator = dataset.evaluator(detector, scoring)
    options = options | score_cut(min_score)
    results = predict_dataset(detector, dataset, range(count), options, hides_cameras=not cameras)
    for _, result in progress_bar(results, "evaluate", "image", total=count):
        if isinstance(result, InputError):
            raise result
        sample, found = result
        evaluator.update(sample, found if cameras else _turned(found, sample.camera))
    return Metrics(evaluator)


def _turned(found: Prediction, true: Camera) -> Prediction:
    """The prediction in a world that is turned until an estimated camera has the true heading."""
    scene = found.scene
    boxes = found.instances.boxes
    if not scene.camera.estimated:
        return found
    angle = torch.tensor(true.heading - scene.camera.heading)
    boxes = torch.cat([rotate_z(boxes[:, :3], angle), boxes[:, 3:6], boxes[:, 6:] + angle], dim=1)
    turned = replace(scene, camera=scene.camera.orbit(math.degrees(angle)))
    return found._replace(scene=turned).with_boxes(boxes)

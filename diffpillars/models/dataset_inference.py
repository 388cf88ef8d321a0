"""Runs a model over a data set's images in batches, for `evaluate`, `detect` and validation."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from diffpillars.datasets.base import DetectionDataset, EvaluationOptions
from diffpillars.errors import InputError, error_context
from diffpillars.metrics.evaluator import Evaluator
from diffpillars.metrics.scenes import SceneEvaluator
from diffpillars.models.detection import DetectionMixin, inference_batch_size
from diffpillars.models.protocols import SceneChecker
from diffpillars.structures import Prediction, Sample
from diffpillars.structures.scene import spelling

MAX_WAITING_PIXELS = 2**24  # of the original images that wait for their batch to fill

Result = tuple[Sample, Prediction] | InputError


def check_scoring(
    model: DetectionMixin, dataset: DetectionDataset, options: EvaluationOptions
) -> Evaluator:
    """Finds, before any training, what would keep a model from being scored on this data."""
    evaluator = dataset.evaluator(model, options)
    with error_context(dataset.source(0)):
        model.input_transform.size(dataset.read(0).camera)
    if not isinstance(evaluator, SceneEvaluator):  # the others have their own rules for labels
        return evaluator
    names = {dataset.classes[i] for rows in dataset.annotations() for i in rows.labels.tolist()}
    if not any(spelling(name, model.classes) in model.classes for name in names):
        raise InputError(
            f"the model's classes are {', '.join(model.classes)}, and {dataset.name} has "
            f"{dataset.label_summary()}"
        )
    return evaluator


def predict_dataset(
    model: DetectionMixin,
    dataset: DetectionDataset,
    indices: Iterable[int],
    options: Mapping[str, Any],
    *,
    checks: bool = False,
    hides_cameras: bool = False,
) -> Iterator[tuple[int, Result]]:
    """Yields each index with its sample and prediction, or with the error that its image caused.

    Predictions keep the order of `indices`. An error may come before those of earlier images.
    With `checks`, an image that the model cannot explain is an error. With `hides_cameras`, the
    model is not given the samples' cameras.
    """

    def run(samples: dict[int, Sample]) -> Iterator[tuple[int, Result]]:
        """Predicts one batch of samples, which are given by their indices."""
        first_index = next(iter(samples))
        images = [sample.image for sample in samples.values()]
        cameras = [None if hides_cameras else sample.camera for sample in samples.values()]
        try:
            with error_context(dataset.source(first_index)):
                predictions = model.predict_images(images, cameras, **options)
        except InputError as error:
            if len(samples) == 1:
                yield first_index, error
            else:  # one at a time, to find the image at fault
                for index, sample in samples.items():
                    yield from run({index: sample})
            return
        for (index, sample), prediction in zip(samples.items(), predictions, strict=True):
            try:
                with error_context(dataset.source(index)):
                    if checks and isinstance(model, SceneChecker):
                        model.check_explained(sample.image, prediction.scene)
            except InputError as error:
                yield index, error
            else:
                yield index, (sample, dataset.postprocess(index, prediction))

    waiting: dict[int, Sample] = {}
    for index in indices:
        try:
            sample = dataset.read(index)
            with error_context(dataset.source(index)):
                size = model.input_transform.size(sample.camera)
        except InputError as error:
            yield index, error
            continue
        waiting[index] = sample
        pixels = sum(each.image[0].numel() for each in waiting.values())
        if len(waiting) >= inference_batch_size(size, model.device) or pixels >= MAX_WAITING_PIXELS:
            yield from run(waiting)
            waiting = {}
    if waiting:
        yield from run(waiting)

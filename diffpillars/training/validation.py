"""Scores a run's weights on held-out data, which its processes share, and keeps the best."""

import copy
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch

from diffpillars.datasets.base import DetectionDataset, EvaluationOptions
from diffpillars.datasets.catalog import GENERATORS, as_dataset
from diffpillars.errors import InputError, error_context, prefixed_options, require_type
from diffpillars.files import read_tensors, reading, unused
from diffpillars.io.weights import FORMAT_VERSION, save_weights, stored_tensors
from diffpillars.models.base import Model
from diffpillars.models.catalog import as_detector, set_up_inference
from diffpillars.models.dataset_inference import Result, check_scoring, predict_dataset
from diffpillars.models.protocols import inference_options
from diffpillars.models.recipe import Recipe
from diffpillars.runtime.console import log, progress_bar
from diffpillars.training.checkpoint import flattened
from diffpillars.training.folder import BEST
from diffpillars.training.options import Run
from diffpillars.training.state import TrainState
from diffpillars.training.step import seed_generators

GENERATED_SCENES = 100  # are scored, if the run has no data
IMAGES_AT_ONCE = 16  # that each process predicts before they all exchange their results
LOWEST = "min:"  # starts the name of a metric of which less is better
ERROR = re.compile(r"(^|[._])errors?($|\.)")  # as in position_error and errors.rotation


class Best(NamedTuple):
    step: int
    score: float


class Validation:
    """A run's validation. Faults in its data and its options are found when it is made."""

    def __init__(self, run: Run, model: Model[Any]) -> None:
        self.every = run.eval_every or run.training.checkpoint_every
        self.path = run.out / BEST
        self.best: Best | None = None
        with (
            error_context("cannot validate"),
            prefixed_options("val", "data", "split", "iou", "all-objects"),
        ):
            detector = as_detector(model)
            self.dataset = _open_data(run, model)
            self.count = min(len(self.dataset), int(run.val_limit or len(self.dataset)))
            self.options = EvaluationOptions(
                range(self.count), all_objects=run.val_all_objects, iou=run.val_iou
            )
            evaluator = check_scoring(detector, self.dataset, self.options)
            self.metric = run.val_metric or evaluator.metric
            if not self.metric:
                raise InputError(
                    f"{type(evaluator).__name__} has no `metric` by which to choose the best "
                    "weights: set that, or pass --val-metric"
                )
            require_type("--val-metric", self.metric, str)
            if ERROR.search(self.metric) and not self.metric.startswith(LOWEST):
                raise InputError(
                    f"--val-metric would keep the weights with the largest {self.metric}: "
                    f"write {LOWEST}{self.metric}"
                )
        self._is_own_metric = self.metric == evaluator.metric
        # Scores can be compared only if all of these are the same.
        self._rules = repr((self.dataset.fingerprint(), self.options, self.metric))

    def start(self, state: TrainState) -> None:
        """Takes the best score so far from its weights file, if that was scored in the same way."""
        has_file = state.group.is_main and state.step > 0 and self.path.exists()
        if has_file:
            with reading(self.path, "weights file"):
                _, metadata = read_tensors(self.path, FORMAT_VERSION)
            if metadata.get("validation") == self._rules:
                self.best = Best(int(metadata["step"]), float(metadata["score"]))
        self.best = state.group.from_main(self.best)
        if self.best is None and not self._is_own_metric:
            self._check_metric(state)
        if self.best is None and has_file:
            kept = self.path.rename(unused(self.path))
            log(f"The validation has changed, so the best weights so far are now {kept}.")

    def _check_metric(self, state: TrainState) -> None:
        """Validates once, since only that tells which figures there are. Nothing of it is kept."""
        log(f"Validating once, to check that there is a figure {self.metric.removeprefix(LOWEST)}.")
        metrics = None
        with suppress(InputError):  # an untrained model may predict nonsense
            metrics = self._metrics(self._saved_model(state), state, lambda: False)
        if metrics is not None:
            score_of(metrics, self.metric)

    def is_due(self, state: TrainState) -> bool:
        return state.step > 0 and (state.step % self.every == 0 or state.step == state.config.steps)

    def __call__(self, state: TrainState, must_stop: Callable[[], bool]) -> dict[str, Any] | None:
        """The metrics of the weights that were just saved, or None if the scoring did not finish.

        A failure ends the run only at its last step, since a young model may predict nonsense.
        """
        model = self._saved_model(state)
        try:
            with error_context(f"step {state.step} is saved, but its validation failed"):
                metrics = self._metrics(model, state, must_stop)
        except InputError as error:
            if state.step == state.config.steps:
                raise
            log(f"Training goes on: {error.message}")
            return None
        if metrics is not None:
            self._keep_if_best(model, state, score_of(metrics, self.metric))
        return metrics

    def _saved_model(self, state: TrainState) -> Model[Any]:
        """The main process's EMA, as it would load from its file."""
        model = copy.deepcopy(state.ema)
        model.load_state_dict(state.group.from_main(stored_tensors(state.ema)))
        model.fingerprint = None
        model.weights_tags = state.group.from_main(state.ema.weights_tags)
        return set_up_inference(model, state.device)

    def _metrics(
        self, model: Any, state: TrainState, must_stop: Callable[[], bool]
    ) -> dict[str, Any] | None:
        """Scores every process's predictions, in order. None if it was stopped."""
        evaluator = self.dataset.evaluator(model, self.options)
        seed_generators(state)  # so that a resumed run repeats even a random data set or model
        group = state.group
        indices = range(group.rank, self.count, group.world_size)
        results = predict_dataset(model, self.dataset, indices, inference_options(model))
        rounds = math.ceil(self.count / (IMAGES_AT_ONCE * group.world_size))
        with progress_bar(None, "validate", "image", total=self.count, leave=False) as progress:
            for _ in range(rounds):
                own = dict(islice(results, IMAGES_AT_ONCE))
                if not evaluator.reads_images:
                    own = {index: _without_pixels(result) for index, result in own.items()}
                if group.any(must_stop()):
                    return None
                merged = {index: x for share in group.gather(own) for index, x in share.items()}
                for _, result in sorted(merged.items()):
                    if isinstance(result, InputError):
                        raise result
                    evaluator.update(*result)
                progress.update(len(merged))
        return evaluator.compute()

    def _keep_if_best(self, model: Model[Any], state: TrainState, score: float) -> None:
        """Of equal scores, the later wins. The file holds its own score, so the two never part."""
        if self.best is None:
            is_best = not math.isnan(score)
        elif self.metric.startswith(LOWEST):
            is_best = score <= self.best.score
        else:
            is_best = score >= self.best.score
        if is_best:
            self.best = Best(state.step, score)
            if state.group.is_main:
                save_weights(model, self.path, validation=self._rules, **self.best._asdict())
        verdict = ""
        if is_best:
            verdict = f" That is the best so far, and is in {self.path}."
        elif self.best:
            verdict = f" The best is {self.best.score:.4g}, of step {self.best.step}."
        log(f"Step {state.step}: {self.metric.removeprefix(LOWEST)} is {score:.4g}.{verdict}")


def score_of(metrics: Mapping[str, Any], metric: str) -> float:
    """The mean of the figures whose dotted names match the pattern, or NaN if one is None."""
    pattern = metric.removeprefix(LOWEST)
    figures = {name: x for name, x in flattened(dict(metrics)).items() if not isinstance(x, str)}
    chosen = [x for name, x in figures.items() if name == pattern or fnmatchcase(name, pattern)]
    if not chosen:
        raise InputError(f"--val-metric takes one of {', '.join(figures)}, got {pattern!r}")
    return fmean(math.nan if x is None else float(x) for x in chosen)


def _open_data(run: Run, model: Model[Any]) -> DetectionDataset:
    split = run.val_split or "val"
    if run.val_data is not None:
        return as_dataset(run.val_data, split, model.classes)
    if isinstance(run.data, str | Path):
        return as_dataset(run.data, split, model.classes)
    if run.data is not None or model.generated_data is None:
        raise InputError("the training data has no splits: give --val-data")
    count = run.val_limit or GENERATED_SCENES
    return GENERATORS[model.generated_data](count, split, Recipe(model.config, run.training))


def _without_pixels(result: Result) -> Result:
    """The result with a blank image that takes no memory, so that it is quick to send."""
    if isinstance(result, InputError):
        return result
    sample, prediction = result
    blank = torch.zeros(()).expand_as(sample.image)
    return replace(sample, image=blank, depth=None, edit=None), prediction

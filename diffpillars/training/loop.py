"""The training loop: steps, logs, checkpoints and validation. It knows a model as a `Model`."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from diffpillars.errors import for_caller
from diffpillars.files import WriteError
from diffpillars.models.protocols import Visualizer
from diffpillars.runtime.console import log, progress_bar
from diffpillars.structures import Batch, Sample
from diffpillars.training.callbacks import Callback, TrainingStep, run_callbacks
from diffpillars.training.folder import RunFolder
from diffpillars.training.log import Log
from diffpillars.training.optimizer import REPORTED
from diffpillars.training.state import TrainState
from diffpillars.training.step import train_step
from diffpillars.training.validation import Validation

LOG_EVERY = 5  # steps between copies of their losses to the host


class _PendingLosses:
    """Some steps' losses, while they are copied to the host. Only `read` can wait for a GPU."""

    def __init__(self, steps: dict[int, dict[str, Tensor]]) -> None:
        self.names = {step: list(row) for step, row in steps.items()}
        values = torch.stack([value for row in steps.values() for value in row.values()])
        self.values = values.to("cpu", non_blocking=True)
        self.copied = None
        if values.is_cuda:
            self.copied = torch.cuda.current_stream(values.device).record_event()

    def read(self) -> dict[int, dict[str, float]]:
        """Each step's values by name. Raises at the first loss or norm that is not finite."""
        if self.copied and not self.copied.query():
            self.copied.synchronize()
        values = iter(self.values.tolist())
        rows = {step: {name: next(values) for name in names} for step, names in self.names.items()}
        for step, row in rows.items():
            for name, value in row.items():
                if not (math.isfinite(value) or name.startswith(REPORTED)):
                    message = (
                        f"{name} is {value} at step {step}, and nothing of that step was saved. "
                        "Resuming would repeat it, so start a run with a lower rate. "
                        "If the folder has weights, --init starts from them"
                    )
                    raise FloatingPointError(for_caller(message))
        return rows


class _Recorder:
    """Logs the steps' losses, and saves checkpoints. Only the main process writes anything."""

    def __init__(self, state: TrainState, folder: RunFolder, progress: Any) -> None:
        self.state = state
        self.folder = folder
        self.progress = progress
        self.writer = folder.open_log(state) if state.group.is_main else None
        self.first_step = state.step + 1
        self.saved_step = state.step
        self.latest: dict[int, dict[str, Tensor]] = {}
        self.pending: list[_PendingLosses] = []

    def add(self, losses: dict[str, Tensor]) -> None:
        """Takes a step's losses. Those that a GPU has yet to compute are read at a later call."""
        self.latest[self.state.step] = losses
        if self.state.step == self.first_step or self.state.step % LOG_EVERY == 0:
            self._log(may_wait=1 if self.state.device.type == "cuda" else 0)
        self.progress.update()

    def save(self) -> None:
        """Logs all losses so far, and saves this step unless it is saved."""
        self._log(may_wait=0)
        if self.writer and self.state.step != self.saved_step:
            self.folder.save(self.state)
            log(f"Step {self.state.step} is saved in {self.folder.path}.")
        self.saved_step = self.state.step

    def _log(self, may_wait: int) -> None:
        """Every process has the same losses, so all stop together at one that is not finite."""
        if self.latest:
            self.pending.append(_PendingLosses(self.latest))
            self.latest = {}
        rows: dict[int, dict[str, float]] = {}
        while len(self.pending) > may_wait:
            rows |= self.pending.pop(0).read()
        for step, row in rows.items():
            totals = [name for name in row if name.startswith("loss") and name.endswith("/total")]
            self.progress.set_postfix(loss=f"{sum(row[x] for x in totals):.3g}", refresh=False)
            row["learning_rate"] = self.state.config.learning_rate_at(step - 1)
        if self.writer and rows:
            self.writer.scalars(rows)


def train_loop(
    state: TrainState,
    batches: Callable[[int], Batch],
    folder: RunFolder,
    preview: Sample | None = None,
    must_stop: Callable[[], bool] = lambda: False,
    take_step: Callable[[Batch], dict[str, Tensor]] | None = None,
    validation: Validation | None = None,
    callbacks: Sequence[Callback] = (),
) -> None:
    """Trains to the last step, or saves and returns once any process or callback wants to stop.

    Each checkpoint logs the EMA's picture of `preview`. `take_step` replaces `train_step`.
    """
    config = state.config
    take_step = take_step or partial(train_step, state)

    def conclude(losses: Mapping[str, Tensor]) -> bool:
        """Validates the step if that is due, and tells the callbacks. Returns whether to stop."""
        metrics = None
        if validation and validation.is_due(state):
            recorder.save()  # first, so that a kill during the validation costs no step
            metrics = validation(state, must_stop)
            if recorder.writer and metrics is not None:
                recorder.writer.validation(state.step, metrics)
        wants_to_stop = False
        if callbacks:
            best = validation.best if validation and validation.best else (None, None)
            news = TrainingStep(state.step, state.model, state.ema, losses, metrics, *best)
            wants_to_stop = run_callbacks(callbacks, news)
        return state.group.any(wants_to_stop or must_stop())

    with progress_bar(None, "train", "step", initial=state.step, total=config.steps) as progress:
        recorder = _Recorder(state, folder, progress)
        stops = False
        if validation and validation.is_due(state):  # the run may have been killed during it
            stops = conclude({})
        while state.step < config.steps and not stops:
            with _saving_on_error(recorder):
                batch = batches(state.step)
            losses = take_step(batch)
            recorder.add(losses)
            is_due = state.step % config.checkpoint_every == 0 or state.step == config.steps
            if is_due:
                recorder.save()
            with _saving_on_error(recorder):
                stops = conclude(losses)
            if stops:
                recorder.save()
            elif is_due and recorder.writer and preview:
                _log_picture(recorder.writer, state, preview)


@contextmanager
def _saving_on_error(recorder: _Recorder) -> Iterator[None]:
    """An unreadable image or a faulty callback should not cost the steps before it."""
    try:
        yield
    except (FloatingPointError, WriteError):  # saving is what failed
        raise
    except Exception:
        recorder.save()
        raise


def _log_picture(writer: Log, state: TrainState, preview: Sample) -> None:
    """Logs the EMA's picture of a sample, if it draws one. A failure does not end the run."""
    if not isinstance(state.ema, Visualizer):
        return
    try:
        picture = state.ema.visualize(preview)
        if picture is not None:
            writer.image("predictions", picture, state.step)
    except Exception as error:  # as when a diverging model predicts no valid scene
        log(f"Step {state.step} has no picture in the log: {error!r}")

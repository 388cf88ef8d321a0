"""The training loop: steps, logs and checkpoints. It knows a model only as a `Model`."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from diffpillars.models.protocols import Visualizer
from diffpillars.runtime.console import log, progress_bar
from diffpillars.structures import Batch, Sample
from diffpillars.training.folder import RunFolder
from diffpillars.training.log import Log
from diffpillars.training.state import TrainState
from diffpillars.training.step import train_step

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
        """Each step's values by name. Raises at the first value that is not finite."""
        if self.copied and not self.copied.query():
            self.copied.synchronize()
        values = iter(self.values.tolist())
        rows = {step: {name: next(values) for name in names} for step, names in self.names.items()}
        for step, row in rows.items():
            for name, value in row.items():
                if not math.isfinite(value):
                    raise FloatingPointError(
                        f"{name} is {value} at step {step}, and nothing of that step was saved. "
                        "Resuming would repeat it, so start a run with a lower rate, and with "
                        "--init from the last weights if the folder has any"
                    )
        return rows


def train_loop(
    state: TrainState,
    batches: Callable[[int], Batch],
    folder: RunFolder,
    preview: Sample | None = None,
    must_stop: Callable[[], bool] = lambda: False,
    take_step: Callable[[Batch], dict[str, Tensor]] | None = None,
) -> None:
    """Trains to the config's last step, or saves and returns once any process `must_stop`.

    Each checkpoint logs the EMA's picture of `preview`. `take_step` replaces `train_step`.
    """
    config = state.config
    group = state.group
    take_step = take_step or partial(train_step, state)
    writer = folder.open_log(state.step + 1) if group.is_main else None
    latest: dict[int, dict[str, Tensor]] = {}
    pending: list[_PendingLosses] = []

    def record(saves: bool) -> None:
        """Logs the losses. Unless it saves, the latest wait for the next call, so a GPU stays busy.

        Every process has the same losses, so all stop together at one that is not finite.
        """
        if latest:
            pending.append(_PendingLosses(latest))
            latest.clear()
        rows: dict[int, dict[str, float]] = {}
        may_wait = 0 if saves else 1
        while len(pending) > may_wait:
            rows |= pending.pop(0).read()
        if writer is None:
            return
        for step, row in rows.items():
            total = sum(value for name, value in row.items() if name.endswith("/total"))
            progress.set_postfix(loss=f"{total:.3g}", refresh=False)
            row["learning_rate"] = config.learning_rate_at(step - 1)
        writer.scalars(rows)
        if saves:
            folder.save(state)

    first = state.step
    stops = False
    with progress_bar(None, "train", "step", initial=first, total=config.steps) as progress:
        while state.step < config.steps and not stops:
            try:
                batch = batches(state.step)
            except Exception:  # one unreadable image should not cost the steps before it
                record(saves=state.step > first)
                raise
            losses = take_step(batch)
            latest[state.step] = losses
            progress.update()
            stops = group.any(must_stop())
            is_due = state.step % config.checkpoint_every == 0 or state.step == config.steps
            if stops or is_due or state.step % LOG_EVERY == 0:
                record(saves=stops or is_due)
            if writer and preview and is_due and not stops:
                _log_picture(writer, state, preview)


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

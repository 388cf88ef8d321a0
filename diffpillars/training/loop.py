"""The training loop. It knows a model by its `losses(batch, progress)` and its `config`."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from diffpillars.data.samples import Batch
from diffpillars.errors import InputError
from diffpillars.training.folder import RunFolder
from diffpillars.training.state import TrainState
from diffpillars.training.step import train_step

REPORT_EVERY = 5  # steps between copies of their losses to the host


class _Reports:
    """Some steps' reports, on their way to the host. Only reading them can wait for the device."""

    def __init__(self, reports: dict[int, dict[str, Tensor]]) -> None:
        self.names = {step: list(report) for step, report in reports.items()}
        values = torch.stack([value for report in reports.values() for value in report.values()])
        self.values = values.to("cpu", non_blocking=True)
        self.copied = (
            torch.cuda.current_stream(values.device).record_event() if values.is_cuda else None
        )

    def read(self) -> dict[int, dict[str, float]]:
        """Raises at the first value that is not finite."""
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


def train(
    state: TrainState,
    batches: Callable[[int], Batch],
    draw: Callable[[Any], Tensor],
    folder: RunFolder,
    must_stop: Callable[[], bool] = lambda: False,
    take_step: Callable[[Batch], dict[str, Tensor]] | None = None,
) -> None:
    """Trains to the config's last step, or saves and returns once any process `must_stop`.

    `draw` makes a picture of the averaged model's work. `take_step` stands in for `train_step`.
    """
    config, team, take_step = state.config, state.team, take_step or partial(train_step, state)
    hidden = None if team.leads else True
    progress = tqdm(
        desc="train", unit="step", initial=state.step, total=config.steps, disable=hidden
    )
    log = folder.open_log(state) if team.leads else None
    with progress:
        reports: dict[int, dict[str, Tensor]] = {}
        underway: list[_Reports] = []

        def record(saves: bool) -> None:
            """Unless it saves, the newest reports wait for the next call, so the GPU stays busy.

            Every process has the same reports, so all stop together at one that is not finite.
            """
            if reports:
                underway.append(_Reports(reports))
                reports.clear()
            rows: dict[int, dict[str, float]] = {}
            while len(underway) > (0 if saves else 1):
                rows |= underway.pop(0).read()
            if log is None:
                return
            for step, row in rows.items():
                row["learning_rate"] = config.learning_rate_at(step - 1)
                progress.set_postfix(loss=f"{row['loss/total']:.3g}", refresh=False)
            log.scalars(rows)
            if saves:
                folder.save(state)

        first, stops = state.step, False
        while state.step < config.steps and not stops:
            try:
                batch = batches(state.step)
            except InputError:  # one unreadable image should not cost the steps before it
                record(saves=state.step > first)
                raise
            report = take_step(batch)
            reports[state.step] = report
            progress.update()
            stops = team.any(must_stop())
            is_due = state.step % config.checkpoint_every == 0 or state.step == config.steps
            if stops or is_due or state.step % REPORT_EVERY == 0:
                record(saves=stops or is_due)
            if log and is_due and not stops:
                try:
                    log.image("predictions", draw(state.average), state.step)
                except ValueError as error:  # as when a diverging model predicts no valid scene
                    team.say(f"Step {state.step} has no picture in the log: {error}")

"""The training loop. It knows a model by its `losses(batch, progress)` and its `config`."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from diffpillars.data.samples import Batch
from diffpillars.errors import InputError
from diffpillars.files import atomic
from diffpillars.models.weights import save_weights
from diffpillars.training.state import TrainState

CHECKPOINT, WEIGHTS, LOGS = "checkpoint.safetensors", "weights.safetensors", "tensorboard"
REPORT_EVERY = 10  # steps between the host's waits for the device


def train_step(state: TrainState, batch: Batch) -> dict[str, Tensor]:
    """Queues one optimiser step. Returns each loss term, their total and the gradient's norm."""
    model, config, device = state.model.train(), state.config, batch.inputs.images.device
    entropy = [config.seed, state.step, state.team.rank]
    torch.manual_seed(np.random.SeedSequence(entropy).generate_state(1)[0])
    with torch.autocast(device.type, torch.bfloat16, config.uses_bf16(device)):
        losses = state.losses(batch, state.step / config.steps)
    terms = torch.stack(list(losses.values()))
    terms.sum().backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), config.max_grad_norm)

    terms = state.team.mean(terms.detach())
    report = {f"loss/{name}": term for name, term in zip(losses, terms, strict=True)}
    report |= {"loss/total": terms.sum(), "gradient_norm": norm}
    state.advance(terms.sum().isfinite() & norm.isfinite())
    return report


def _fetched(report: dict[str, Tensor], step: int) -> dict[str, float]:
    values = dict(zip(report, torch.stack(list(report.values())).tolist(), strict=True))
    for name, value in values.items():
        if not math.isfinite(value):
            raise FloatingPointError(
                f"{name} is {value} at step {step}; the last checkpoint is untouched. Resuming "
                "would repeat this, so start a run with a lower rate and --init from its weights"
            )
    return values


def train(
    state: TrainState,
    batches: Callable[[int], Batch],
    draw: Callable[[Any], Tensor],
    out: Path,
    must_stop: Callable[[], bool] = lambda: False,
) -> None:
    """Trains to the config's last step, or saves and returns once any process `must_stop`.

    `draw` makes a picture of the averaged model's work.
    """
    config, team = state.config, state.team
    hidden = None if team.leads else True
    progress = tqdm(
        desc="train", unit="step", initial=state.step, total=config.steps, disable=hidden
    )
    writer = SummaryWriter(str(out / LOGS), purge_step=state.step + 1) if team.leads else None
    with progress, writer or nullcontext():
        reports: dict[int, dict[str, Tensor]] = {}

        def record(saves: bool) -> None:
            # Every process has the same reports, so all stop together at one that is not finite.
            rows = {step: _fetched(report, step) for step, report in reports.items()}
            reports.clear()
            if writer is None:
                return
            for step, row in rows.items():
                row["learning_rate"] = config.learning_rate_at(step - 1)
                for name, value in row.items():
                    writer.add_scalar(name, value, step)
                progress.set_postfix(loss=f"{row['loss/total']:.3g}", refresh=False)
            if saves:
                with atomic(out / WEIGHTS) as staged:  # weights that float16 cannot hold fail first
                    save_average(state, staged)
                    state.save(out / CHECKPOINT)

        first, stops = state.step, False
        while state.step < config.steps and not stops:
            try:
                batch = batches(state.step)
            except InputError:  # one unreadable image should not cost the steps before it
                record(saves=state.step > first)
                raise
            report = train_step(state, batch)
            reports[state.step] = report
            progress.update()
            stops = team.any(must_stop())
            is_due = state.step % config.checkpoint_every == 0 or state.step == config.steps
            if stops or is_due or state.step % REPORT_EVERY == 0:
                record(saves=stops or is_due)
            if writer and is_due and not stops:
                writer.add_image("predictions", draw(state.average), state.step)


def save_average(state: TrainState, path: Path) -> None:
    save_weights(state.average, state.average.config, path)

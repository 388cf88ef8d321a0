"""The training loop. It knows a model by its `losses(batch, progress)` and its `config`."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from diffpillars.data.samples import Batch
from diffpillars.models.weights import save_weights
from diffpillars.training.config import TrainConfig
from diffpillars.training.state import TrainState

CHECKPOINT, WEIGHTS, LOGS = "checkpoint.safetensors", "weights.safetensors", "tensorboard"
REPORT_EVERY = 10  # steps between the host's waits for the device


def uses_bf16(precision: str, device: torch.device) -> bool:
    if precision == "auto":
        return device.type == "cuda" or torch.cpu._is_avx512_bf16_supported()
    return precision == "bf16"


def train_step(state: TrainState, batch: Batch) -> dict[str, Tensor]:
    """Queues one optimiser step. Returns each loss term, their total and the gradient's norm."""
    model: Any = state.model.train()
    config, device = state.config, batch.inputs.images.device
    torch.manual_seed(np.random.SeedSequence([config.seed, state.step]).generate_state(1)[0])
    with torch.autocast(device.type, torch.bfloat16, uses_bf16(config.precision, device)):
        losses = model.losses(batch, state.step / config.steps)
    total = torch.stack(list(losses.values())).sum()
    total.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), config.max_grad_norm)

    report = {f"loss/{name}": loss.detach() for name, loss in losses.items()}
    report |= {"loss/total": total.detach(), "gradient_norm": norm}
    state.advance(total.isfinite() & norm.isfinite())
    return report


def _log(log: SummaryWriter, reports: dict[int, dict[str, Tensor]], config: TrainConfig) -> float:
    """Fetches and records these steps' reports. Returns the last total loss."""
    for step, report in reports.items():
        values = dict(zip(report, torch.stack(list(report.values())).tolist(), strict=True))
        for name, value in (values | {"learning_rate": config.learning_rate_at(step - 1)}).items():
            if not math.isfinite(value):
                raise FloatingPointError(
                    f"{name} is {value} at step {step}; the last checkpoint is untouched"
                )
            log.add_scalar(name, value, step)
    return values["loss/total"]


def train(
    state: TrainState, batches: Callable[[int], Batch], draw: Callable[[Any], Tensor], out: Path
) -> None:
    """Trains to the config's last step. `draw` makes a picture of the averaged model's work."""
    config = state.config
    progress = tqdm(desc="train", unit="step", initial=state.step, total=config.steps, disable=None)
    with progress, SummaryWriter(str(out / LOGS), purge_step=state.step + 1) as log:
        reports = {}
        while state.step < config.steps:
            report = train_step(state, batches(state.step))
            reports[state.step] = report
            saves = state.step % config.checkpoint_every == 0 or state.step == config.steps
            if saves or state.step % REPORT_EVERY == 0:
                progress.set_postfix(loss=f"{_log(log, reports, config):.3g}", refresh=False)
                reports.clear()
            progress.update()

            if saves:
                save_weights(state.average, state.average.config, out / WEIGHTS)
                state.save(out / CHECKPOINT)
                log.add_image("predictions", draw(state.average), state.step)

"""What a run says of itself at its start, in its log and in words."""

from collections.abc import Mapping
from typing import Any

import torch

from diffpillars.datasets.derived import TrainingData
from diffpillars.training.options import Run
from diffpillars.training.state import TrainState
from diffpillars.training.validation import Validation


def describe(
    run: Run, state: TrainState, dataset: TrainingData, validation: Validation | None
) -> dict[str, Any]:
    """The run's model, device, precision, data and schedule, as values that JSON can hold."""
    device = state.device
    facts = {
        "model": type(state.model).__name__,
        "parameters": sum(p.numel() for p in state.model.parameters()),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU",
        "processes": state.group.world_size,
        "threads": torch.get_num_threads(),
        "precision": "bf16" if state.config.uses_bf16(device) else "fp32",
        "torch": str(torch.__version__),
        "data": "generated scenes" if run.data is None else dataset.name,
        "samples": len(dataset),
        "steps": state.config.steps,
        "batch_size": state.config.batch_size,
        "accumulate": state.config.accumulate,
    }
    if validation:
        facts["val_data"] = validation.dataset.name
        facts["val_samples"] = validation.count
        facts["val_metric"] = validation.metric
        facts["eval_every"] = int(validation.every)
    return facts


def introduction(facts: Mapping[str, Any]) -> str:
    """What `describe` returned, as sentences."""
    text = "Training {model}, of {parameters:,} parameters, on {device} in {precision}"
    if facts["processes"] > 1:
        text += ", with {processes} processes"
    text += ".\nTraining takes {steps:,} steps of batch {batch_size}"
    if facts["accumulate"] > 1:
        text += " in {accumulate} parts"
    text += ", from {data} ({samples:,} samples)."
    if "val_data" in facts:
        text += "\nValidation scores {val_metric} on {val_data} ({val_samples:,} samples)"
        text += " every {eval_every:,} steps."
    return text.format(**facts)

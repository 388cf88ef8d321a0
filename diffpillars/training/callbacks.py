"""What a run tells its callbacks after each step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diffpillars.models.base import Model


@dataclass(frozen=True)
class TrainingStep:
    """The argument of a callback of `train`. The callback returns True to stop the run."""

    step: int
    """The number of steps that are done."""
    model: Model[Any] = field(repr=False)
    ema: Model[Any] = field(repr=False)
    """The moving average of the model, which the weights file holds."""
    losses: Mapping[str, Tensor]
    """The step's values by their names in the log, such as "loss/total". Reading one waits for a
    GPU. It is empty when a resumed run repeats the validation of its checkpoint."""
    metrics: Mapping[str, Any] | None = None
    """What `evaluate` would return, if this step was validated."""
    best_step: int | None = None
    """The step of the best weights so far."""
    best_score: float | None = None


Callback = Callable[[TrainingStep], Any]


def run_callbacks(callbacks: Sequence[Callback], step: TrainingStep) -> bool:
    """Calls each. Returns whether any returned True, which a count or a text does not stand for."""
    answers = [callback(step) for callback in callbacks]
    return any(_is_boolean(answer) and bool(answer) for answer in answers)


def _is_boolean(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.dtype == torch.bool
    return isinstance(value, bool | np.bool_)

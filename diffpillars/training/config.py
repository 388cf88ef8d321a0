"""How a model is trained. The defaults are plain Adam, with averaging and clipping added."""

import math
from dataclasses import dataclass
from typing import Literal

import torch

from diffpillars.errors import InputError, require_range


@dataclass(frozen=True)
class TrainConfig:
    steps: int
    batch_size: int
    """Over all processes, which take equal shares."""
    learning_rate: float
    betas: tuple[float, float] = (0.9, 0.999)
    weight_decay: float = 0.0
    warmup_steps: int = 0
    decay_share: float = 0.0
    """The last share of the run, over which the learning rate falls linearly to zero."""
    max_grad_norm: float = 1.0
    ema_decay: float = 0.999
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """auto is bf16 on a GPU or a CPU with bf16 instructions, and otherwise fp32."""
    edit_share: float = 0.0
    """How often the renderer must draw a sample's edit, where it has one, and not its input."""
    augment: bool = False
    """Jitter the inputs' blur, and the brightness and colour of inputs and targets alike."""
    seed: int = 0
    checkpoint_every: int = 1000
    """Steps between checkpoints. Each also logs pictures."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """muon takes over the weight matrices and filters, and leaves the rest to AdamW."""
    gain_jitter: float = 0.03
    """The standard deviation of `augment`'s brightness. That of each colour is a third of it."""

    def __post_init__(self) -> None:
        require_range(self, 1, math.inf, "steps", "batch_size", "checkpoint_every")
        require_range(self, 0, math.inf, "learning_rate", "weight_decay", "warmup_steps")
        require_range(self, 0, 2**63, "seed")
        require_range(self, 1e-9, math.inf, "max_grad_norm")
        require_range(self, 0, 1, "decay_share", "ema_decay", "edit_share", "gain_jitter")
        if not all(0 <= beta < 1 for beta in self.betas):
            raise InputError(f"betas must be in [0, 1), got {self.betas}")

    def learning_rate_at(self, step: int) -> float:
        warm = (step + 1) / max(self.warmup_steps, 1)
        cool = (1 - step / self.steps) / self.decay_share if self.decay_share else 1
        return self.learning_rate * min(warm, cool, 1)

    def uses_bf16(self, device: torch.device) -> bool:
        if self.precision == "auto":
            return device.type == "cuda" or torch.cpu._is_avx512_bf16_supported()
        return self.precision == "bf16"

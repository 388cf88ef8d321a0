"""A model's config with how it is trained. The defaults are plain Adam, averaged and clipped."""

import math
from dataclasses import dataclass
from typing import Any, Literal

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
    optimizer: Literal["adamw", "adam", "muon"] = "adamw"
    """adam adds the weight decay to the gradient. muon leaves all but the matrices to AdamW."""
    gain_jitter: float = 0.03
    """The standard deviation of `augment`'s brightness. That of each colour is a third of it."""
    flip: float = 0.0
    """How often an image and its scene are mirrored."""
    crop: float = 0.0
    """How often an image is cropped or padded, to 0.6 to 1.4 of its size."""
    drops: tuple[float, ...] = ()
    """The shares of the run at which the learning rate falls tenfold."""
    one_cycle: float = 0.0
    """Above 0, the rate rises from a tenth over this share of the run and then falls to zero, on
    half cosines, while the first beta dips by 0.1 and returns."""
    brightness: float = 0.0
    """Each image is multiplied by a factor that is uniform within this of 1."""

    def __post_init__(self) -> None:
        require_range(self, 1, math.inf, "steps", "batch_size", "checkpoint_every")
        require_range(self, 0, math.inf, "learning_rate", "weight_decay", "warmup_steps")
        require_range(self, 0, 2**63, "seed")
        require_range(self, 1e-9, math.inf, "max_grad_norm")
        require_range(self, 0, 1, "decay_share", "ema_decay", "edit_share", "gain_jitter")
        require_range(self, 0, 1, "flip", "crop", "brightness")
        require_range(self, 0, 0.99, "one_cycle")
        if not all(0 <= share <= 1 for share in self.drops):
            raise InputError(f"drops must be shares of the run, from 0 to 1, got {self.drops}")
        if not all(0 <= beta < 1 for beta in self.betas):
            raise InputError(f"betas must be in [0, 1), got {self.betas}")

    def learning_rate_at(self, step: int) -> float:
        warm = (step + 1) / max(self.warmup_steps, 1)
        cool = (1 - step / self.steps) / self.decay_share if self.decay_share else 1
        rate = self.learning_rate * min(warm, cool, 1)
        rate *= 0.1 ** sum(step / self.steps >= share for share in self.drops)
        if self.one_cycle:
            floor = 0.1 if step / self.steps < self.one_cycle else 0
            rate *= floor + (1 - floor) * self._cycle(step)
        return rate

    def betas_at(self, step: int) -> tuple[float, float]:
        dip = 0.1 * self._cycle(step) if self.one_cycle else 0
        return max(self.betas[0] - dip, 0.0), self.betas[1]

    def _cycle(self, step: int) -> float:
        """From 0 to 1 and back."""
        done, peak = step / self.steps, self.one_cycle
        return (1 - math.cos(math.pi * min(done / peak, (1 - done) / (1 - peak)))) / 2

    def uses_bf16(self, device: torch.device) -> bool:
        if self.precision == "auto":
            return device.type == "cuda" or torch.cpu._is_avx512_bf16_supported()
        return self.precision == "bf16"


@dataclass(frozen=True)
class Recipe:
    model: Any
    """The config of any model in `diffpillars.models.catalog`."""
    training: TrainConfig

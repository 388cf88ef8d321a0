"""A recipe: a model's config, and how the model is trained."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, Literal, Self, get_args, get_origin, get_type_hints

import msgspec
import torch

from diffpillars.errors import InputError, require_range
from diffpillars.models.protocols import HasRelease
from diffpillars.runtime.precision import has_fast_bf16


@dataclass(frozen=True)
class TrainConfig:
    """The optimiser, the learning rate's schedule and the augmentation."""

    steps: int = 1000
    batch_size: int = 8
    """The samples in a step, in total over all processes, which take equal shares."""
    learning_rate: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    weight_decay: float = 0.0
    warmup_steps: int = 0
    decay_share: float = 0.0
    """The last fraction of the steps, over which the learning rate falls linearly to zero."""
    max_grad_norm: float = 1.0
    ema_decay: float = 0.999
    """The decay of the weights' exponential moving average, which the weights file holds."""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """The networks' precision. auto is bf16 on a GPU or a CPU with bf16 instructions, else fp32."""
    edit_share: float = 0.0
    """The probability that a renderer learns to draw a sample's edit, and not its input."""
    augment: bool = False
    """Whether images are blurred a little at random, and jittered in brightness and colour."""
    seed: int = 0
    checkpoint_every: int = 1000
    """The number of steps between checkpoints. Each also logs a picture."""
    optimizer: Literal["adamw", "adam", "muon", "sgd"] = "adamw"
    """The optimiser. adam adds the weight decay to the gradient. muon updates matrices, and AdamW
    the rest. sgd takes the first beta as its momentum."""
    gain_jitter: float = 0.03
    """The standard deviation of `augment`'s brightness. That of each colour is a third of it."""
    flip: float = 0.0
    """The probability that an image and its labels are mirrored."""
    crop: float = 0.0
    """The probability that an image is cropped or padded, to 0.6 to 1.4 of its size."""
    drops: tuple[float, ...] = ()
    """Milestones, as fractions of the steps, at which the learning rate falls tenfold."""
    one_cycle: float = 0.0
    """Above 0, the rate rises from a tenth over this fraction of the steps and then falls to zero,
    on half cosines, while the first beta dips by 0.1 and returns."""
    brightness: float = 0.0
    """Each image is multiplied by a factor that is uniform within this of 1."""
    saturation: float = 0.0
    """Each pixel's difference from its own grey is multiplied by a factor within this of 1."""
    contrast: float = 0.0
    """Each pixel's difference from the mean grey is multiplied by a factor within this of 1."""
    repeat_threshold: float = 0.0
    """Images of a class that is in a smaller share f of the images are drawn √(this / f) times
    as often, as in LVIS's repeat factor sampling."""
    accumulate: int = 1
    """Each process takes its samples in this many parts, and adds up their gradients. That saves
    memory, and a step still has `batch_size` samples."""
    backbone_rate: float = 1.0
    """The backbone's learning rate, as a multiple of the rest's."""

    def __post_init__(self) -> None:
        require_range(self, 1, math.inf, "steps", "batch_size", "checkpoint_every", "accumulate")
        require_range(self, 0, math.inf, "backbone_rate")
        require_range(self, 0, math.inf, "learning_rate", "weight_decay", "warmup_steps")
        require_range(self, 0, 2**63, "seed")
        require_range(self, 1e-9, math.inf, "max_grad_norm")
        require_range(self, 0, 1, "decay_share", "ema_decay", "edit_share", "gain_jitter")
        require_range(self, 0, 1, "flip", "crop", "brightness", "saturation", "contrast")
        require_range(self, 0, 1, "repeat_threshold")
        require_range(self, 0, 0.99, "one_cycle")
        for name, kind in get_type_hints(TrainConfig).items():
            value = getattr(self, name)
            if get_origin(kind) is Literal and value not in get_args(kind):
                raise InputError(
                    f"{name} must be one of {', '.join(get_args(kind))}, got {value!r}"
                )
        if not all(0 <= share <= 1 for share in self.drops):
            raise InputError(f"drops must be shares of the run, from 0 to 1, got {self.drops}")
        if not all(0 <= beta < 1 for beta in self.betas):
            raise InputError(f"betas must be in [0, 1), got {self.betas}")

    def learning_rate_at(self, step: int) -> float:
        """The learning rate of a step, after the warm-up, the decay, the drops and the cycle."""
        warmup = (step + 1) / max(self.warmup_steps, 1)
        decay = (1 - step / self.steps) / self.decay_share if self.decay_share else 1
        rate = self.learning_rate * min(warmup, decay, 1)
        passed = [share for share in self.drops if step / self.steps >= share]
        rate *= 0.1 ** len(passed)
        if self.one_cycle:
            floor = 0.1 if step / self.steps < self.one_cycle else 0
            rate *= floor + (1 - floor) * self._cycle(step)
        return rate

    def betas_at(self, step: int) -> tuple[float, float]:
        """The betas of a step, of which the first dips with the one-cycle schedule."""
        dip = 0.1 * self._cycle(step) if self.one_cycle else 0
        return max(self.betas[0] - dip, 0.0), self.betas[1]

    def _cycle(self, step: int) -> float:
        """The height of the one-cycle schedule, which goes from 0 to 1 and back."""
        done = step / self.steps
        peak = self.one_cycle
        return (1 - math.cos(math.pi * min(done / peak, (1 - done) / (1 - peak)))) / 2

    def uses_bf16(self, device: torch.device) -> bool:
        return has_fast_bf16(device) if self.precision == "auto" else self.precision == "bf16"


@dataclass(frozen=True)
class Recipe:
    """A model's config and its training config, as a preset gives them."""

    model: Any
    """The model's options."""
    training: TrainConfig

    def override(self, changes: Mapping[str, Any]) -> Self:
        """A recipe with other values, named as in ``{"model.bca": True, "training.steps": 5}``."""
        return _overridden(self, changes, "")


def _overridden(config: Any, changes: Mapping[str, Any], prefix: str) -> Any:
    """The config with these changes. It is replaced once, so its fields are checked together."""
    changes = dict(changes)
    if "published" in changes and isinstance(config, HasRelease):
        published = _converted(changes.pop("published"), bool, f"{prefix}published")
        config = config.with_published(published)
    known = [field.name for field in fields(config)] if is_dataclass(config) else []
    values = {}
    for name in dict.fromkeys(path.partition(".")[0] for path in changes):
        if name not in known:
            raise InputError(
                f"there is no option {prefix}{name}: {prefix.rstrip('.') or 'a recipe'} has "
                f"{', '.join(known) or 'no fields'}"
            )
        value = changes.get(name, getattr(config, name))
        if name in changes and not is_dataclass(value):
            value = _converted(value, get_type_hints(type(config))[name], f"{prefix}{name}")
        inner = {
            path.removeprefix(f"{name}."): change
            for path, change in changes.items()
            if path.startswith(f"{name}.")
        }
        values[name] = _overridden(value, inner, f"{prefix}{name}.") if inner else value
    return replace(config, **values)


def _converted(value: Any, kind: Any, option: str) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise InputError(f"{option} cannot be {value!r}: {error}") from error

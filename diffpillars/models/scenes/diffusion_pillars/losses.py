"""The detection terms of equation 10, and the ramp of its image term."""

import math
from dataclasses import dataclass

from einops import rearrange
from torch import Tensor
from torch.nn import functional as F

from diffpillars.errors import require_range
from diffpillars.models.scenes.diffusion_pillars.layout import BOX_CHANNELS, as_logits
from diffpillars.nn.losses import sigmoid_focal_loss

RAMP_FACTOR = 1.3
RAMP_STAGES = 30


@dataclass(frozen=True)
class LossConfig:
    """The weight of each term."""

    layout: float = 1.0
    box: float = 2.0
    direction: float = 0.2
    """Applies to the sine heading only."""
    focal: float = 1.0
    lamps: float = 2.0
    """Applies where the model has lamps."""
    image: float = 0.1
    """At 0, the detector trains alone."""
    ramp: float = 0.3
    """The fraction of the steps over which the image loss's weight warms up exponentially."""
    box_beta: float = 1 / 9
    """The residual below which the box loss is quadratic."""

    def __post_init__(self) -> None:
        require_range(
            self, 0, math.inf, "layout", "box", "direction", "focal", "lamps", "image", "box_beta"
        )
        require_range(self, 0, 1, "ramp")

    def weights(self, progress: float) -> dict[str, float]:
        """The weights when this share of the run is done."""
        ramped = min(progress / self.ramp, 1) if self.ramp else 1
        stage = math.floor(RAMP_STAGES * ramped + 1e-9)
        return {
            "layout": self.layout,
            "box": self.box,
            "direction": self.direction,
            "focal": self.focal,
            "lamps": self.lamps,
            "image": self.image * RAMP_FACTOR ** (stage - RAMP_STAGES),
        }


def detection_losses(
    predicted: Tensor, true: Tensor, direction_bit: bool, beta: float = 1 / 9
) -> dict[str, Tensor]:
    """The terms of equations 11 and 12, each divided by the number of positive cells."""
    predicted = rearrange(predicted, "b c y x -> (b y x) c")
    true = rearrange(true, "b c y x -> (b y x) c")
    classes = true[:, :-BOX_CHANNELS]
    positive = classes.sum(dim=1)
    count = positive.sum().clamp(min=1)
    box = slice(-BOX_CHANNELS, -1 if direction_bit else None)
    errors = F.smooth_l1_loss(predicted[:, box], true[:, box], beta=beta, reduction="none")
    logits = as_logits(predicted)
    focal = sigmoid_focal_loss(logits[:, :-BOX_CHANNELS], classes, 0.25, 2, reduction="sum")
    losses = {"box": (errors.sum(dim=1) * positive).sum() / count, "focal": focal / count}
    if direction_bit:
        wrong = F.binary_cross_entropy_with_logits(logits[:, -1], true[:, -1], reduction="none")
        losses["direction"] = (wrong * positive).sum() / count
    return losses

"""GUPNet's hierarchical task learning, which weighs the loss terms as training goes on."""

import torch
from torch import Tensor, nn

from diffpillars.runtime.constants import constant

PREREQUISITES = {  # each loss term, and those that must level off before it is learned
    "heatmap": (),
    "offset_2d": (),
    "size_2d": (),
    "offset_3d": ("offset_2d", "size_2d"),
    "size_3d": ("offset_2d", "size_2d"),
    "heading": ("offset_2d", "size_2d"),
    "depth": ("offset_2d", "size_2d", "size_3d"),
}
WINDOW = 5  # periods


class TaskWeights(nn.Module):
    """The tasks' weights, each of which rises sooner as its prerequisites' losses level off.

    A run of any length is cut into `periods`, which stand for GUPNet's 140 epochs.
    """

    history: Tensor  # the first step's losses, then each period's means
    steps: Tensor  # taken in each period

    def __init__(self, periods: int) -> None:
        super().__init__()
        self.register_buffer("history", torch.zeros(periods + 1, len(PREREQUISITES)))
        self.register_buffer("steps", torch.zeros(periods, dtype=torch.int64))

    def period(self, progress: float) -> int:
        return min(int(progress * len(self.steps) + 1e-9), len(self.steps) - 1)

    @torch.no_grad()
    def forward(self, losses: Tensor, progress: float) -> Tensor:
        """Records a step's `losses`, in the order of `PREREQUISITES`. Returns their weights."""
        periods = len(self.steps)
        period = self.period(progress)
        if self.training:
            losses = losses.nan_to_num(0, 0, 0).clamp(-6e4, 6e4)  # weights files are float16
            self.steps[period] += 1
            mean = self.history[period + 1].lerp(losses, 1 / self.steps[period])
            first = period + 1 if progress > 0 else 0
            self.history[first:] = mean  # the later rows too, since short runs skip some periods

        needs = tuple(
            tuple(name in each for name in PREREQUISITES) for each in PREREQUISITES.values()
        )
        needed = constant(needs, losses.device, torch.bool)
        if period <= WINDOW:
            return (~needed.any(dim=1)).float()
        falling = self._fall(period) / self._fall(WINDOW).clamp(min=1e-12)
        readiness = (1 - falling).clamp(0, 1).where(needed, 1).prod(dim=1)
        return ((period - WINDOW) / (periods - WINDOW)) ** (1 - readiness)

    def _fall(self, period: int) -> Tensor:
        """How fast each loss fell over the `WINDOW` periods before this one."""
        window = self.history[period - WINDOW : period]
        return (window[:-2] - window[2:]).mean(dim=0)

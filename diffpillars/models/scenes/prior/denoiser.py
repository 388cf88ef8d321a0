"""The denoiser of a row of slots, some of whose values may be given."""

from collections.abc import Callable

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from diffpillars.diffusion.denoiser import Denoiser, DenoiserOutput, schedule_at
from diffpillars.diffusion.schedule import T
from diffpillars.models.scenes.prior.coding import GEOMETRY, LIMIT, PLACE, PRESENCE, SIZE
from diffpillars.models.scenes.prior.config import ScenePriorConfig
from diffpillars.runtime.constants import constant

FLAGS = 2  # whether a slot's presence is given, and whether its object is
GAP_STEPS = -4.0, -2.0, 0.0, 2.0  # the gaps, in units of the noise, at which closeness rises
INITIAL_RADIUS = 0.62, 0.17  # an object's room, and its growth with size, as CLEVR's are coded


def make_condition(slots: Tensor, kept: Tensor, knows_count: Tensor) -> Tensor:
    """The given values, and then a mask of them, along the channels.

    Args:
        slots: ``[B, C, 1, 1 + N]``.
        kept: ``[B]``: how many of the first objects are given.
        knows_count: ``[B]``: whether every slot's presence is given too.
    """
    index = torch.arange(slots.shape[3], device=slots.device)
    is_presence = torch.arange(slots.shape[1], device=slots.device)[:, None, None] < PRESENCE.stop
    mask = (index <= kept.view(-1, 1, 1, 1)) | (is_presence & knows_count.view(-1, 1, 1, 1))
    mask = mask & (index > 0)
    return torch.cat([slots * mask, mask], dim=1)


class PairLayer(nn.Module):
    """Sums messages and pushes from every other slot, which depend on both slots and their gap.

    Attention compares features by products, from which a small network learns distances slowly.
    The gap is measured in units of the noise, since a collision then looks alike at every step.
    """

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.own = nn.Linear(inputs, width)
        self.other = nn.Linear(inputs, width, bias=False)
        self.offset = nn.Linear(5 + len(GAP_STEPS), width, bias=False)
        self.mix = nn.Linear(width, width)
        self.push = nn.Linear(width, 1)
        self.radius = nn.Parameter(torch.tensor(INITIAL_RADIUS))
        for parameter in self.push.parameters():
            nn.init.zeros_(parameter)

    def forward(self, features: Tensor, slots: Tensor, alpha_bar: Tensor) -> tuple[Tensor, Tensor]:
        """Messages ``[B, N, width]`` and pushes ``[B, N, 2]``, for noisy slots ``[B, N, C]``.

        `features` is ``[B, N, inputs]``, and `alpha_bar` is ``[B, 1, 1, 1]``.
        """
        offsets = slots[:, :, None, PLACE] - slots[:, None, :, PLACE]
        distances = (offsets.square().sum(-1, keepdim=True) + 1e-4).sqrt()
        directions = offsets / distances
        sigma = (1 - alpha_bar).sqrt()
        sizes = slots[:, :, None, SIZE].mean(dim=-1, keepdim=True)
        radii = self.radius[0] * alpha_bar.sqrt() + self.radius[1] * sizes
        gaps = (distances - radii - radii.transpose(1, 2)) / sigma
        closeness = 4 * (constant(GAP_STEPS, gaps.device) - gaps).sigmoid()
        geometry = torch.cat([offsets / 2, directions, distances - 2, closeness], dim=-1)
        pairs = self.own(features)[:, :, None] + self.other(features)[:, None]
        messages = F.silu(self.mix(F.silu(pairs + self.offset(geometry))))
        pushes = (self.push(messages) * directions).sum(dim=2) * sigma[:, 0]
        return messages.sum(dim=2) - messages.diagonal(dim1=1, dim2=2).mT, pushes


class SlotDenoiser(Denoiser):
    """A denoiser of slots. The values that `make_condition` gives replace its input and output."""

    def __init__(self, config: ScenePriorConfig, channels: int) -> None:
        conditions = FLAGS + 1 + config.slots + config.pair_width
        super().__init__(config.diffusion, channels, conditions, LIMIT)
        self.pairs = PairLayer(GEOMETRY.stop + len(config.classes) + FLAGS + 3, config.pair_width)
        self.compared = GEOMETRY.stop + len(config.classes)  # the channels up to the heading

    def forward(
        self, x_t: Tensor, t: Tensor, condition: Tensor, unet: Callable[..., Tensor] | None = None
    ) -> DenoiserOutput:
        given, mask = condition.float().chunk(2, dim=1)
        alpha_bar = schedule_at(t)[0].float()
        x_t = (self.config.scale * alpha_bar.sqrt() * given).where(mask > 0, x_t)
        slots = rearrange(x_t, "b c 1 n -> b n c")
        flags = rearrange(mask[:, :FLAGS], "b c 1 n -> b n c")
        index = torch.eye(slots.shape[1], device=slots.device).expand(len(slots), -1, -1)
        time = (t / T).view(-1, 1, 1).expand(-1, slots.shape[1], 1)
        features = [slots[..., : self.compared], flags, index[..., :1], 4 * time - 2, time.log()]
        messages, pushes = self.pairs(torch.cat(features, dim=-1), slots, alpha_bar)
        context = rearrange(torch.cat([flags, index, messages], dim=-1), "b n c -> b c 1 n")
        clean, extra = super().forward(x_t, t, context, unet)
        pushes = F.pad(pushes, (PLACE.start, self.channels - PLACE.stop))
        clean = clean + rearrange(pushes * (1 - index[..., :1]), "b n c -> b c 1 n")
        return DenoiserOutput(given.where(mask > 0, clean), extra)

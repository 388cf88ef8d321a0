"""The denoiser of a row of slots, some of whose values may be given."""

from collections.abc import Callable

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from diffpillars.diffusion.denoiser import Denoiser, DenoiserOutput
from diffpillars.diffusion.schedule import T
from diffpillars.models.scene_prior.coding import GEOMETRY, LIMIT, PLACE, PRESENCE
from diffpillars.models.scene_prior.config import ScenePriorConfig

FLAGS = 2  # whether a slot's presence is given, and whether its object is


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
    """Sums a message from every other slot, which depends on both slots and on their offset.

    Attention compares features by products, from which a small network learns distances slowly.
    """

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.own, self.other = nn.Linear(inputs, width), nn.Linear(inputs, width, bias=False)
        self.offset, self.mix = nn.Linear(5, width, bias=False), nn.Linear(width, width)

    def forward(self, features: Tensor, places: Tensor) -> Tensor:
        """``[B, N, width]``, from features ``[B, N, inputs]`` and places ``[B, N, 2]``."""
        offsets = places[:, :, None] - places[:, None]
        distances = (offsets.square().sum(-1, keepdim=True) + 1e-4).sqrt()
        offsets = torch.cat([offsets, offsets / distances, 2 * distances - 3], dim=-1)
        pairs = self.own(features)[:, :, None] + self.other(features)[:, None]
        messages = F.silu(self.mix(F.silu(pairs + self.offset(offsets))))
        return messages.sum(dim=2) - messages.diagonal(dim1=1, dim2=2).mT


class SlotDenoiser(Denoiser):
    """Its condition comes from `make_condition`. Given values replace both input and output."""

    def __init__(self, config: ScenePriorConfig, channels: int) -> None:
        conditions = FLAGS + 1 + config.slots + config.pair_width
        super().__init__(config.diffusion, channels, conditions, LIMIT)
        self.pairs = PairLayer(GEOMETRY.stop + len(config.classes) + FLAGS + 3, config.pair_width)
        self.compared = GEOMETRY.stop + len(config.classes)  # the channels up to the heading

    def forward(
        self, x_t: Tensor, t: Tensor, condition: Tensor, unet: Callable[..., Tensor] | None = None
    ) -> DenoiserOutput:
        given, mask = condition.float().chunk(2, dim=1)
        x_t = (self.config.scale * given).where(mask > 0, x_t)
        slots, flags = (rearrange(x, "b c 1 n -> b n c") for x in (x_t, mask[:, :FLAGS]))
        index = torch.eye(slots.shape[1], device=slots.device).expand(len(slots), -1, -1)
        time = (t / T).view(-1, 1, 1).expand(-1, slots.shape[1], 1)
        features = [slots[..., : self.compared], flags, index[..., :1], 4 * time - 2, time.log()]
        messages = self.pairs(torch.cat(features, dim=-1), slots[..., PLACE])
        context = rearrange(torch.cat([flags, index, messages], dim=-1), "b n c -> b c 1 n")
        clean, extra = super().forward(x_t, t, context, unet)
        return DenoiserOutput(given.where(mask > 0, clean), extra)

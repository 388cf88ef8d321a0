"""Volume rendering: sums of fields, the weights of a ray's samples, and rays through boxes."""

import torch
from torch import Tensor


def compose(densities: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
    """Sums N fields' densities ``[B, N, P]``, and weighs features ``[B, N, P, C]`` by them."""
    total = densities.sum(dim=1)
    shares = densities / torch.where(total > 0, total, 1)[:, None]
    return total, (shares[..., None] * features).sum(dim=1)


def ray_weights(thickness: Tensor) -> Tensor:
    """Each sample's share α·Π(1 − α) of a pixel, given density × step length ``[..., S]``."""
    before = torch.nn.functional.pad(thickness[..., :-1], (1, 0)).cumsum(dim=-1)
    return -torch.expm1(-thickness) * torch.exp(-before)


def box_crossings(origins: Tensor, directions: Tensor, bound: float) -> tuple[Tensor, Tensor]:
    """Where rays ``[..., 3]`` enter the cube ±`bound`, and for how long. A miss has length 0."""
    inverse = 1 / torch.where(directions == 0, 1e-12, directions)
    middle = -origins * inverse
    reach = bound * inverse.abs()
    near = (middle - reach).amax(dim=-1).clamp(min=0)
    return near, ((middle + reach).amin(dim=-1) - near).clamp(min=0)


def strata(shape: tuple[int, ...], jitter: bool, device: torch.device) -> Tensor:
    """A number in each of `shape[-1]` equal parts of [0, 1]: a random one, or else its middle."""
    within = torch.rand(shape, device=device) if jitter else torch.full(shape, 0.5, device=device)
    return (torch.arange(shape[-1], device=device) + within) / shape[-1]

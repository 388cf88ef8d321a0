"""The cosine noise schedule, and the forward process's posterior."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

T = 1000


def cosine_alpha_bars(timesteps: int = T, s: float = 0.008) -> Tensor:
    """ᾱ_t for t = 0..T in float64, with ᾱ_0 = 1 (13)."""
    t = torch.arange(timesteps + 1, dtype=torch.float64, device="cpu")
    f = torch.cos((t / timesteps + s) / (1 + s) * math.pi / 2) ** 2
    betas = (1 - f[1:] / f[:-1]).clamp(max=0.999)
    return torch.cat([f.new_ones(1), (1 - betas).cumprod(0)])


def draw_timesteps(count: int, power: float, device: torch.device) -> Tensor:
    """Timesteps from 1 to T for training. They are uniform if `power` is 1, and higher above."""
    uniform = torch.randint(1, T + 1, (count,), device=device)
    below_top = T * (1 - uniform / T) ** power
    return T - below_top.round().long()


def diffuse(x_0: Tensor, noise: Tensor, alpha_bar: Tensor) -> Tensor:
    """The noisy state x_t of clean data x_0 (2)."""
    return alpha_bar.sqrt().to(x_0.dtype) * x_0 + (1 - alpha_bar).sqrt().to(x_0.dtype) * noise


class Posterior(NamedTuple):
    """q(x_s | x_t, x_0) for s < t has the mean of_x_t·x_t + of_x_0·x_0 (5, 6)."""

    of_x_t: Tensor
    of_x_0: Tensor
    sigma: Tensor


def posterior(alpha_bar_t: Tensor, alpha_bar_s: Tensor) -> Posterior:
    """The coefficients of q(x_s | x_t, x_0), given ᾱ at both timesteps."""
    alpha = alpha_bar_t / alpha_bar_s
    remaining = (1 - alpha_bar_s) / (1 - alpha_bar_t)
    return Posterior(
        (alpha.sqrt() * remaining).float(),
        (alpha_bar_s.sqrt() * (1 - alpha) / (1 - alpha_bar_t)).float(),
        ((1 - alpha) * remaining).sqrt().float(),
    )

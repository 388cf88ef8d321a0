"""Samplers, as functions of a denoiser, a source of noise and the timesteps to visit."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor

from diffpillars.diffusion.schedule import T, diffuse, posterior
from diffpillars.errors import InputError
from diffpillars.runtime.devices import upload

Denoise = Callable[[Tensor, int], Tensor]  # x_t and t to an estimate of x_0
Noise = Callable[[], Tensor]
Sampler = Literal["ddim", "ancestral"]


def timesteps(steps: int) -> list[int]:
    """The timesteps from T down to 0, in `steps` even strides."""
    if not 1 <= steps <= T:
        raise InputError(f"steps must be between 1 and {T}, got {steps}")
    return [round(T * i / steps) for i in range(steps, -1, -1)]


def seeded_noise(seeds: Sequence[int], shape: Sequence[int], device: torch.device) -> Noise:
    """A source of noise with a CPU generator for each sample, so no batch or device changes it."""
    generators = [torch.Generator().manual_seed(seed % 2**64) for seed in seeds]
    return lambda: upload(
        torch.stack([torch.randn(*shape, generator=g) for g in generators]), device
    )


def ancestral(denoise: Denoise, noise: Noise, times: Sequence[int], alpha_bars: Tensor) -> Tensor:
    """Draws each state from the posterior (9). With every timestep, this is DDPM's sampler."""
    x = noise()
    for t, s in pairwise(times):
        step = posterior(alpha_bars[t], alpha_bars[s])
        x = step.of_x_t * x + step.of_x_0 * denoise(x, t) + step.sigma * noise()
    return x


def ddim(denoise: Denoise, noise: Noise, times: Sequence[int], alpha_bars: Tensor) -> Tensor:
    """Song et al.'s deterministic sampler: each step keeps the noise that it infers (8)."""
    x = noise()
    for t, s in pairwise(times):
        x_0 = denoise(x, t)
        epsilon = (x - alpha_bars[t].sqrt() * x_0) / (1 - alpha_bars[t]).sqrt()
        x = diffuse(x_0, epsilon, alpha_bars[s])
    return x


SAMPLERS = {"ddim": ddim, "ancestral": ancestral}

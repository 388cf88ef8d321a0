"""A conditional diffusion model around a UNet."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor, nn

from diffpillars.diffusion.samplers import SAMPLERS, Sampler, seeded_noise, timesteps
from diffpillars.diffusion.schedule import T, cosine_alpha_bars, diffuse, draw_timesteps, posterior
from diffpillars.errors import InputError, require_range
from diffpillars.nn.unet import UNet, UNetConfig
from diffpillars.runtime.constants import cached_tensors
from diffpillars.runtime.graphs import cuda_graphed
from diffpillars.runtime.precision import autocast_dtype

GRAPH_STEPS = 8  # from this many sampling steps, a GPU replays the UNet; recording takes two calls
MIN_SIGMA = 0.1  # below this noise level, the weight of the velocity's loss stops growing


@dataclass(frozen=True)
class DiffusionConfig:
    """The network, the parametrisation and the sampler of a diffusion model."""

    unet: UNetConfig
    scale: float = 0.1
    """Data is scaled by this before noise is added. At 1, a sparse map shows through the noise."""
    output: Literal["x0", "mean", "v"] = "x0"
    """What the network outputs and the loss compares: the clean data, the posterior mean, or
    Salimans and Ho's velocity, which suits data that the condition does not determine. A loss on
    the mean gives nearly all its weight to timesteps with little noise."""
    sampler: Sampler = "ddim"
    steps: int = 4
    timestep_power: float = 1.0
    """Training draws the timestep T·(1 − u^power), for a uniform u. Above 1, it favours heavy
    noise, where the data is hidden and the network must read its condition."""

    def __post_init__(self) -> None:
        require_range(self, 1e-4, 1e4, "scale")
        require_range(self, 1, T, "steps")
        require_range(self, 1, 100, "timestep_power")

    def trained_like(self, other: Self) -> Self:
        """This config with the other's output and timesteps."""
        return replace(self, output=other.output, timestep_power=other.timestep_power)


class DenoiserOutput(NamedTuple):
    clean: Tensor  # the diffused channels, in the data's own units
    extra: Tensor  # channels that are predicted, but never diffused


class Denoiser(nn.Module):
    """Diffuses `channels` whose values lie within ±`limit`, given `conditions` more as input."""

    def __init__(
        self, config: DiffusionConfig, channels: int, conditions: int, limit: float, extra: int = 0
    ) -> None:
        super().__init__()
        self.config = config
        self.channels = channels
        self.limit = limit
        self.unet = UNet(channels + conditions, channels + extra, config.unet)

    def forward(
        self, x_t: Tensor, t: Tensor, condition: Tensor, unet: Callable[..., Tensor] | None = None
    ) -> DenoiserOutput:
        """Estimates the clean data from x_t at timesteps ``[B]``. `unet` may replace the UNet."""
        network = self.unet if unet is None else unet
        out = network(x_t, t, _in_autocast_dtype(condition))
        clean = out[:, : self.channels]
        extra = out[:, self.channels :]
        if self.config.output == "mean":
            _, of_x_0 = schedule_at(t)
            # The mean is of_x_t·x_t plus the output. Copying x_t through the network instead would
            # lose x_0, whose share is about 0.003, to bfloat16's rounding.
            clean = clean / (of_x_0 * self.config.scale)
        elif self.config.output == "v":
            alpha_bar, _ = schedule_at(t)
            clean = diffuse(x_t, -clean, alpha_bar) / self.config.scale
        return DenoiserOutput(clean, extra)

    def denoising_loss(
        self, clean: Tensor, condition: Tensor, weights: Tensor | None = None
    ) -> tuple[DenoiserOutput, Tensor]:
        """Noises `clean` to a random timestep. Returns the model's estimate and its MSE.

        `weights` multiply the squared errors.
        """
        t = draw_timesteps(len(clean), self.config.timestep_power, clean.device)
        alpha_bar, of_x_0 = schedule_at(t)
        x_t = diffuse(self.config.scale * clean, torch.randn_like(clean), alpha_bar)
        estimate = self(x_t, t, condition)
        error = estimate.clean - clean
        if self.config.output == "mean":
            error = error * of_x_0 * self.config.scale
        elif self.config.output == "v":
            error = error * self.config.scale / (1 - alpha_bar).sqrt().clamp(min=MIN_SIGMA).float()
        squared = error.square()
        if weights is not None:
            squared = weights * squared
        return estimate, squared.mean()

    def sample(
        self, condition: Tensor, seeds: Sequence[int], steps: int | None, sampler: Sampler | None
    ) -> DenoiserOutput:
        """Draws a sample for each seed. `steps` and `sampler` default to the config's."""
        sampler = sampler or self.config.sampler
        if sampler not in SAMPLERS:
            raise InputError(f"sampler must be {' or '.join(SAMPLERS)}, got {sampler!r}")
        times = timesteps(self.config.steps if steps is None else steps)
        extra = condition.new_empty(0)
        condition = _in_autocast_dtype(condition)
        replays = condition.is_cuda and len(times) > GRAPH_STEPS and not torch.is_grad_enabled()
        unet = cuda_graphed(self.unet) if replays else self.unet

        def denoise(x_t: Tensor, t: int) -> Tensor:
            nonlocal extra
            timestep = x_t.new_full((len(x_t),), t, dtype=torch.int64)
            clean, extra = self(x_t, timestep, condition, unet)
            return clean.clamp(-self.limit, self.limit) * self.config.scale

        noise = seeded_noise(seeds, (self.channels, *condition.shape[2:]), condition.device)
        alpha_bars, _ = _schedule(torch.device("cpu"))
        x_0 = SAMPLERS[sampler](denoise, noise, times, alpha_bars)
        return DenoiserOutput(x_0 / self.config.scale, extra)


def _in_autocast_dtype(condition: Tensor) -> Tensor:
    """The condition in autocast's dtype, as the first layer would cast it after concatenation."""
    dtype = autocast_dtype(condition.device)
    return condition if dtype == torch.float32 else condition.to(dtype)


@cached_tensors
def _schedule(device: torch.device) -> tuple[Tensor, Tensor]:
    alpha_bars = cosine_alpha_bars()
    return alpha_bars.to(device), posterior(alpha_bars, alpha_bars.roll(1)).of_x_0.to(device)


def schedule_at(t: Tensor) -> tuple[Tensor, Tensor]:
    """ᾱ_t, and the share of x_0 in the mean of x_(t-1), each ``[B, 1, 1, 1]``."""
    alpha_bars, of_x_0 = _schedule(t.device)
    return alpha_bars[t].view(-1, 1, 1, 1), of_x_0[t].view(-1, 1, 1, 1)

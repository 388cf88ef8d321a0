import math

import pytest
import torch
from torch.testing import assert_close

from diffpillars.diffusion.denoiser import Denoiser, DiffusionConfig
from diffpillars.diffusion.samplers import SAMPLERS, seeded_noise, timesteps
from diffpillars.diffusion.schedule import cosine_alpha_bars, draw_timesteps, posterior
from diffpillars.nn.unet import UNet, UNetConfig

ALPHA_BARS = cosine_alpha_bars()
CPU = torch.device("cpu")


def test_the_schedule_is_equation_13():
    def f(t):
        return math.cos((t / 1000 + 0.008) / 1.008 * math.pi / 2) ** 2

    assert ALPHA_BARS[[0, 1, 500, 999]].tolist() == pytest.approx(
        [f(t) / f(0) for t in (0, 1, 500, 999)]
    )
    assert ALPHA_BARS[1000] / ALPHA_BARS[999] == pytest.approx(0.001)


def test_the_posterior_mean_is_also_equation_7():
    x_0, noise, bar, alpha = 0.3, -1.2, ALPHA_BARS[400], ALPHA_BARS[400] / ALPHA_BARS[399]
    x_t = bar.sqrt() * x_0 + (1 - bar).sqrt() * noise
    step = posterior(bar, ALPHA_BARS[399])
    want = (x_t - (1 - alpha) / (1 - bar).sqrt() * noise) / alpha.sqrt()
    assert float(step.of_x_t * x_t + step.of_x_0 * x_0) == pytest.approx(float(want))


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_the_ideal_denoiser_of_a_gaussian_samples_that_gaussian(sampler):
    mean, variance = 0.7, 0.25

    def denoise(x, t):
        bar = ALPHA_BARS[t]
        return mean + bar.sqrt() * variance / (bar * variance + 1 - bar) * (x - bar.sqrt() * mean)

    x = SAMPLERS[sampler](denoise, seeded_noise([0], (20000,), CPU), timesteps(1000), ALPHA_BARS)
    assert (float(x.mean()), float(x.var())) == pytest.approx((mean, variance), abs=0.01)


@pytest.mark.parametrize("steps", [1, 7, 999, 1000])
def test_timesteps_fall_from_T_to_zero(steps):
    times = timesteps(steps)
    assert (times[0], times[-1], len(set(times))) == (1000, 0, steps + 1)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_sample_does_not_depend_on_its_batch(sampler):
    model = Denoiser(DiffusionConfig(UNetConfig((8, 8), 1)), 2, 3, limit=1, extra=1)
    condition = torch.randn(3, 3, 6, 5)
    together = model.sample(condition, [4, 5, 6], 3, sampler)
    assert_close([t[1:2] for t in together], list(model.sample(condition[1:2], [5], 3, sampler)))
    assert not torch.allclose(
        together.clean[1:2], model.sample(condition[1:2], [9], 3, sampler).clean
    )


def test_the_true_velocity_gives_back_the_data(monkeypatch):
    model = Denoiser(DiffusionConfig(UNetConfig((8,), 1), 0.5, "v"), 2, 1, limit=9)
    clean = torch.randn(16, 2, 3, 3)

    def true_velocity(x, t, condition):
        bar = ALPHA_BARS[t][:, None, None, None]
        noise = (x - bar.sqrt() * 0.5 * clean) / (1 - bar).sqrt()
        return (bar.sqrt() * noise - (1 - bar).sqrt() * 0.5 * clean).float()

    monkeypatch.setattr(model.unet, "forward", true_velocity)
    estimate, loss = model.denoising_loss(clean, torch.zeros(16, 1, 3, 3))
    assert loss < 1e-8
    assert_close(estimate.clean, clean)


def test_a_unet_of_one_level_and_kernel_1_ignores_the_order_of_its_cells():
    unet = UNet(3, 2, UNetConfig((16,), 1, kernel=1))
    x, t, order = torch.randn(2, 3, 1, 7), torch.tensor([5, 500]), torch.arange(7).roll(3)
    shuffled = unet(x[:, :2, :, order], t, x[:, 2:, :, order])
    assert_close(shuffled, unet(x[:, :2], t, x[:, 2:])[..., order])


def test_the_true_mean_gives_back_the_data_even_in_bfloat16(monkeypatch):
    model = Denoiser(DiffusionConfig(UNetConfig((8,), 1), 0.5, "mean"), 2, 1, limit=9)
    clean = torch.randn(4, 2, 3, 3)

    def true_mean(x, t, condition):
        step = posterior(*(ALPHA_BARS[s][:, None, None, None] for s in (t, t - 1)))
        return (step.of_x_0 * 0.5 * clean).bfloat16().float()

    monkeypatch.setattr(model.unet, "forward", true_mean)
    estimate, loss = model.denoising_loss(clean, torch.zeros(4, 1, 3, 3))
    assert loss < 1e-8
    assert_close(estimate.clean, clean, rtol=2**-8, atol=0)


@pytest.mark.parametrize("power", [1, 2, 4])
def test_timesteps_are_drawn_by_their_power_law(power):
    torch.manual_seed(0)
    t = draw_timesteps(100_000, power, CPU)
    assert 1 <= t.min() <= 4
    assert t.max() == 1000
    for share in (0.1, 0.5, 0.9):
        drawn = (t > 1000 * (1 - share)).float().mean()
        assert drawn == pytest.approx(share ** (1 / power), abs=0.01)


def test_uniform_timesteps_are_those_that_released_runs_drew():
    torch.manual_seed(0)
    want = torch.randint(1, 1001, (20_000,))
    torch.manual_seed(0)
    assert torch.equal(draw_timesteps(20_000, 1.0, CPU), want)


@pytest.mark.parametrize(("output", "share"), [("x0", 0.05), ("mean", 0.965)])
def test_a_loss_on_the_mean_weighs_little_but_the_first_50_timesteps(output, share, monkeypatch):
    model = Denoiser(DiffusionConfig(UNetConfig((8,), 1), 1.0, output), 1, 1, limit=9)
    monkeypatch.setattr(model.unet, "forward", lambda x, t, condition: torch.zeros_like(x))
    every = torch.arange(1, 1001)
    monkeypatch.setattr("diffpillars.diffusion.denoiser.draw_timesteps", lambda *_: every)
    clean = torch.ones(1000, 1, 1, 1)
    _, whole = model.denoising_loss(clean, clean)
    _, first = model.denoising_loss(clean, clean, (every <= 50).view_as(clean))
    assert first / whole == pytest.approx(share, abs=0.005)

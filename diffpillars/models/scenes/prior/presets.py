"""The recipe of the bundled prior."""

from diffpillars.diffusion.denoiser import DiffusionConfig
from diffpillars.models.recipe import Recipe, TrainConfig
from diffpillars.models.scenes.prior.config import ScenePriorConfig
from diffpillars.nn.unet import UNetConfig


def clevr_prior() -> Recipe:
    """The bundled scene prior, which draws new scenes for the bundled model to render."""
    unet = UNetConfig((96,), blocks=1, heads=3, kernel=1)
    diffusion = DiffusionConfig(unet, scale=1.0, output="v", sampler="ancestral", steps=100)
    training = TrainConfig(
        steps=7000,
        batch_size=128,
        learning_rate=3e-3,
        betas=(0.9, 0.99),
        weight_decay=0.02,
        warmup_steps=100,
        decay_share=0.7,
        ema_decay=0.998,
        optimizer="muon",
    )
    return Recipe(ScenePriorConfig(diffusion), training)


PRESETS = {"clevr-prior": clevr_prior}

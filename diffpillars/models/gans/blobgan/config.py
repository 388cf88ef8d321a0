"""BlobGAN's options and presets."""

import math
from dataclasses import dataclass, replace

from diffpillars.errors import InputError, require_range
from diffpillars.models.gans.base import GAN_TRAINING, SMALL_TRAINING, GanConfig
from diffpillars.models.recipe import Recipe


@dataclass(frozen=True, kw_only=True)
class BlobGanConfig(GanConfig):
    """The options of BlobGAN. The defaults are those of the release at 256 pixels."""

    discriminator_widths: tuple[int, ...] = (128, 256, 512, 512, 512, 512, 512)
    discriminator_rate: float = 16 / 17
    r1_weight: float = 50.0
    strided_discriminator: bool = False
    """Whether GIRAFFE's cheaper discriminator takes the place of StyleGAN2's."""
    fewest_blobs: int = 3
    """A sample has from this many blobs to `slots`. In training it has a real image's count."""
    noise: int = 512
    layout_layers: int = 8
    layout_width: int = 1024
    layout_rate: float = 0.01
    """A factor on the layout network's learning rate."""
    structure: int = 768
    style: int = 512
    widths: tuple[int, ...] = (768, 768, 768, 384, 192)
    """The generator's channels at its first size, and after each doubling."""
    learned_input: bool = False
    """Whether a coarse learned map is added to the background's structure. Without one, a shallow
    generator cannot tell where a pixel is, and draws a flat backdrop."""
    variance: float = 0.02
    """The variance of a round blob, in squared widths of the image."""
    size_offset: float = 0.0
    """An offset on each blob's size, which is the logit of the opacity at its centre."""
    jitter: tuple[float, float, float] = (0.04, 0.5, 0.1)
    """The most that training adds to a blob's centre, its size and its angle."""
    encoder_widths: tuple[int, ...] = (128, 256, 512, 512, 512, 512, 512)
    inverts: bool = False
    """Whether the run trains the inversion encoder, with the generator frozen, and not the GAN."""
    lpips: bool = True
    """Whether the encoder's losses include LPIPS, whose VGG-16 is downloaded."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, 0, self.slots, "fewest_blobs")
        require_range(self, 1, math.inf, "noise", "layout_layers", "layout_width")
        require_range(self, 1, math.inf, "structure", "style")
        require_range(self, 1e-6, math.inf, "layout_rate", "variance")
        if not all(0 <= reach < math.inf for reach in self.jitter):
            raise InputError(f"jitter must be finite and at least 0, got {self.jitter}")
        self.check_halvings("widths", len(self.widths) - 1)
        self.check_halvings("encoder_widths", len(self.encoder_widths) - 1)
        stages = len(self.discriminator_widths)
        halvings = stages if self.strided_discriminator else stages - 1
        self.check_halvings("discriminator_widths", halvings)


def _published() -> Recipe:
    """BlobGAN at its published size."""
    training = replace(
        GAN_TRAINING, steps=1_500_000, batch_size=24, learning_rate=2e-3, ema_decay=0.9978, flip=0.5
    )
    return Recipe(BlobGanConfig(), training)


def _published_encoder() -> Recipe:
    """The inversion encoder of blobgan-paper. Give that run's weights as --init."""
    changes = {"training.steps": 100_000, "training.batch_size": 16}
    return _published().override(changes | {"model.inverts": True, "training.betas": (0.9, 0.999)})


def _small() -> Recipe:
    """BlobGAN for a CPU, on generated CLEVR at 48 x 32."""
    model = BlobGanConfig(
        image_size=(48, 32),
        discriminator_widths=(32, 48, 64),
        discriminator_rate=0.1,
        strided_discriminator=True,
        r1_weight=0.05,
        r1_share=0.25,
        noise=64,
        layout_layers=3,
        layout_width=128,
        layout_rate=0.1,
        structure=16,
        style=16,
        widths=(16, 16),
        learned_input=True,
        variance=0.001,
        size_offset=2.5,
        jitter=(0.01, 0.5, 0.1),
        encoder_widths=(8, 16, 32),
        lpips=False,
    )
    return Recipe(model, replace(SMALL_TRAINING, learning_rate=1e-2))


def _small_encoder() -> Recipe:
    """The inversion encoder of clevr-blobgan. Give that run's weights as --init."""
    changes = {"training.steps": 1500, "training.learning_rate": 1e-2, "training.ema_decay": 0.99}
    return _small().override(changes | {"model.inverts": True, "training.betas": (0.9, 0.99)})


PRESETS = {
    "clevr-blobgan": _small,
    "clevr-blobgan-encoder": _small_encoder,
    "blobgan-paper": _published,
    "blobgan-paper-encoder": _published_encoder,
}

"""BlobGAN's options and presets."""

import math
from dataclasses import dataclass, replace

from diffpillars.errors import InputError, require_range
from diffpillars.models.gans.base import GAN_TRAINING, SMALL_TRAINING, GanConfig
from diffpillars.models.recipe import Recipe, TrainConfig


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
    subpixel: bool = False
    """Whether one sub-pixel convolution doubles the size once more, which is far cheaper."""
    learned_input: bool = False
    """Whether a coarse learned map is added to the background's structure. Without one, a shallow
    generator cannot tell where a pixel is, and draws a flat backdrop."""
    blob_coordinates: bool = False
    """Whether the generator is told where in its blob each pixel lies, which a deep one infers."""
    flat_start: bool = False
    """Whether filters start with most of their weight in the middle, so blobs start plain."""
    output_gain: float = 1.0
    """A factor on the generator's output. At 1, it starts with far more contrast than CLEVR."""
    variance: float = 0.02
    """The variance of a round blob, in squared widths of the image."""
    size_offset: float = 0.0
    """An offset on each blob's size, which is the logit of the opacity at its centre."""
    size_reach: float | None = None
    """The most that a size differs from `size_offset`. Without a limit, a blob can vanish."""
    aspect_floor: float = 0.0
    """The least ratio of the variances along a blob's axes. At 0, a blob can become a needle."""
    jitter: tuple[float, float, float] = (0.04, 0.5, 0.1)
    """The most that training adds to a blob's centre, its size and its angle."""
    encoder_widths: tuple[int, ...] = (128, 256, 512, 512, 512, 512, 512)
    inverts: bool = False
    """Whether the run trains the inversion encoder, with the generator frozen, and not the GAN."""
    lpips: bool = True
    """Whether the encoder's losses include LPIPS, whose VGG-16 is downloaded."""
    peak_encoder: bool = False
    """Whether the encoder finds blobs as a heatmap's peaks, and has no outputs for each slot."""
    pixel_weight: float = 1.0
    """The weight of the reconstructions' MSEs in the encoder's loss."""
    layout_unit: float = 1.0
    """The unit of length of the encoder's layout loss, in widths of the image. If it is far above
    a blob's radius, that loss hardly depends on the blobs' shapes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, 0, self.slots, "fewest_blobs")
        require_range(self, 1, math.inf, "noise", "layout_layers", "layout_width")
        require_range(self, 1, math.inf, "structure", "style")
        require_range(self, 1e-6, math.inf, "layout_rate", "variance", "output_gain", "layout_unit")
        require_range(self, 0, math.inf, "pixel_weight")
        require_range(self, 0, 1, "aspect_floor")
        if self.size_reach is not None:
            require_range(self, 0, math.inf, "size_reach")
        if not all(0 <= reach < math.inf for reach in self.jitter):
            raise InputError(f"jitter must be finite and at least 0, got {self.jitter}")
        self.check_halvings("widths", len(self.widths) if self.subpixel else len(self.widths) - 1)
        halvings = 2 if self.peak_encoder else len(self.encoder_widths) - 1
        self.check_halvings("encoder_widths", halvings)
        stages = len(self.discriminator_widths)
        is_strided = self.strided_discriminator or self.patch_discriminator
        self.check_halvings("discriminator_widths", stages if is_strided else stages - 1)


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
    """BlobGAN for a CPU, on generated CLEVR at 96 x 64."""
    model = BlobGanConfig(
        image_size=(96, 64),
        discriminator_widths=(32, 32, 64, 64),
        discriminator_rate=0.14,
        patch_discriminator=True,
        r1_weight=0.005,
        r1_share=0.125,
        noise=64,
        layout_layers=3,
        layout_width=128,
        layout_rate=0.1,
        structure=14,
        style=16,
        widths=(32, 16),
        subpixel=True,
        learned_input=True,
        blob_coordinates=True,
        flat_start=True,
        output_gain=0.2,
        variance=0.0015,
        size_offset=3.0,
        size_reach=2.0,
        aspect_floor=0.6,
        jitter=(0.01, 0.5, 0.1),
        encoder_widths=(16, 48, 48, 48, 48),
        lpips=False,
        peak_encoder=True,
        pixel_weight=100.0,
        layout_unit=0.04,
    )
    return Recipe(model, replace(SMALL_TRAINING, learning_rate=1e-2))


def _small_encoder() -> Recipe:
    """The inversion encoder of clevr-blobgan. Give that run's weights as --init."""
    training = TrainConfig(
        steps=1200,
        learning_rate=5e-3,
        betas=(0.9, 0.99),
        warmup_steps=20,
        decay_share=0.5,
        ema_decay=0.95,
        precision="fp32",
        optimizer="muon",
    )
    return Recipe(replace(_small().model, inverts=True), training)


PRESETS = {
    "clevr-blobgan": _small,
    "clevr-blobgan-encoder": _small_encoder,
    "blobgan-paper": _published,
    "blobgan-paper-encoder": _published_encoder,
}

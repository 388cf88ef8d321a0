"""BlobGAN as a model: its random layouts, and the encoder that finds the blobs of an image."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diffpillars.errors import InputError
from diffpillars.images import ImageLike, as_image, resize
from diffpillars.models.base import Model, Objective
from diffpillars.models.gans.base import PatchDiscriminator, SceneGan, StridedDiscriminator
from diffpillars.models.gans.blobgan import blobs
from diffpillars.models.gans.blobgan.config import BlobGanConfig
from diffpillars.models.gans.blobgan.encoder import PeakEncoder
from diffpillars.models.gans.blobgan.generator import Generator
from diffpillars.models.inference import inference
from diffpillars.models.recipe import TrainConfig
from diffpillars.models.setup import RunSetup
from diffpillars.nn.losses import masked_mean
from diffpillars.nn.stylegan import ResidualDiscriminator
from diffpillars.structures import Batch
from diffpillars.structures.latents import Latents

NEEDS_GAN = "the encoder inverts a trained BlobGAN: give that run's weights as --init"
ENCODER_OPTIONS = "encoder_widths", "lpips", "peak_encoder", "pixel_weight", "layout_unit"


@cache
def _lpips(device: torch.device) -> nn.Module:
    from torchmetrics.image import LearnedPerceptualImagePatchSimilarity  # slow to import

    try:
        network = LearnedPerceptualImagePatchSimilarity("vgg").net
    except OSError as error:
        raise InputError(
            f"cannot fetch VGG-16 for LPIPS ({error}); --model.no-lpips trains without it"
        ) from error
    return network.requires_grad_(False).to(device)


class BlobGan(SceneGan[BlobGanConfig]):
    """BlobGAN, and optionally the encoder that inverts it.

    Its positions are shares of the image's width and height. Of labels, it reads only counts.
    """

    schema = BlobGanConfig
    channels_last = True
    generator: Generator

    def __init__(self, config: BlobGanConfig) -> None:
        super().__init__(config)
        size = config.size
        widths = config.discriminator_widths
        self.generator = Generator(config)
        if config.patch_discriminator:
            self.discriminator = PatchDiscriminator(widths)
        elif config.strided_discriminator:
            self.discriminator = StridedDiscriminator(widths, size, bias=True)
        else:
            self.discriminator = ResidualDiscriminator(widths, size, outputs=1, deviation=True)
        if config.inverts:
            outputs = blobs.raw_width(config)
            self.encoder = (
                PeakEncoder(config)
                if config.peak_encoder
                else ResidualDiscriminator(config.encoder_widths, size, outputs, deviation=False)
            )
            self.generator.requires_grad_(False)

    def draw_latents(
        self, count: int, rng: torch.Generator | None, counts: Tensor | None = None
    ) -> Latents:
        """Random scenes, with `counts` blobs in each. By default, the counts are uniform."""
        config = self.config
        options: dict[str, Any] = {"generator": rng, "device": self.device}
        raw = self.generator.layout(torch.randn(count, config.noise, **options))
        if counts is None:
            counts = torch.randint(config.fewest_blobs, config.slots + 1, (count,), **options)
        return blobs.decode(raw, counts, config)

    def fakes(self, batch: Batch) -> Tensor:
        layout = self.draw_latents(len(batch.images), None, _counts(batch))
        return self.generator(blobs.jittered(layout, self.config.jitter))

    def opacities(self, latents: Latents) -> Tensor:
        """Each blob's opacity at each pixel, ``[B, N, H, W]``."""
        return blobs.opacities(latents, self.config.variance, self.config.size)

    def outlines(self, latents: Latents) -> Tensor:
        """The pixels where a blob's opacity is above a tenth."""
        return self.opacities(latents) > 0.1

    def layout_picture(self, latents: Latents, colors: Tensor) -> Tensor:
        """The blobs on white, ``[B, 3, H, W]``, in a colour ``[N, 3]`` for each slot."""
        colors = F.pad(colors.to(latents.objects), (0, 0, 1, 0), value=1.0)
        return blobs.splat(colors[None], blobs.composite(self.opacities(latents)))

    @inference
    def invert(self, images: Sequence[ImageLike] | Tensor, counts: Sequence[int]) -> Latents:
        """The blobs that the encoder finds in each image, given its number of objects."""
        config = self.config
        if not config.inverts:
            raise InputError("these weights have no encoder: train one from them, with --init")
        if not 0 < len(images) == len(counts) or not all(0 <= x <= config.slots for x in counts):
            raise InputError(
                f"each image needs a count from 0 to {config.slots}, got {len(images)} images and "
                f"the counts {[*counts]}"
            )
        pixels = torch.stack([resize(as_image(image), config.size) for image in images])
        return self._encode(pixels.to(self.device), torch.tensor([*counts], device=self.device))

    def fit_config(self, setup: RunSetup) -> BlobGanConfig:
        """The config for a run. An encoder takes the earlier GAN's, apart from its own options."""
        own = super().fit_config(setup)
        if own.inverts and setup.origin is None:
            raise InputError(NEEDS_GAN)
        if not own.inverts or setup.earlier is None:
            return own
        options = {name: getattr(own, name) for name in ENCODER_OPTIONS}
        config = replace(setup.earlier, inverts=True, **options)
        setup.report_inherited(own, config)
        return config

    def warm_start(self, source: Model[Any]) -> list[str]:
        fresh = super().warm_start(source)
        lost = [name for name in fresh if name.startswith("generator.")]
        if self.config.inverts and lost:
            raise InputError(f"{NEEDS_GAN}. These have no {lost[0]} of this preset's shape")
        return fresh

    def objectives(self, training: TrainConfig) -> dict[str, Objective]:
        if self.config.inverts:
            return {"encoder": Objective(self.encoder, self.encoder_losses, training)}
        return super().objectives(training)

    def encoder_losses(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        """The errors of real and generated images' reconstructions, and of the latter's blobs."""
        counts = _counts(batch)
        with torch.no_grad():
            truth = self.draw_latents(len(counts), None, counts)
            generated = self.generator(truth)
        terms: dict[str, Tensor] = {}
        if isinstance(self.encoder, PeakEncoder):
            found, terms = self.encoder.follow(self.encoder(2 * generated - 1), truth)
        else:
            found = self._encode(generated, counts)
        real = self._encode(batch.images, counts), batch.images
        for name, (latents, images) in {"real": real, "generated": (found, generated)}.items():
            pair = 2 * self.generator(latents).float() - 1, 2 * images.float() - 1
            terms[f"{name}_mse"] = self.config.pixel_weight * F.mse_loss(*pair)
            if self.config.lpips:
                terms[f"{name}_lpips"] = _lpips(self.device)(*pair).mean()
        return terms | {"layout": self.layout_error(found, truth)}

    def layout_error(self, found: Latents, truth: Latents) -> Tensor:
        """The mean of the MSEs of x, y, covariance, size, structure and style, over true blobs."""

        def blob_fields(latents: Latents) -> list[Tensor]:
            unit = self.config.layout_unit
            x, y = (latents.positions / unit).split(1, dim=-1)
            covariance = blobs.covariances(latents, self.config.variance) / unit**2
            return [x, y, covariance, latents.objects[..., :1]]

        def vectors(latents: Latents) -> list[Tensor]:
            """The structures and the styles, whose first rows are the background's."""
            rows = latents.background[:, None], latents.objects[..., blobs.GEOMETRY :]
            return list(torch.cat(rows, dim=1).tensor_split([self.config.structure], dim=-1))

        with_background = F.pad(truth.present, (1, 0), value=True)
        errors = []
        for fields, counted in ((blob_fields, truth.present), (vectors, with_background)):
            for own, true in zip(fields(found), fields(truth), strict=True):
                errors.append(masked_mean((own - true).square().mean(dim=-1), counted))
        return torch.stack(errors).mean()

    def _encode(self, images: Tensor, counts: Tensor) -> Latents:
        outputs = self.encoder(2 * images - 1)
        if isinstance(self.encoder, PeakEncoder):
            return self.encoder.find(outputs, counts)
        return blobs.decode(outputs, counts, self.config)


def _counts(batch: Batch) -> Tensor:
    return (batch.instances.labels >= 0).sum(dim=1)

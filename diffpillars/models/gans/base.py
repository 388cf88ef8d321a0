"""What BlobGAN and GIRAFFE share: the adversarial losses, and drawing scenes from a seed."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diffpillars.errors import InputError, require_range
from diffpillars.images import Size
from diffpillars.models.base import Model, Objective
from diffpillars.models.inference import inference
from diffpillars.models.recipe import TrainConfig
from diffpillars.models.setup import RunSetup
from diffpillars.nn.stylegan import ResidualDiscriminator, halved
from diffpillars.structures import Batch, Sample
from diffpillars.structures.latents import Latents

RENDERED_PIXELS = 2**17  # `render` draws this many at once, so that memory stays bounded
CONTRAST = 4.0  # a factor that gives CLEVR's pixels, from -1 to 1, a deviation near 1

GAN_TRAINING = TrainConfig(betas=(0.0, 0.99), max_grad_norm=1e9, precision="fp32")
"""Adam without momentum, which is RMSprop with a bias correction, and no clipping."""
SMALL_TRAINING = replace(GAN_TRAINING, steps=7000, batch_size=8, decay_share=0.3, ema_decay=0.995)


@dataclass(frozen=True, kw_only=True)
class GanConfig:
    """The options that every `SceneGan` has."""

    image_size: tuple[int, int] = (256, 256)
    """The images' width and height."""
    slots: int = 10
    """The most objects that a sampled scene has."""
    discriminator_widths: tuple[int, ...]
    """The discriminator's channels, from the finest size to the coarsest."""
    discriminator_rate: float = 1.0
    """The discriminator's learning rate, as a multiple of the generator's."""
    patch_discriminator: bool = False
    """Whether a discriminator that judges each patch takes the place of the published one."""
    r1_weight: float
    """The weight of the squared gradient of the discriminator at real images."""
    r1_share: float = 1.0
    """The share of each batch that the R1 penalty is estimated from."""
    centered: bool = True
    """Whether the discriminator sees pixels from -1 to 1, and not from 0 to 1."""

    def __post_init__(self) -> None:
        require_range(self, 1, math.inf, "slots")
        require_range(self, 0, math.inf, "discriminator_rate", "r1_weight")
        require_range(self, 1e-6, 1, "r1_share")

    @property
    def size(self) -> Size:
        """The images' height and width."""
        return Size.from_option(self.image_size)

    def check_halvings(self, name: str, halvings: int) -> None:
        """Raises unless the field `name` holds widths, and images can be halved so many times."""
        widths = getattr(self, name)
        if not widths or min(widths) < 1:
            raise InputError(f"{name} must be positive numbers of channels, got {widths}")
        if any(side < 1 or side % 2**halvings for side in self.image_size):
            raise InputError(
                f"image_size must be multiples of {2**halvings} to suit {name}, "
                f"got {self.image_size}"
            )


Config = TypeVar("Config", bound=GanConfig)


class SceneGan(Model[Config]):
    """A GAN whose scenes have separate objects. A subclass needs `draw_latents` and `outlines`."""

    generator: nn.Module  # from `Latents` to images [B, 3, H, W], nominally in [0, 1]
    discriminator: nn.Module  # from images to one logit each, or to one for each of their patches

    def draw_latents(self, count: int, rng: torch.Generator | None) -> Latents:
        """Random scenes, on the model's device."""
        raise NotImplementedError

    def outlines(self, latents: Latents) -> Tensor:
        """Masks ``[B, N, H, W]`` of where each object is placed, whatever lies before it."""
        raise NotImplementedError

    def fakes(self, batch: Batch) -> Tensor:
        """As many generated images as the batch has real ones, for a training step."""
        return self.generator(self.draw_latents(len(batch.images), None))

    @inference
    def sample(self, seed: int = 0, count: int = 1) -> Latents:
        """`count` new scenes. On one kind of device, a seed always gives the same ones."""
        if count < 1 or not 0 <= seed < 2**63:
            raise InputError(f"count must be positive and seed not negative, got {count}, {seed}")
        return self.draw_latents(count, torch.Generator(self.device).manual_seed(seed))

    @inference
    def render(self, latents: Latents) -> Tensor:
        """The scenes' images ``[B, 3, H, W]``, in [0, 1]."""
        step = max(RENDERED_PIXELS // math.prod(self.config.image_size), 1)
        images = []
        for first in range(0, len(latents.present), step):
            part = Latents(*(field[first : first + step].to(self.device) for field in latents))
            images.append(self.generator(part))
        return torch.cat(images).float().clamp(0, 1)

    @property
    def generated_data(self) -> str:
        return "clevr"

    def fit_config(self, setup: RunSetup) -> Config:
        """The config for a run. A checkpoint from before the patch discriminator keeps its own."""
        earlier = setup.earlier if setup.resumes else None
        if earlier is None or earlier.patch_discriminator or not self.config.patch_discriminator:
            return super().fit_config(setup)
        setup.report_inherited(self.config, earlier)
        return earlier

    def objectives(self, training: TrainConfig) -> dict[str, Objective]:
        rate = training.learning_rate * self.config.discriminator_rate
        return {
            "discriminator": Objective(
                self.discriminator, self.discriminator_losses, replace(training, learning_rate=rate)
            ),
            "generator": Objective(self.generator, self.losses, training),
        }

    def losses(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        """The generator's non-saturating loss."""
        logits = self.discriminator(self._scaled(self.fakes(batch)))
        return {"adversarial": F.softplus(-logits.float()).mean()}

    def discriminator_losses(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        """The discriminator's logistic losses, and the R1 penalty."""
        with torch.no_grad():
            fakes = self._scaled(self.fakes(batch))
        real = self._scaled(batch.images)
        probed = real[: math.ceil(len(real) * self.config.r1_share)].detach().requires_grad_()
        logits = self.discriminator(probed)
        (gradient,) = torch.autograd.grad(logits.sum(), probed, create_graph=True)
        penalty = gradient.square().sum() / logits.numel()
        if len(probed) < len(real) and isinstance(self.discriminator, ResidualDiscriminator):
            logits = self.discriminator(real)  # its minibatch deviation needs the whole batch
        elif len(probed) < len(real):
            logits = torch.cat([logits, self.discriminator(real[len(probed) :])])
        return {
            "real": F.softplus(-logits.float()).mean(),
            "fake": F.softplus(self.discriminator(fakes).float()).mean(),
            "r1": self.config.r1_weight * penalty,
        }

    def loss_phase(self, progress: float) -> Hashable:
        """The one phase of the whole run, since no loss depends on `progress`."""
        return 0

    def networks(self) -> list[nn.Module]:
        """The generator alone: `torch.compile` gives no second derivative for the R1 penalty."""
        return [self.generator]

    def visualize(self, sample: Sample) -> Tensor:
        return torch.cat(self.render(self.sample(count=8)).unbind(), dim=2).cpu()

    def _scaled(self, images: Tensor) -> Tensor:
        return 2 * images - 1 if self.config.centered else images


class StridedDiscriminator(nn.Sequential):
    """GIRAFFE's discriminator: 4 × 4 convolutions of stride 2, then one over the whole map."""

    def __init__(self, widths: tuple[int, ...], size: Size, bias: bool) -> None:
        super().__init__()
        for inputs, outputs in pairwise((3, *widths)):
            self.extend([nn.Conv2d(inputs, outputs, 4, 2, 1, bias=bias), nn.LeakyReLU(0.2)])
        cells = math.prod(halved(size, len(widths)))
        self.extend([nn.Flatten(), nn.Linear(widths[-1] * cells, 1, bias=bias), nn.Flatten(0)])


class PatchDiscriminator(nn.Module):
    """GIRAFFE's strided convolutions, with a logit for each cell of the last two maps.

    Each object of an image then gets a verdict of its own, so a small batch teaches much more. The
    cells are told where they are, since the backdrop's light and an object's size depend on that.
    """

    def __init__(self, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv2d(*pair, 4, 2, 1) for pair in pairwise((3, *widths)))
        self.places = nn.ModuleList(nn.Linear(2, width) for width in widths[-2:])
        self.heads = nn.ModuleList(nn.Linear(width, 1) for width in widths[-2:])
        for layer in self.layers:
            nn.init.kaiming_normal_(layer.get_parameter("weight"), a=0.2)

    def forward(self, images: Tensor) -> Tensor:
        x = CONTRAST * images.contiguous(memory_format=torch.channels_last)
        layers = [*self.layers]
        for layer in layers[:-2]:
            x = F.leaky_relu(layer(x), 0.2)
        logits = []
        for layer, place, head in zip(layers[-2:], self.places, self.heads, strict=True):
            x = layer(x)
            x = F.leaky_relu(x + place(cell_places(x)).permute(2, 0, 1), 0.2)
            logits.append(head(x.permute(0, 2, 3, 1)).flatten(1))
        return torch.cat(logits, dim=1)


def cell_places(maps: Tensor) -> Tensor:
    """The x and y ``[H, W, 2]`` of the cells of maps ``[..., H, W]``, from -1 to 1."""
    ys, xs = (torch.linspace(-1, 1, side, device=maps.device) for side in maps.shape[-2:])
    return torch.stack(torch.meshgrid(xs, ys, indexing="xy"), dim=-1)

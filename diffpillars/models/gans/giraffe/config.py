"""GIRAFFE's options and presets."""

import math
from dataclasses import dataclass, replace

from diffpillars.errors import require_range
from diffpillars.models.gans.base import GAN_TRAINING, SMALL_TRAINING, GanConfig
from diffpillars.models.recipe import Recipe


@dataclass(frozen=True)
class FieldConfig:
    """The shape of a feature field's MLP."""

    layers: int = 8
    width: int = 64
    skip: int = 5
    """The inputs are added again after this many layers. 0 is never."""
    code: int = 64
    """The width of the shape code, and of the appearance code."""
    octaves: int = 10
    direction_octaves: int = 4
    extent: float = 2.0
    """Points are divided by this before they are encoded."""

    def __post_init__(self) -> None:
        require_range(self, 1, math.inf, "layers", "width", "code", "octaves", "direction_octaves")
        require_range(self, 0, self.layers, "skip")
        require_range(self, 1e-6, math.inf, "extent")


@dataclass(frozen=True, kw_only=True)
class GiraffeConfig(GanConfig):
    """The options of GIRAFFE. The defaults are those of the release's CLEVR model at 256 pixels."""

    discriminator_widths: tuple[int, ...] = (16, 32, 64, 128, 256, 512)
    discriminator_bias: bool = False
    discriminator_rate: float = 0.2
    r1_weight: float = 10.0
    centered: bool = False
    objects: FieldConfig = FieldConfig()
    background: FieldConfig = FieldConfig(layers=4, width=32, skip=0, code=32, extent=12.0)
    renderer_widths: tuple[int, ...] = (128, 64, 32, 32, 32)
    """The width of the fields' features, and then the channels after each doubling."""
    samples: int = 64
    """The number of depths along a ray, or along its part inside a box if `box_rays` is set."""
    box_rays: int = 0
    """Above 0, objects are sampled only inside their boxes, and the background is one opaque point
    on the ground. Training then follows the longest so many crossings of a box in each image."""
    density_gain: float = 1.0
    """A factor on the objects' densities. Above 1, they also start nearly opaque."""
    true_sizes: bool = False
    """Whether a box has the size of the training object, and not that of a large one."""
    layouts: int = 4096
    """The number of the training set's layouts that are kept, to draw positions from."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, 1, math.inf, "samples", "layouts", "density_gain")
        require_range(self, 0, math.inf, "box_rays")
        self.check_halvings("renderer_widths", len(self.renderer_widths) - 1)
        self.check_halvings("discriminator_widths", len(self.discriminator_widths))


def _published() -> Recipe:
    """GIRAFFE at its published size."""
    training = replace(GAN_TRAINING, steps=500_000, batch_size=32, learning_rate=5e-4, flip=0.5)
    return Recipe(GiraffeConfig(), training)


def _small() -> Recipe:
    """GIRAFFE for a CPU, on generated CLEVR at 96 x 64."""
    model = GiraffeConfig(
        image_size=(96, 64),
        discriminator_widths=(32, 32, 64, 64),
        discriminator_rate=2.0,
        patch_discriminator=True,
        r1_weight=0.01,
        r1_share=0.125,
        centered=True,
        objects=FieldConfig(3, 32, skip=0, code=8, octaves=2, direction_octaves=1),
        background=FieldConfig(2, 16, skip=0, code=4, octaves=3, direction_octaves=1, extent=12.0),
        renderer_widths=(16, 16),
        samples=4,
        box_rays=640,
        density_gain=20.0,
        true_sizes=True,
        layouts=1024,
    )
    return Recipe(model, replace(SMALL_TRAINING, learning_rate=7e-4, precision="auto"))


PRESETS = {"clevr-giraffe": _small, "giraffe-paper": _published}

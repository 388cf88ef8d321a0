"""The scene prior's options. Its weights file carries them."""

import math
from dataclasses import dataclass

from diffpillars.diffusion.denoiser import DiffusionConfig
from diffpillars.errors import InputError, require_range
from diffpillars.io.weights import BUNDLED_FINGERPRINT


@dataclass(frozen=True)
class ScenePriorConfig:
    """The options of the scene prior."""

    diffusion: DiffusionConfig
    slots: int = 10
    """The most objects in a scene."""
    components: int = 12
    """How many principal components of an object's appearance are diffused."""
    pair_width: int = 48
    """Channels of the layer that compares each slot with every other."""
    scenes: int = 6000
    """The number of images, from the first of its data, that the prior learns from."""
    image_size: tuple[int, int] = (192, 128)
    """Width and height of the generated images in which those scenes are found."""
    quarter_turns: bool = True
    """Whether training turns each layout about the origin by a random multiple of 90°."""
    weights: str = BUNDLED_FINGERPRINT
    """The fingerprint of the bundled model that finds the scenes. The rest describes that model."""
    classes: tuple[str, ...] = ("cube", "sphere", "cylinder")
    symmetry: tuple[int, ...] = (4, 0, 0)
    """Per class, how many times it looks the same in a full turn. A round class has 0."""
    appearance: int = 32
    lamps: int = 4

    def __post_init__(self) -> None:
        require_range(self, 1, 256, "slots", "pair_width", "appearance", "lamps")
        require_range(self, 1, self.appearance, "components")
        require_range(self, 2, math.inf, "scenes")
        if len(self.symmetry) != len(self.classes):
            raise InputError(f"each of {self.classes} needs a symmetry, got {self.symmetry}")
        if self.diffusion.unet.patch != 1:
            raise InputError(f"the prior's patch must be 1, got {self.diffusion.unet.patch}")

    @property
    def round_classes(self) -> list[str]:
        """The classes that look the same from every side."""
        pairs = zip(self.classes, self.symmetry, strict=True)
        return [name for name, symmetry in pairs if symmetry == 0]

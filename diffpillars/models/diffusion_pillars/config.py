"""Everything that decides a model's shape and its losses. A weights file carries it."""

from dataclasses import dataclass
from typing import Literal

from diffpillars.data.samples import SIZE_STEP
from diffpillars.diffusion.denoiser import DiffusionConfig
from diffpillars.errors import InputError, require_range
from diffpillars.models.diffusion_pillars.layout import LayoutConfig
from diffpillars.models.diffusion_pillars.losses import LossConfig
from diffpillars.models.diffusion_pillars.solids import SolidsConfig
from diffpillars.nn.bev_encoder import EncoderConfig

PLAIN_BOXES = SolidsConfig()


@dataclass(frozen=True)
class ModelConfig:
    image_size: tuple[int, int]
    """Width and height of generated training images. Others are resized to this width."""
    encoder: EncoderConfig
    layout: LayoutConfig
    detector: DiffusionConfig
    renderer: DiffusionConfig
    losses: LossConfig
    pillar_geometry: bool = True
    """Also tell the renderer where each ray hits, and from which side."""
    pillar_boxes: Literal["true", "predicted"] = "true"
    """Which boxes the renderer sees in training. With predicted ones it draws the input view."""
    solids: SolidsConfig = PLAIN_BOXES
    render_zoom: float = 1.0
    """Renders are drawn at their camera's width, up to this many times that of `image_size`."""

    def __post_init__(self) -> None:
        if any(side % SIZE_STEP or not 32 <= side <= 2048 for side in self.image_size):
            raise InputError(
                f"image_size needs multiples of {SIZE_STEP} from 32 to 2048, got {self.image_size}"
            )
        if self.detector.unet.patch != 1:
            raise InputError(f"the detector's patch must be 1, got {self.detector.unet.patch}")
        require_range(self, 1, 8, "render_zoom")
        classes, solids = self.layout.classes, self.solids
        if solids.bevels and len(solids.bevels) != len(classes):
            raise InputError(f"each of {classes} needs a bevel, got {solids.bevels}")

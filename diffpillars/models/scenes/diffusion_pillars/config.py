"""Everything that decides a model's shape and its losses. A weights file carries it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor

from diffpillars.diffusion.denoiser import DiffusionConfig
from diffpillars.errors import InputError, require_range
from diffpillars.models.detector import symmetries
from diffpillars.models.scenes.diffusion_pillars.layout import LayoutConfig
from diffpillars.models.scenes.diffusion_pillars.losses import LossConfig
from diffpillars.models.scenes.diffusion_pillars.sizes import SIZE_STEP
from diffpillars.models.scenes.diffusion_pillars.solids import SolidsConfig
from diffpillars.models.setup import RunSetup
from diffpillars.nn.bev_encoder import EncoderConfig

PLAIN_BOXES = SolidsConfig()


@dataclass(frozen=True)
class DiffusionPillarsConfig:
    image_size: tuple[int, int]
    """Width and height of generated training images. Others are resized to this width."""
    encoder: EncoderConfig
    layout: LayoutConfig
    detector: DiffusionConfig
    renderer: DiffusionConfig
    losses: LossConfig
    pillar_geometry: bool = True
    """Whether the renderer also gets each pixel's ray, and the point that it hits."""
    pillar_boxes: Literal["true", "predicted"] = "true"
    """Which boxes the renderer is given in training. With predicted ones, it learns no edits."""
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
        classes = self.layout.classes
        solids = self.solids
        if solids.bevels and len(solids.bevels) != len(classes):
            raise InputError(f"each of {classes} needs a bevel, got {solids.bevels}")

    def with_classes(self, boxes: Mapping[str, Tensor]) -> Self:
        """The config for other classes. The mean of their boxes ``[N, 7]`` becomes the anchor."""
        if self.solids.bevels:
            raise InputError("this preset draws CLEVR's solids: for other classes, use clevr-tiny")
        mean_box = torch.cat(list(boxes.values())).mean(dim=0)
        z, dx, dy, dz = (round(value, 3) for value in mean_box[2:6].tolist())
        symmetry = symmetries([*boxes], self.layout.classes, self.layout.symmetry)
        layout = replace(self.layout, classes=(*boxes,), symmetry=symmetry, anchor=(z, dx, dy, dz))
        return replace(self, layout=layout)

    def resumed(self, setup: RunSetup) -> Self:
        """The config for this run. A checkpoint whose L₂ compares means goes on as it began."""
        earlier = setup.earlier
        if not (setup.resumes and earlier and earlier.detector.output == "mean"):
            return self
        config = replace(
            self,
            detector=self.detector.trained_like(earlier.detector),
            renderer=self.renderer.trained_like(earlier.renderer),
            losses=replace(self.losses, layout=earlier.losses.layout),
        )
        setup.report_inherited(self, config)
        return config

"""Turns a picture as someone has it into one like those that the detector learned from."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from diffpillars.models.scenes.diffusion_pillars.pictures.camera_network import (
    TONE,
    Hunch,
    hunch_about,
)
from diffpillars.models.scenes.diffusion_pillars.pictures.margins import Window, picture_window
from diffpillars.models.scenes.diffusion_pillars.pictures.tone import untoned
from diffpillars.structures import Camera, Size

# A picture keeps its tones unless a parameter of its curve is further from 0 than this. These were
# chosen on generated validation scenes.
USUAL_TONES = np.array([0.03, 0.025, 0.025, 0.15, 0.15])


class PlainPicture(NamedTuple):
    """A picture without its margins, and in CLEVR's tones."""

    image: Tensor
    window: Window  # where it lies in the original
    hunch: Hunch

    @classmethod
    def of(cls, original: Tensor) -> Self:
        window = picture_window(original)
        image = window.of(original)
        hunch = hunch_about(image)
        curve = hunch.mean[TONE]
        if (abs(curve) > np.maximum(USUAL_TONES, hunch.std[TONE])).any():
            image = untoned(image, torch.from_numpy(curve).to(image))
        return cls(image, window, hunch)

    @property
    def size(self) -> Size:
        return Size.of(self.image)

    def own_camera(self, original: Camera) -> Camera:
        """Its camera, given that of the original."""
        return original.cropped(*self.window)

    def original_camera(self, own: Camera, size: Size) -> Camera:
        """The camera of the original, which has this size, given its own."""
        return own.cropped(-self.window.left, -self.window.top, size.width, size.height)

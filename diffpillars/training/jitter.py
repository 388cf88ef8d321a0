"""Random changes of a batch's colours and sharpness, drawn on the host and made on the device."""

from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from diffpillars.models.recipe import TrainConfig
from diffpillars.runtime.constants import constant

LUMA = 0.299, 0.587, 0.114  # each colour's share of grey, by ITU-R BT.601
MAX_BLUR = 0.8  # the largest share of a blurred copy in an image


class Jitter(NamedTuple):
    """The factors for each image of a batch. A field is None if the run does not change that."""

    brightness: Tensor | None  # [B, 1, 1, 1]
    gains: Tensor | None  # [B, 3, 1, 1]
    blur: Tensor | None  # [B, 1, 1, 1]
    tones: Tensor | None  # [B, 2, 1, 1]: the factors of saturation and contrast

    @classmethod
    def draw(cls, config: TrainConfig, count: int, rng: np.random.Generator) -> Self:
        """Random factors for `count` images."""
        jitter = cls(None, None, None, None)
        if config.brightness:
            brightness = 1 + config.brightness * rng.uniform(-1, 1, (count, 1))
            jitter = jitter._replace(brightness=_per_image(brightness))
        if config.augment:
            gains = rng.normal(1, config.gain_jitter, (count, 1))
            gains = gains + rng.normal(0, config.gain_jitter / 3, (count, 3))
            blur = rng.uniform(0, MAX_BLUR, (count, 1))
            jitter = jitter._replace(gains=_per_image(gains), blur=_per_image(blur))
        if config.saturation or config.contrast:
            tones = 1 + rng.uniform(-1, 1, (count, 2)) * (config.saturation, config.contrast)
            jitter = jitter._replace(tones=_per_image(tones))
        return jitter

    def apply(self, images: Tensor, blurs: bool = True) -> Tensor:
        """The changed images ``[B, 3, H, W]``. A renderer's targets are changed without `blurs`."""
        if self.brightness is not None:
            images = (images * self.brightness).clamp(0, 1)
        if self.tones is not None:
            saturation, contrast = self.tones.split(1, dim=1)
            grey = (images * constant(LUMA, images.device)[:, None, None]).sum(dim=1, keepdim=True)
            mean = grey.mean(dim=(2, 3), keepdim=True)
            images = mean.lerp(grey.lerp(images, saturation), contrast).clamp(0, 1)
        if self.blur is not None and blurs:
            from torchvision.transforms.v2.functional import gaussian_blur  # slow to import

            images = images.lerp(gaussian_blur(images, [3, 3]), self.blur)
        if self.gains is not None:
            images = (images * self.gains).clamp(0, 1)
        return images


def _per_image(values: NDArray[np.float64]) -> Tensor:
    return torch.from_numpy(values).float()[..., None, None]

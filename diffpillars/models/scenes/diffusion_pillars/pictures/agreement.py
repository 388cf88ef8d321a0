"""Compares a picture with the render of the scene that was found in it."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from diffpillars.images import resize
from diffpillars.structures import Camera, Scene

GAMMA = 2.2
MAX_GAIN = 1.4  # a picture may be this much brighter or darker than the render, in each channel


def scene_in(image: Tensor, camera: Camera, model: Any) -> Scene:
    """All that `model`, a `DiffusionPillars`, finds in an image that is already plain."""
    size = model.input_transform.size(camera)
    images = resize(image, size)[None].to(model.device)
    projections = camera.with_size(size).projection()[None].to(model.device)
    (found,) = model.decode(model.sample_layout(images, projections), [camera])
    return found.scene


class Comparison(NamedTuple):
    """Two pictures of one size, on the CPU."""

    given: Tensor
    drawn: Tensor  # as bright as the given one

    @classmethod
    @torch.no_grad()
    def of(cls, image: Tensor, scene: Scene, model: Any) -> Self:
        """At the size at which `model`, a `DiffusionPillars`, reads the image."""
        size = model.input_transform.size(scene.camera)
        drawn = model.render(scene, scene.camera.with_size(size)).cpu()
        # Shrinking in sRGB would make dark objects look larger than the renderer draws them.
        given = resize(image.clamp(min=0) ** GAMMA, size).cpu() ** (1 / GAMMA)
        gains = (given / drawn.clamp(min=1e-3)).flatten(1).median(dim=1).values
        return cls(given, drawn * gains.clamp(1 / MAX_GAIN, MAX_GAIN)[:, None, None])

    @property
    def explained(self) -> float:
        """The share of the picture's variance that the render explains. A blank one has none."""
        error = (self.given - self.drawn).square().mean()
        variance = self.given.var((1, 2)).mean()
        return float((1 - error / variance).nan_to_num(0).clamp(min=0))

"""Refuses a scene whose render does not look like the picture that it was found in."""

from typing import Any

from torch import Tensor

from diffpillars.errors import UnexplainedImage
from diffpillars.images import resize
from diffpillars.structures import Scene

MIN_EXPLAINED = 0.75  # chosen on generated validation scenes


def explained_share(image: Tensor, scene: Scene, model: Any) -> float:
    """The share of the picture's variance that the render explains. A blank picture has none."""
    size = model.size_for(scene.camera)
    drawn, given = model.render(scene, scene.camera.resized(*size[::-1])), resize(image, size).cpu()
    error, variance = (given - drawn.cpu()).square().mean(), given.var(dim=(1, 2)).mean()
    return float((1 - error / variance).nan_to_num(0).clamp(min=0))


def require_explained(image: Tensor, scene: Scene, model: Any) -> None:
    if (share := explained_share(image, scene, model)) < MIN_EXPLAINED:
        doubt = "" if scene.camera.estimated else ", or that camera is not its own"
        raise UnexplainedImage(
            f"This is not a picture of CLEVR's cubes, spheres and cylinders{doubt}: what was found "
            f"in it explains {share:.0%} of it, and {MIN_EXPLAINED:.0%} is needed."
        )

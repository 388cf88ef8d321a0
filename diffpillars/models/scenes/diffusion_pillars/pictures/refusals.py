"""Decides whether a scene that was found in a picture can be trusted, and if not, says why."""

import math
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor

from diffpillars.errors import UnexplainedImage
from diffpillars.models.scenes.diffusion_pillars.pictures.agreement import Comparison, scene_in
from diffpillars.models.scenes.diffusion_pillars.pictures.camera_estimation import (
    estimate_camera,
    guesses,
)
from diffpillars.models.scenes.diffusion_pillars.pictures.crops import (
    MIN_SHARE,
    frame_share,
    have_usual_sizes,
    is_estimated_crop,
)
from diffpillars.models.scenes.diffusion_pillars.pictures.plain_picture import PlainPicture
from diffpillars.structures import Camera, Scene

# These were chosen on generated validation scenes.
MIN_EXPLAINED = 0.75
MAX_CROP_SIZE_GAP = 0.03
# Each is beyond CLEVR's own jitter, so that its nominal camera passes for any of its pictures.
MAX_TILT = 5.0  # degrees
MAX_TURN = 20.0  # degrees
MAX_ZOOM = 1.12


class View(NamedTuple):
    """How a camera sees the ground at its picture's centre, wherever on the ground that is."""

    tilt: float  # in degrees below the horizon
    heading: float  # in degrees
    scale: float  # the pixels that a unit of length covers

    @classmethod
    def of(cls, camera: Camera) -> Self:
        center = np.divide([camera.width, camera.height], 2)
        x, y, z = [*(center - camera.principal) / camera.focal, 1] @ np.array(camera.rotation)
        depth = max(camera.position[2], 1e-3) / max(-z, 1e-3)
        tilt = math.degrees(math.atan2(-z, math.hypot(x, y)))
        return cls(tilt, math.degrees(camera.heading), math.sqrt(math.prod(camera.focal)) / depth)


def require_trusted(image: Tensor, camera: Camera, model: Any, found: Scene | None = None) -> None:
    """Raises `UnexplainedImage` unless `model`, which renders CLEVR closely, explains the image.

    `found` is the model's own scene, if it has already looked for one.
    """
    picture = PlainPicture.of(image)
    camera = picture.own_camera(camera)
    if found is None or is_estimated_crop(camera):  # a crop's scene has lost its doubtful objects
        found = scene_in(picture.image, camera, model)
    _require_sound(picture, replace(found, camera=camera), model)


def _require_sound(picture: PlainPicture, scene: Scene, model: Any) -> None:
    """Raises unless the scene, whose camera is the plain picture's, is what the picture shows."""
    camera = scene.camera
    explained = Comparison.of(picture.image, scene, model).explained
    if not camera.estimated:
        _require_same_view(picture, camera, explained, model)
    if explained < MIN_EXPLAINED:
        cause = "may be a small part of one" if camera.estimated else "does not fit that camera"
        raise UnexplainedImage(
            "This does not look like a CLEVR scene of cubes, spheres and cylinders on a grey "
            f"floor, or it {cause}. A drawing of what was found matches {explained:.0%} of the "
            f"picture, and {MIN_EXPLAINED:.0%} is needed. For a street photo, `diffpillars import` "
            "converts a published detector of cars."
        )
    if camera.estimated and frame_share(camera) < MIN_SHARE:
        raise UnexplainedImage(
            f"This seems to be a small part of a picture, about {frame_share(camera):.0%} of it, "
            "which is too little to tell how large the objects are. Use at least a third of the "
            "picture, or give its camera."
        )
    if camera.estimated and not scene.objects:
        raise UnexplainedImage("No cube, sphere or cylinder was found in this picture.")
    if is_estimated_crop(camera) and not have_usual_sizes(scene, MAX_CROP_SIZE_GAP):
        raise UnexplainedImage(
            "This seems to be a part of a picture, and it does not show how large the objects "
            "are: that takes whole objects of CLEVR's two sizes. Use the whole picture, or give "
            "its camera."
        )


def _require_same_view(picture: PlainPicture, camera: Camera, explained: float, model: Any) -> None:
    """Raises if an estimated camera is far from the given one, and explains the picture better."""
    if not all(_differences(camera, guess.camera()) for guess in guesses(picture)):
        return  # which saves most pictures the time of an estimate
    estimate = estimate_camera(picture, model)
    differences = _differences(camera, estimate.camera)
    is_better = estimate.explained > max(explained, MIN_EXPLAINED)
    if differences and is_better and frame_share(estimate.camera) >= MIN_SHARE:
        raise UnexplainedImage(
            f"The camera does not fit this picture: it {' and '.join(differences)}. The objects "
            "would be misplaced. Correct the camera, or leave it out to have it estimated."
        )


def _differences(given: Camera, estimated: Camera) -> list[str]:
    """In words, each way in which the given camera is far from the estimated one."""
    own = View.of(given)
    other = View.of(estimated)
    turn = abs(math.remainder(own.heading - other.heading, 360))
    zoom = own.scale / other.scale
    found = []
    if abs(own.tilt - other.tilt) > MAX_TILT:
        found.append(f"looks down by {own.tilt:.0f}° where the picture shows {other.tilt:.0f}°")
    if turn > MAX_TURN:
        found.append(f"stands about {turn:.0f}° round from where the shadows put it")
    if not 1 / MAX_ZOOM < zoom < MAX_ZOOM:
        found.append(f"magnifies {zoom:.2f} times as much as the picture does")
    return found

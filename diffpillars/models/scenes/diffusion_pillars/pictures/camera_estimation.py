"""Estimates the camera of a CLEVR picture that comes without one.

A small network guesses it. The objects that are found under that guess are rendered, and the camera
is moved until that render lies on the picture. CLEVR's objects stand on the ground, which fixes the
elevation, and have one of two sizes, which fixes the distance. If they have other sizes, the light
fixes it. The azimuth can hardly be seen, and keeps its usual value unless it is far from that.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from diffpillars.datasets.clevr.records import FOCAL_PER_WIDTH, NOMINAL_EYE, OFFICIAL_SIZE
from diffpillars.models.scenes.diffusion_pillars.pictures.agreement import Comparison, scene_in
from diffpillars.models.scenes.diffusion_pillars.pictures.alignment import aligned
from diffpillars.models.scenes.diffusion_pillars.pictures.camera_network import OFFSET, POSE, SIDES
from diffpillars.models.scenes.diffusion_pillars.pictures.crops import have_usual_sizes
from diffpillars.models.scenes.diffusion_pillars.pictures.lighting import distance_by_light
from diffpillars.models.scenes.diffusion_pillars.pictures.plain_picture import PlainPicture
from diffpillars.models.scenes.diffusion_pillars.sizes import check_shape
from diffpillars.structures import Camera, Size

DISTANCE = math.hypot(*NOMINAL_EYE)
ELEVATION = math.asin(NOMINAL_EYE[2] / DISTANCE)
AZIMUTH = math.atan2(NOMINAL_EYE[1], NOMINAL_EYE[0])
# Of CLEVR's distance, elevation and azimuth: their standard deviations, and what lies beyond them.
JITTER = np.array([0.3, 0.025, 0.04])
UNUSUAL_POSE = np.array([1.0, 0.075, 0.25])
# A round finds the objects and aligns their render. In each, sizes count as CLEVR's within this.
SIZE_MARGINS = 0.1, 0.04
CROP_SIZE_MARGINS = 0.25, 0.1  # wider, because only the sizes can correct a crop's zoom
# These are shares by which a picture's sides seem to differ from the frame's. Below the first, one
# of the frame's shape is the whole frame. Below the second, any picture may be. That is twice the
# most that was seen in whole frames of generated validation scenes.
WHOLE_MARGIN = 0.1
STRETCHED_MARGIN = 0.14


@dataclass(frozen=True)
class Guess:
    """A Gaussian over a camera's six unknowns.

    They are its distance, elevation and azimuth beyond the nominal ones, the logarithm of the
    picture's width over the whole frame's, and the offset of the picture's centre in frame widths.
    """

    mean: np.ndarray
    std: np.ndarray
    size: Size  # of the picture
    stretch: float = 1.0  # the vertical focal length over the horizontal one

    @classmethod
    def whole(cls, picture: PlainPicture) -> Self:
        """That the picture is the whole frame, stretched to its shape."""
        mean, std = _pose(picture)
        return cls(np.pad(mean, (0, 3)), np.pad(std, (0, 3)), picture.size, _stretch(picture))

    @classmethod
    def crop(cls, picture: PlainPicture) -> Self:
        """That the picture has square pixels, and shows any part of the view."""
        mean, std = picture.hunch
        log_widths = mean[SIDES] - (0, math.log(_stretch(picture)))
        log_width = np.average(log_widths, weights=std[SIDES] ** -2)
        pose, pose_std = _pose(picture)
        return cls(
            np.array([*pose, log_width, *mean[OFFSET]]),
            np.array([*pose_std, std[SIDES].max(), *std[OFFSET]]),
            picture.size,
        )

    @property
    def is_crop(self) -> bool:
        """Whether the picture's share of the frame's width is among the unknowns."""
        return bool(self.std[3] > 0)

    def camera(self, deviations: np.ndarray | float = 0) -> Camera:
        """The camera whose unknowns lie so many standard deviations from the mean."""
        *pose, log_width, across, down = self.mean + self.std * deviations
        distance, elevation, azimuth = np.add(pose, (DISTANCE, ELEVATION, AZIMUTH))
        reach = distance * math.cos(elevation)
        eye = reach * math.cos(azimuth), reach * math.sin(azimuth), distance * math.sin(elevation)
        height, width = self.size
        frame = width / math.exp(log_width) * np.array([1, self.stretch])  # its width, in pixels
        camera = Camera.look_at(eye, focal=1, width=width, height=height)
        focal = FOCAL_PER_WIDTH * frame
        principal = camera.principal - frame * (across, down)
        return replace(camera, focal=focal.tolist(), principal=principal.tolist(), estimated=True)


class Estimate(NamedTuple):
    camera: Camera
    explained: float  # how much of the picture the last round's render explained


def camera_of(image: Tensor, model: Any) -> Camera:
    """The camera of an image, margins included, by a `DiffusionPillars` that renders CLEVR."""
    check_shape(Size.of(image))
    picture = PlainPicture.of(image)
    return picture.original_camera(estimate_camera(picture, model).camera, Size.of(image))


@torch.no_grad()
def estimate_camera(picture: PlainPicture, model: Any) -> Estimate:
    """The refined guess under which the model's render explains most of the picture."""
    estimates = (_refined(guess, picture.image, model) for guess in guesses(picture))
    return max(estimates, key=lambda estimate: estimate.explained)


def guesses(picture: PlainPicture) -> list[Guess]:
    """That the picture is the whole frame, that it is a crop, or both."""
    whole = Guess.whole(picture)
    crop = Guess.crop(picture)
    lack = abs(picture.hunch.mean[SIDES]).max()
    if abs(whole.stretch - 1) < 0.01 and lack < WHOLE_MARGIN:
        return [whole]
    return [crop, whole] if lack < STRETCHED_MARGIN else [crop]


def _stretch(picture: PlainPicture) -> float:
    height, width = picture.size
    return height / width * OFFICIAL_SIZE[0] / OFFICIAL_SIZE[1]


def _pose(picture: PlainPicture) -> tuple[np.ndarray, np.ndarray]:
    """The mean and deviation of the pose. Within CLEVR's jitter, the network knows no better."""
    mean = picture.hunch.mean[POSE]
    is_unusual = abs(mean) > UNUSUAL_POSE
    std = np.where(is_unusual, np.maximum(picture.hunch.std[POSE], JITTER), JITTER)
    std[2] = 0  # alignment cannot see the azimuth
    return np.where(is_unusual, mean, 0), std


def _refined(guess: Guess, image: Tensor, model: Any) -> Estimate:
    """The guess's camera, after it has moved until the objects' render lies on the image."""
    deviations = np.zeros(len(guess.mean))
    for margin in CROP_SIZE_MARGINS if guess.is_crop else SIZE_MARGINS:
        scene = scene_in(image, guess.camera(deviations), model)
        pictures = Comparison.of(image, scene, model)
        if not scene.objects:
            return Estimate(scene.camera, pictures.explained)
        uses_sizes = guess.is_crop or have_usual_sizes(scene, margin)
        size_margin = margin if uses_sizes else 0
        deviations = aligned(deviations, guess.camera, scene, *pictures, size_margin).clip(-4, 4)
    camera = guess.camera(deviations)
    if not uses_sizes:
        distance = distance_by_light(
            image, scene_in(image, camera, model), DISTANCE + guess.mean[0]
        )
        position = np.multiply(distance / math.hypot(*camera.position), camera.position)
        camera = replace(camera, position=position.tolist())
    return Estimate(camera, pictures.explained)

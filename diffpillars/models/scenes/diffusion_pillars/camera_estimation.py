"""Estimates the camera of a CLEVR picture that comes without one.

A small network guesses it. The objects that are found under that guess are rendered, and the camera
is moved until that render lies on the picture. CLEVR's objects stand on the ground and have one of
two sizes, which fixes the distance and the elevation. The azimuth can hardly be seen, and keeps its
usual value.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diffpillars.datasets.clevr.records import FOCAL_PER_WIDTH, NOMINAL_EYE, OFFICIAL_SIZE
from diffpillars.images import resize
from diffpillars.models.scenes.diffusion_pillars import camera_network
from diffpillars.models.scenes.diffusion_pillars.agreement import Comparison
from diffpillars.models.scenes.diffusion_pillars.alignment import aligned
from diffpillars.structures import Camera

DISTANCE = math.hypot(*NOMINAL_EYE)
ELEVATION = math.asin(NOMINAL_EYE[2] / DISTANCE)
AZIMUTH = math.atan2(*NOMINAL_EYE[1::-1])
ROUNDS = 2  # of finding the objects and aligning their render
# A picture is the whole frame if it has its shape and seems to lack less than the first share of
# its sides. One of another shape may be the whole frame, stretched, up to the second.
WHOLE_MARGIN = 0.1
STRETCHED_MARGIN = 0.3


@dataclass(frozen=True)
class Guess:
    """A Gaussian over a camera's five unknowns.

    They are its distance and elevation beyond the nominal ones, the logarithm of the picture's
    width over the whole frame's, and the offset of the picture's centre in frame widths.
    """

    mean: np.ndarray
    std: np.ndarray
    size: tuple[int, int]  # the picture's height and width
    stretch: float = 1.0  # the vertical focal length over the horizontal one

    def camera(self, deviations: np.ndarray) -> Camera:
        """The camera whose unknowns lie so many standard deviations from the mean."""
        distance, elevation, log_width, *offset = self.mean + self.std * deviations
        distance = DISTANCE + distance
        elevation = ELEVATION + elevation
        height, width = self.size
        across = distance * math.cos(elevation)
        eye = across * math.cos(AZIMUTH), across * math.sin(AZIMUTH), distance * math.sin(elevation)
        frame = width / math.exp(log_width) * np.array([1, self.stretch])  # its width, in pixels
        camera = Camera.look_at(eye, focal=1, width=width, height=height)
        focal = FOCAL_PER_WIDTH * frame
        principal = camera.principal - frame * offset
        return replace(camera, focal=focal.tolist(), principal=principal.tolist(), estimated=True)


@torch.no_grad()
def estimate_camera(image: Tensor, model: Any) -> Camera:
    """`model` is a `DiffusionPillars` that renders CLEVR closely."""
    fits = (_refined(guess, image, model) for guess in _guesses(image))
    return max(fits, key=lambda fit: fit[1])[0]


def _guesses(image: Tensor) -> list[Guess]:
    """That the picture is the whole frame, that it is a crop with square pixels, or both."""
    with torch.autocast("cpu", enabled=False):
        outputs = camera_network.bundled_network()(resize(image, camera_network.SIZE).cpu()[None])
    mean, std = (x[0].double().numpy() for x in outputs)
    spreads = np.array(camera_network.SPREADS)  # which bound its guesses about other pictures
    mean = mean.clip(-6 * spreads, 6 * spreads)
    std = std.clip(1e-3 * spreads, spreads)

    size = (image.shape[1], image.shape[2])
    log_sides = mean[2:4]
    stretch = size[0] / size[1] * OFFICIAL_SIZE[0] / OFFICIAL_SIZE[1]
    # For the whole frame, CLEVR's own jitter is about as narrow as the guess, and cannot be misled.
    whole = Guess(np.zeros(5), np.pad(spreads[:2], (0, 3)), size, stretch)
    log_width = np.average(log_sides - (0, math.log(stretch)), weights=std[2:4] ** -2)
    crop = Guess(
        np.array([*mean[:2], min(log_width, WHOLE_MARGIN), *mean[4:]]),
        np.array([*std[:2], std[2:4].min(), *std[4:]]),
        size,
    )
    if abs(stretch - 1) < 0.01:
        return [whole] if log_width > -WHOLE_MARGIN else [crop, whole]
    return [crop, whole] if abs(log_sides).max() < STRETCHED_MARGIN else [crop]


def _refined(guess: Guess, image: Tensor, model: Any) -> tuple[Camera, float]:
    """The camera, and how much of the picture the last round's render explained."""
    deviations = np.zeros(len(guess.mean))
    for _ in range(ROUNDS):
        scene = model.predict_images([image], guess.camera(deviations))[0].scene
        pictures = Comparison.of(image, scene, model)
        if scene.objects:
            deviations = aligned(deviations, guess.camera, scene, *pictures).clip(-4, 4)
    return guess.camera(deviations), pictures.explained

"""Estimates the camera of a CLEVR picture that comes without one.

A small network guesses it. The objects that are found under that guess are rendered, and the camera
is moved until that render lies on the picture. CLEVR's objects stand on the ground and have one of
two sizes, which fixes the distance and the elevation. The azimuth can hardly be seen, and keeps its
usual value.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from diffpillars.datasets.clevr.records import (
    FOCAL_PER_WIDTH,
    NOMINAL_EYE,
    OFFICIAL_SIZE,
)
from diffpillars.images import resize
from diffpillars.models.diffusion_pillars import camera_network
from diffpillars.models.diffusion_pillars.alignment import aligned
from diffpillars.structures import Camera

DISTANCE = math.hypot(*NOMINAL_EYE)
ELEVATION, AZIMUTH = math.asin(NOMINAL_EYE[2] / DISTANCE), math.atan2(*NOMINAL_EYE[1::-1])
ROUNDS = 2  # of finding the objects and aligning their render
WHOLE_MARGIN = 0.1  # a picture that seems to lack less of the frame's sides may be the whole of it


@dataclass(frozen=True)
class Guess:
    """A Gaussian over five numbers, which are the network's but for the picture's height."""

    mean: np.ndarray
    std: np.ndarray
    size: tuple[int, int]  # the picture's height and width
    stretch: float = 1.0  # the vertical focal length over the horizontal one

    @classmethod
    def of(cls, image: Tensor) -> Self:
        small = resize(image, camera_network.SIZE).cpu()[None]
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            mean, std = (x[0].double().numpy() for x in camera_network.bundled_network()(small))
        spreads = np.array(camera_network.SPREADS)  # which bound its guesses about other pictures
        mean, std = mean.clip(-6 * spreads, 6 * spreads), std.clip(1e-3 * spreads, spreads)
        size = image.shape[1], image.shape[2]
        shape = math.log(size[0] / size[1] * OFFICIAL_SIZE[0] / OFFICIAL_SIZE[1])
        # Pixels are square, unless the whole frame was plainly stretched to another shape.
        is_stretched = abs(shape) > 2 * WHOLE_MARGIN and abs(mean[2:4]).max() < WHOLE_MARGIN
        widths, weights = mean[2:4] - (0, 0 if is_stretched else shape), std[2:4] ** -2
        mean[2], std[2] = min(np.average(widths, weights=weights), WHOLE_MARGIN), std[2:4].min()
        if is_stretched or (abs(shape) < 0.01 and mean[2] > -WHOLE_MARGIN):
            mean[2:], std[2:] = 0, 0
            return cls(np.delete(mean, 3), np.delete(std, 3), size, math.exp(shape))
        return cls(np.delete(mean, 3), np.delete(std, 3), size)

    def camera(self, scores: np.ndarray) -> Camera:
        """The camera whose numbers lie so many standard deviations from the mean."""
        values = self.mean + self.std * scores
        (distance, elevation, log_width, *offset), (height, width) = values, self.size
        distance, elevation = DISTANCE + distance, ELEVATION + elevation
        across = distance * math.cos(elevation)
        eye = across * math.cos(AZIMUTH), across * math.sin(AZIMUTH), distance * math.sin(elevation)
        frame = width / math.exp(log_width) * np.array([1, self.stretch])  # its width, in pixels
        camera = Camera.look_at(eye, focal=1, width=width, height=height)
        focal, principal = FOCAL_PER_WIDTH * frame, camera.principal - frame * offset
        return replace(camera, focal=focal.tolist(), principal=principal.tolist(), estimated=True)


def estimate_camera(image: Tensor, model: Any) -> Camera:
    """`model` is a `DiffusionPillars` that renders CLEVR closely."""
    guess = Guess.of(image)
    scores = np.zeros(len(guess.mean))
    for _ in range(ROUNDS):
        scene = model.predict_images([image], guess.camera(scores))[0].scene
        if scene.objects:
            size = model.size_for(scene.camera)
            drawn = model.render(scene, scene.camera.resized(*size[::-1]))
            scores = aligned(scores, guess.camera, scene, drawn.cpu(), image.cpu()).clip(-4, 4)
    return guess.camera(scores)

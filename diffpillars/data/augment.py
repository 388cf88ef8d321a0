"""Flips and crops. A view's camera, boxes, outlines and depth all follow its image."""

import math
from dataclasses import replace

import numpy as np
from torch.nn import functional as F

from diffpillars.data.samples import View

CROP_SPREAD, CROP_SHIFT = 0.4, 0.1  # GUPNet's standard deviations, as shares of the image's size


def flipped(view: View) -> View:
    """The mirror image. Its scene is mirrored in an upright plane through the world's origin.

    That plane runs along the optical axis, so the camera keeps its heading.
    """
    scene, camera = view.truth, view.truth.camera
    heading = math.atan2(camera.rotation[0][0], -camera.rotation[0][1])
    cos, sin = math.cos(2 * heading), math.sin(2 * heading)
    mirror = np.array([[cos, sin, 0], [sin, -cos, 0], [0, 0, 1]])
    camera = replace(
        camera,
        principal=(camera.width - camera.principal[0], camera.principal[1]),
        position=mirror @ camera.position,
        rotation=np.diag([-1, 1, 1]) @ camera.rotation @ mirror,
    )
    objects = tuple(
        replace(item, box=(x, y, z, *item.box[3:6], 2 * heading - item.box[6]))
        for item in scene.objects
        for x, y, z in [mirror @ item.box[:3]]
    )
    lamps = tuple(mirror @ lamp for lamp in scene.lamps)
    depth, outlines = view.depth, view.outlines
    if outlines is not None:
        outlines = outlines[:, [2, 1, 0, 3]]
        outlines[:, ::2] = camera.width - 1 - outlines[:, ::2]
    return View(
        view.image.flip(-1),
        replace(scene, camera=camera, objects=objects, lamps=lamps),
        None if depth is None else depth.flip(-1),
        outlines,
        view.obscure,
        view.cars and view.cars.mirrored(camera.width),
    )


def cropped(view: View, left: int, top: int, width: int, height: int) -> View:
    """A window of the image, black where it lies outside. The scene stays, and so do 2D sizes."""
    camera, depth, outlines = view.truth.camera, view.depth, view.outlines
    borders = -left, left + width - camera.width, -top, top + height - camera.height
    return View(
        F.pad(view.image, borders),
        replace(view.truth, camera=camera.cropped(left, top, width, height)),
        None if depth is None else F.pad(depth, borders),
        None if outlines is None else outlines - outlines.new_tensor([left, top] * 2),
        view.obscure,
        view.cars and view.cars.in_pixels((1, 1), (-left, -top)),
    )


def randomly_cropped(view: View, rng: np.random.Generator) -> View:
    """A window of the image's shape, from 0.6 to 1.4 times its size, and up to a fifth aside."""
    whole = np.array(view.truth.camera.size[::-1])
    size = whole * (1 + CROP_SPREAD * np.clip(rng.normal(), -1, 1))
    center = whole * (0.5 + CROP_SHIFT * rng.normal(size=2).clip(-2, 2))
    return cropped(view, *map(round, center - size / 2), *map(round, size))

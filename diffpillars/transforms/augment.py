"""Flips and crops. A sample's camera, labels and depth all follow its image."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from diffpillars.errors import InputError
from diffpillars.structures import Instances, Sample

# GUPNet's standard deviations of a crop's size and place, as shares of the image's size.
CROP_SPREAD = 0.4
CROP_SHIFT = 0.1


def flipped(sample: Sample) -> Sample:
    """A sample's mirror image. Its world is mirrored in an upright plane through the origin.

    That plane runs along the optical axis, so the camera keeps its heading.
    """
    camera = sample.camera
    heading = camera.heading
    cos = math.cos(2 * heading)
    sin = math.sin(2 * heading)
    mirror = np.array([[cos, sin, 0], [sin, -cos, 0], [0, 0, 1]])
    lidar: Any = None
    if camera.lidar is not None:
        lidar = np.diag([-1, 1, 1]) @ camera.lidar @ np.diag([1, -1, 1, 1])
    camera = replace(
        camera,
        principal=(camera.width - camera.principal[0], camera.principal[1]),
        position=mirror @ camera.position,
        rotation=np.diag([-1, 1, 1]) @ camera.rotation @ mirror,
        lidar=lidar,
    )
    objects = mirrored(sample.instances, camera.width, sample.keypoint_flip)
    centers, sizes, yaws = objects.boxes.double().split(3, dim=1)
    boxes = torch.cat([centers @ torch.from_numpy(mirror), sizes, 2 * heading - yaws], dim=1)
    return replace(
        sample,
        image=sample.image.flip(-1),
        camera=camera,
        instances=replace(objects, boxes=boxes),
        depth=None if sample.depth is None else sample.depth.flip(-1),
        lamps=tuple(tuple((mirror @ lamp).tolist()) for lamp in sample.lamps),
        edit=None if sample.edit is None else flipped(sample.edit),
    )


def mirrored(objects: Instances, width: int, keypoint_flip: tuple[int, ...]) -> Instances:
    """The objects' poses and 2D labels in the mirror image. Their world boxes do not change."""
    objects = objects.warped((-1, 1), (width - 1, 0))
    if objects.poses is not None:
        objects = replace(objects, poses=objects.poses * torch.tensor([1, -1, -1, -1, 1, 1]))
    if objects.keypoints is None:
        return objects
    if len(keypoint_flip) != objects.keypoints.shape[1]:
        raise InputError("flipping keypoints needs the sample's keypoint_flip, one for each")
    return replace(objects, keypoints=objects.keypoints[:, keypoint_flip])


def cropped(sample: Sample, left: int, top: int, width: int, height: int) -> Sample:
    """A window of the image, which is black where it reaches outside. The 3D labels stay."""
    camera = sample.camera
    borders = -left, left + width - camera.width, -top, top + height - camera.height
    return replace(
        sample,
        image=F.pad(sample.image, borders),
        camera=camera.cropped(left, top, width, height),
        instances=sample.instances.warped((1, 1), (-left, -top)),
        depth=None if sample.depth is None else F.pad(sample.depth, borders),
    )


def randomly_cropped(sample: Sample, rng: np.random.Generator) -> Sample:
    """A window of the image's shape, 0.6 to 1.4 times its size, shifted by up to a fifth of it."""
    whole = np.array([sample.camera.width, sample.camera.height])
    sides = whole * (1 + CROP_SPREAD * np.clip(rng.normal(), -1, 1))
    center = whole * (0.5 + CROP_SHIFT * rng.normal(size=2).clip(-2, 2))
    left, top = center - sides / 2
    width, height = sides
    return cropped(sample, round(left), round(top), round(width), round(height))

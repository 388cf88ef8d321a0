"""Landmarks: the vertices of the template meshes at which the labelled keypoints lie."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from diffpillars.structures import Sample
from diffpillars.structures.meshes import Mesh, apply_poses, at_origin


class Landmarks(NamedTuple):
    vertices: Tensor  # [T, K]: for each template, each keypoint's vertex, or -1 if it is not known
    wheels: tuple[int, ...] = ()  # the four keypoints that mark the wheels, if there are any


def vote_landmarks(samples: Iterable[Sample], templates: Mesh) -> Tensor:
    """``[T, K]``: for each keypoint, the vertex that most often projects nearest to its label.

    This is GSNet's rule. All templates get the same vertices.
    """
    ballots = []
    for sample in samples:
        cars = sample.instances
        posed = apply_poses(templates.vertices[cars.ids], cars.poses)
        pixels = at_origin(sample.camera).project(posed)[..., :2]
        labels = cars.keypoints[..., :2].to(pixels)
        # The quicker mode subtracts squares, which in a large image loses whole pixels.
        gaps = torch.cdist(labels, pixels, compute_mode="donot_use_mm_for_euclid_dist")
        ballots.append(gaps.argmin(dim=-1).where(cars.keypoints[..., 2] > 0, -1))
    votes = torch.cat(ballots).T
    winners = [int(own[own >= 0].mode().values) if (own >= 0).any() else -1 for own in votes]
    return torch.tensor(winners).expand(len(templates.vertices), -1)

"""Landmarks: the vertices of the template meshes at which the labelled keypoints lie."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from diffpillars.datasets.base import INSPECTED_SAMPLES, DatasetSubset, DetectionDataset
from diffpillars.datasets.fingerprint import evenly_spaced
from diffpillars.errors import InputError
from diffpillars.structures import Sample
from diffpillars.structures.meshes import Mesh, apply_poses, at_origin


class Landmarks(NamedTuple):
    vertices: Tensor  # [T, K]: for each template, each keypoint's vertex, or -1 if it is not known
    wheels: tuple[int, ...] = ()  # the four keypoints that mark the wheels, if there are any


@runtime_checkable
class HasLandmarks(Protocol):
    """A data set that knows its own landmarks."""

    def landmarks(self) -> Landmarks:
        """Where the keypoints lie on the data set's `templates`."""


def landmarks_of(dataset: DetectionDataset) -> Landmarks:
    """A data set's own landmarks, or else the voted ones. A subset has those of its whole."""
    if isinstance(dataset, HasLandmarks):
        return dataset.landmarks()
    if isinstance(dataset, DatasetSubset):
        return landmarks_of(dataset.whole)
    return voted_landmarks(dataset)


def voted_landmarks(dataset: DetectionDataset) -> Landmarks:
    """The landmarks for which up to 100 of a data set's samples vote, with no wheels."""
    if dataset.templates is None:
        raise InputError(f"{dataset.name} has no template meshes, and so no landmarks")
    samples = (dataset[index] for index in evenly_spaced(len(dataset), INSPECTED_SAMPLES))
    return Landmarks(vote_landmarks(samples, dataset.templates))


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
    winners = []
    for votes in torch.cat(ballots).T:  # of one keypoint
        cast = votes[votes >= 0]
        winners.append(int(cast.mode().values) if len(cast) else -1)
    return torch.tensor(winners).expand(len(templates.vertices), -1)

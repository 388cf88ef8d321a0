"""BAAM as published for ApolloCar3D, for Pascal3D+, and shrunk for generated streets."""

from diffpillars.datasets.apollo.streets import SIZE
from diffpillars.models.meshes.baam.config import BaamConfig
from diffpillars.models.meshes.rcnn.presets import (
    BAAM_TRAINING,
    PASCAL,
    STREETS_RCNN,
    STREETS_TRAINING,
)
from diffpillars.models.recipe import Recipe


def apollo_baam() -> Recipe:
    """BAAM's published model: 20 epochs of boxes, 20 with keypoints, and 30 of everything."""
    return Recipe(BaamConfig(), BAAM_TRAINING)


def pascal_baam() -> Recipe:
    """BAAM's published network and schedule, for the cars of Pascal3D+."""
    return Recipe(BaamConfig(**PASCAL), BAAM_TRAINING)


def streets_baam() -> Recipe:
    """A tiny model for generated streets. It downloads nothing."""
    return Recipe(BaamConfig(SIZE, STREETS_RCNN, keypoints_from=0, solids_from=0), STREETS_TRAINING)


PRESETS = {"apollo-baam": apollo_baam, "pascal-baam": pascal_baam, "streets-baam": streets_baam}

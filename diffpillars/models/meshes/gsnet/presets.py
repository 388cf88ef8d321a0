"""GSNet for ApolloCar3D and for Pascal3D+, and shrunk for generated streets."""

from dataclasses import replace

from diffpillars.datasets.apollo.streets import SIZE
from diffpillars.models.meshes.gsnet.config import GsnetConfig, LossWeights
from diffpillars.models.meshes.rcnn.presets import (
    BAAM_TRAINING,
    PASCAL,
    STREETS_RCNN,
    STREETS_TRAINING,
)
from diffpillars.models.recipe import Recipe, TrainConfig


def apollo_gsnet() -> Recipe:
    """GSNet's published network, with its release's steps and milestones, trained by Adam."""
    training = TrainConfig(
        steps=150_000,
        batch_size=1,
        learning_rate=1e-4,
        drops=(4 / 15, 12 / 15),
        ema_decay=0.0,
        optimizer="adam",
        flip=0.5,
    )
    return Recipe(GsnetConfig(), training)


def pascal_gsnet() -> Recipe:
    """GSNet's published network for the cars of Pascal3D+, on the schedule of pascal-baam."""
    return Recipe(GsnetConfig(**PASCAL), BAAM_TRAINING)


def streets_gsnet() -> Recipe:
    """A tiny model for generated streets. It downloads nothing."""
    rcnn = replace(STREETS_RCNN, pyramid="fpn", min_probability=0.2)
    losses = LossWeights(coplanar_cars=0.5)  # at 5, it drowns the other terms in so short a run
    return Recipe(GsnetConfig(SIZE, rcnn, losses=losses), STREETS_TRAINING)


PRESETS = {
    "apollo-gsnet": apollo_gsnet,
    "pascal-gsnet": pascal_gsnet,
    "streets-gsnet": streets_gsnet,
}

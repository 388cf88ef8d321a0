"""BAAM as published for ApolloCar3D, and shrunk for generated streets."""

from dataclasses import replace

from diffpillars.datasets.apollo.streets import SIZE
from diffpillars.models import schedules
from diffpillars.models.baam.config import BaamConfig, RcnnConfig
from diffpillars.models.recipe import Recipe, TrainConfig


def apollo_baam() -> Recipe:
    """BAAM's published model: 20 epochs of boxes, 20 with keypoints, and 30 of everything."""
    training = TrainConfig(
        steps=71_400,
        batch_size=4,
        learning_rate=1e-4,
        weight_decay=0.01,
        drops=(6 / 7,),
        max_grad_norm=1e9,
        ema_decay=0.0,
        flip=0.5,
        brightness=0.3,
    )
    return Recipe(BaamConfig(), training)


def streets_baam() -> Recipe:
    """A tiny model for generated streets. It downloads nothing."""
    rcnn = RcnnConfig(
        schedules.SMALL_BACKBONE,
        imagenet=False,
        anchors=(20, 40, 80),
        width=48,
        pyramid_layers=1,
        proposals=(100, 100),
        rois=24,
        box_width=128,
        classify=False,
        keypoint_side=7,
        keypoint_width=64,
        keypoint_layers=2,
        candidates=24,
        min_probability=0.1,
    )
    model = BaamConfig(SIZE, rcnn, keypoints_from=0, solids_from=0)
    return Recipe(model, replace(schedules.COMPARISON, steps=600, augment=False, max_grad_norm=5.0))


PRESETS = {"apollo-baam": apollo_baam, "streets-baam": streets_baam}

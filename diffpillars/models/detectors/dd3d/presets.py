"""DD3D as published for KITTI, shrunk to overfit a few frames, and for CLEVR."""

from dataclasses import replace

from diffpillars.models.detectors import schedules
from diffpillars.models.detectors.dd3d.config import DD3DConfig
from diffpillars.models.recipe import Recipe, TrainConfig
from diffpillars.nn.backbones import BackboneConfig

# The release's length, width and height of KITTI's Car, Pedestrian and Cyclist.
KITTI_SIZES = (3.892, 1.619, 1.530), (0.820, 0.628, 1.768), (1.771, 0.569, 1.724)


def kitti_dd3d() -> Recipe:
    """DD3D's published recipe for DLA-34, but from ImageNet's weights."""
    model = DD3DConfig(
        **schedules.KITTI,
        image_size=(1280, 384),
        sizes=KITTI_SIZES,
        min_score=0.05,
        backbone=BackboneConfig("dla34"),
    )
    training = TrainConfig(
        steps=25_000,
        batch_size=64,
        learning_rate=2e-3,
        optimizer="sgd",
        weight_decay=1e-4,
        warmup_steps=2000,
        drops=(21_500 / 25_000, 24_000 / 25_000),
        max_grad_norm=1e9,
        ema_decay=0.0,
        flip=0.5,
        crop=1.0,
        brightness=0.2,
        saturation=0.2,
        contrast=0.2,
        repeat_threshold=0.4,
    )
    return Recipe(model, training)


def overfit_dd3d() -> Recipe:
    """A small model that learns a few KITTI frames by heart."""
    model = replace(
        kitti_dd3d().model,
        image_size=schedules.OVERFIT_SIZE,
        backbone=replace(schedules.SMALL_BACKBONE, stages=2),
        head_width=64,
        tower_layers=2,
        level_cuts=(32, 64),
        depth_means=(80, 25, 15),
        depth_stds=(50, 15, 10),
    )
    return Recipe(model, schedules.OVERFITTING)


def clevr_dd3d() -> Recipe:
    """A small model for generated scenes, at the budget of `diffpillars compare`."""
    model = replace(
        overfit_dd3d().model,
        **schedules.CLEVR,
        ground=0.0,
        usual_depth=11.0,
        depth_means=(0, 0, 0),
        depth_stds=(3, 3, 3),
    )
    return Recipe(model, schedules.COMPARISON)


PRESETS = {"kitti-dd3d": kitti_dd3d, "overfit-dd3d": overfit_dd3d, "clevr-dd3d": clevr_dd3d}

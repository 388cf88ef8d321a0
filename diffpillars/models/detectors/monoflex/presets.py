"""MonoFlex as published for KITTI, shrunk to overfit a few frames, and for CLEVR."""

from dataclasses import replace

from diffpillars.models.detectors import schedules
from diffpillars.models.detectors.monoflex.config import MonoFlexConfig
from diffpillars.models.recipe import Recipe, TrainConfig
from diffpillars.nn.backbones import BackboneConfig

# The release's mean length, width and height of KITTI's Car, Pedestrian and Cyclist.
KITTI_SIZES = (3.884, 1.6286, 1.5261), (0.8423, 0.6602, 1.7607), (1.7635, 0.5968, 1.7372)


def kitti_monoflex() -> Recipe:
    """MonoFlex's published recipe."""
    model = MonoFlexConfig(
        **schedules.KITTI,
        image_size=(1280, 384),
        sizes=KITTI_SIZES,
        min_score=0.2,
        backbone=BackboneConfig("dla34"),
        **MonoFlexConfig.release_conventions,
    )
    training = TrainConfig(
        steps=schedules.kitti_steps(100, 8),
        batch_size=8,
        learning_rate=3e-4,
        betas=(0.9, 0.99),
        weight_decay=1e-5,
        drops=(0.8, 0.9),
        max_grad_norm=1e9,
        ema_decay=0.0,
        flip=0.5,
    )
    return Recipe(model, training)


def overfit_monoflex() -> Recipe:
    """A small model that learns a few KITTI frames by heart."""
    model = replace(
        kitti_monoflex().model.with_published(False),
        image_size=(448, 128),  # at 416, two cars of frame 000006 peak in adjacent cells
        backbone=replace(schedules.SMALL_BACKBONE, stages=2),
        head_width=32,
        confidence="exponential",
    )
    return Recipe(model, schedules.OVERFITTING)


def clevr_monoflex() -> Recipe:
    """A small model for generated scenes, at the budget of `diffpillars compare`."""
    model = replace(overfit_monoflex().model, **schedules.CLEVR, ground=0.0, usual_depth=11.0)
    return Recipe(replace(model, ensemble="hard"), schedules.COMPARISON)


PRESETS = {
    "kitti-monoflex": kitti_monoflex,
    "overfit-monoflex": overfit_monoflex,
    "clevr-monoflex": clevr_monoflex,
}

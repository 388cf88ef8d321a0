"""Each RoI detector as published for KITTI, shrunk to overfit a few frames, and for CLEVR."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from diffpillars.models.detectors import schedules
from diffpillars.models.detectors.roi.config import RoiConfig
from diffpillars.models.recipe import Recipe, TrainConfig
from diffpillars.nn.backbones import BackboneConfig

# The releases' mean length, width and height of KITTI's Car, Pedestrian and Cyclist.
KITTI_SIZES = (
    (3.88311640418, 1.62856739989, 1.52563191462),
    (0.84422524, 0.66068622, 1.76255119),
    (1.76282397, 0.59706367, 1.73698127),
)


def _published(epochs: int, batch_size: int, learning_rate: float) -> TrainConfig:
    return TrainConfig(
        steps=schedules.kitti_steps(epochs, batch_size),
        batch_size=batch_size,
        learning_rate=learning_rate,
        optimizer="adam",
        weight_decay=1e-5,
        warmup_steps=schedules.kitti_steps(5, batch_size),
        drops=(90 / epochs, 120 / epochs),
        max_grad_norm=1e9,
        ema_decay=0.0,
        flip=0.5,
        crop=0.5,
    )


def kitti_gupnet() -> Recipe:
    """GUPNet's published recipe."""
    model = RoiConfig(
        **schedules.KITTI,
        image_size=(1280, 384),
        sizes=KITTI_SIZES,
        min_score=0.2,
        backbone=BackboneConfig("dla34"),
        depth_head="projected",
        usual_depth=45.0,
        **RoiConfig.release_conventions,
    )
    return Recipe(model, _published(140, 32, 1.25e-3))


def kitti_deviant() -> Recipe:
    """DEVIANT's published recipe."""
    model = replace(kitti_gupnet().model, backbone=BackboneConfig("dla34", equivariant=True))
    return Recipe(model, _published(140, 12, 1.25e-3))


def kitti_did_m3d() -> Recipe:
    """DID-M3D's published recipe. It needs depth maps or LiDAR."""
    model = replace(kitti_gupnet().model, depth_head="decoupled", task_periods=150)
    return Recipe(model, _published(150, 16, 1e-3))


def _small(model: RoiConfig) -> RoiConfig:
    backbone = replace(schedules.SMALL_BACKBONE, stages=2, equivariant=model.backbone.equivariant)
    sizes: Any = tuple(tuple(round(side, 3) for side in size) for size in model.sizes)
    return replace(model.with_published(False), backbone=backbone, head_width=64, sizes=sizes)


def _family(name: str, published: Callable[[], Recipe]) -> dict[str, Callable[[], Recipe]]:
    def overfit() -> Recipe:
        """A small model that learns a few KITTI frames by heart. It needs no depth."""
        model = replace(_small(published().model), image_size=schedules.OVERFIT_SIZE)
        return Recipe(replace(model, depth_from="boxes", peak_prior=-4.6), schedules.OVERFITTING)

    def clevr() -> Recipe:
        """A small model for generated scenes, at the budget of `diffpillars compare`."""
        model = replace(_small(published().model), **schedules.CLEVR)
        model = replace(model, usual_depth=10.0, surface_reach=1.5, ground=0.0, head_norm=False)
        model = replace(model, ground_gap=model.depth_head == "projected")
        return Recipe(model, schedules.COMPARISON)

    return {f"kitti-{name}": published, f"overfit-{name}": overfit, f"clevr-{name}": clevr}


PRESETS = (
    _family("gupnet", kitti_gupnet)
    | _family("deviant", kitti_deviant)
    | _family("did-m3d", kitti_did_m3d)
)

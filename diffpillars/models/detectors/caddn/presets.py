"""CaDDN as published for KITTI, shrunk to overfit a few frames, and for CLEVR."""

from dataclasses import replace
from typing import Any

from diffpillars.models.detectors import schedules
from diffpillars.models.detectors.caddn.config import CaDDNConfig
from diffpillars.models.recipe import Recipe, TrainConfig
from diffpillars.models.scenes.diffusion_pillars.presets import clevr_tiny
from diffpillars.nn.backbones import BackboneConfig
from diffpillars.nn.bev_encoder import EncoderConfig
from dp_kernels import DepthBins, VoxelGrid

KITTI_BOUNDS = ((2.0, -30.08, -3.0), (46.8, 30.08, 1.0))
KITTI_DEPTHS = (2.0, 46.8)
SMALL: dict[str, Any] = {"widths": (64, 96), "layers": 2, "merged_width": 64, "norm_momentum": 0.1}


def kitti_caddn() -> Recipe:
    """CaDDN's published recipe. It needs depth maps or LiDAR."""
    encoder = EncoderConfig(
        VoxelGrid(*KITTI_BOUNDS, (280, 376, 25)),
        DepthBins(*KITTI_DEPTHS, 80),
        aspp_rates=(12, 24, 36),
        backbone=BackboneConfig("resnet101", dilated=True),
        lifted_stages=1,
        deeplab_head=True,
        sampling="2021",
    )
    model = CaDDNConfig(
        **schedules.KITTI,
        image_size=(1248, 384),
        sizes=((3.9, 1.6, 1.56), (0.8, 0.6, 1.73), (1.76, 0.6, 1.73)),
        bottoms=(-1.78, -0.6, -0.6),
        matches=((0.45, 0.6), (0.35, 0.5), (0.35, 0.5)),
        min_score=0.1,
        encoder=encoder,
        **CaDDNConfig.release_conventions,
        frame="lidar",
    )
    training = TrainConfig(
        steps=schedules.kitti_steps(80, 4),
        batch_size=4,
        learning_rate=1e-3,
        betas=(0.95, 0.99),
        weight_decay=0.01,
        one_cycle=0.4,
        max_grad_norm=10.0,
        ema_decay=0.0,
        flip=0.5,
    )
    return Recipe(model, training)


def overfit_caddn() -> Recipe:
    """A small model that learns a few KITTI frames by heart. It needs no depth."""
    grid = VoxelGrid(*KITTI_BOUNDS, (96, 128, 6))
    bins = DepthBins(*KITTI_DEPTHS, 40)
    encoder = replace(clevr_tiny().model.encoder, grid=grid, bins=bins, channels=32)
    model = replace(
        kitti_caddn().model.with_published(False),
        **SMALL,
        encoder=encoder,
        image_size=schedules.OVERFIT_SIZE,
        bottoms=(-1.7, -0.52, -0.52),  # the camera is 8 cm below the LiDAR
        frame="world",
    )
    return Recipe(replace(model, depth_from="boxes"), schedules.OVERFITTING)


def clevr_caddn() -> Recipe:
    """A small model for generated scenes, at the budget of `diffpillars compare`."""
    encoder = clevr_tiny().model.encoder
    model = CaDDNConfig(
        **schedules.CLEVR,
        **SMALL,
        bottoms=(0.0,) * 3,
        matches=((0.3, 0.4),) * 3,
        min_score=0.1,
        encoder=replace(encoder, grid=replace(encoder.grid, shape=(64, 64, 6))),
    )
    return Recipe(model, schedules.COMPARISON)


PRESETS = {"kitti-caddn": kitti_caddn, "overfit-caddn": overfit_caddn, "clevr-caddn": clevr_caddn}

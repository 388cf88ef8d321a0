"""What the detectors' presets share: training schedules, classes and backbones."""

import math
from dataclasses import replace
from typing import Any

from diffpillars.models.recipe import TrainConfig
from diffpillars.nn.backbones import BackboneConfig

KITTI_FRAMES = 3712  # in the customary training split
KITTI: dict[str, Any] = {"classes": ("Car", "Pedestrian", "Cyclist"), "symmetry": (1, 1, 1)}
CLEVR: dict[str, Any] = {
    "image_size": (192, 128),
    "classes": ("cube", "sphere", "cylinder"),
    "symmetry": (4, 0, 0),
    "sizes": ((1.05, 1.05, 1.05),) * 3,
}
SMALL_BACKBONE = BackboneConfig("resnet18", stages=3)
OVERFIT_SIZE = 416, 128

COMPARISON = TrainConfig(
    steps=1000,
    batch_size=8,
    learning_rate=2e-3,
    betas=(0.9, 0.99),
    weight_decay=0.02,
    warmup_steps=50,
    decay_share=0.5,
    ema_decay=0.995,
    augment=True,
    checkpoint_every=250,
    optimizer="muon",
)
OVERFITTING = replace(
    COMPARISON,
    steps=300,
    batch_size=10,
    warmup_steps=20,
    decay_share=0.7,
    augment=False,
    ema_decay=0.9,
)


def kitti_steps(epochs: int, batch_size: int) -> int:
    """The number of steps in so many epochs of KITTI's training split."""
    return epochs * math.ceil(KITTI_FRAMES / batch_size)

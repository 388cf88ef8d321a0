"""What the presets share, so that the models are compared on equal terms."""

from dataclasses import replace
from typing import Any

from diffpillars.datasets.pascal3d.mat_files import KEYPOINTS
from diffpillars.datasets.pascal3d.viewpoint import FOCAL
from diffpillars.models.detectors import schedules
from diffpillars.models.meshes.rcnn.config import RcnnConfig
from diffpillars.models.recipe import TrainConfig

PASCAL: dict[str, Any] = {
    "image_size": (512, 384),
    "templates": (10, 1352, 2700),
    "keypoints": len(KEYPOINTS),
    "default_focal": float(FOCAL),
}
STREETS_RCNN = RcnnConfig(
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
STREETS_TRAINING = replace(schedules.COMPARISON, steps=600, augment=False, max_grad_norm=5.0)

# BAAM's published schedule, which is 70 epochs of ApolloCar3D.
BAAM_TRAINING = TrainConfig(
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

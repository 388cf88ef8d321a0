"""The data that a model trains on. What it cannot learn is found now, not hours later."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from diffpillars.data.apollo import ONLY_BAAM, Apollo
from diffpillars.data.clevr_look import BEVELS
from diffpillars.data.kitti import Kitti
from diffpillars.data.samples import Source
from diffpillars.data.splits import open_split
from diffpillars.data.streets import Streets
from diffpillars.data.synthetic import SyntheticClevr
from diffpillars.errors import InputError
from diffpillars.geometry.scene import spelling
from diffpillars.models.baam import Baam
from diffpillars.models.base import Model
from diffpillars.models.recipe import TrainConfig

TRACED_SAMPLES = 8  # paths per pixel, when scenes are traced during training


def generated_source(
    model: Model[Any], config: TrainConfig, split: str, device: torch.device
) -> Source:
    """A new scene for every place in every batch."""
    count, size = config.steps * config.batch_size, model.config.image_size
    if isinstance(model, Baam):
        if model.config.rcnn.imagenet:
            raise InputError("give --data: generated streets are for the preset streets-baam")
        return Streets(count, split, config.seed, size)
    if not set(BEVELS) <= set(model.classes):
        known = ", ".join(model.classes)
        raise InputError(f"give --data: generated scenes do not suit the classes {known}")
    edits = config.edit_share > 0
    return SyntheticClevr(count, split, config.seed, size, TRACED_SAMPLES, edits, device)


def stored_source(model: Model[Any], root: Path, split: str, warn: Callable[[str], None]) -> Source:
    dataset, known = (
        open_split(root, split, model.classes, model.needs_depth),
        ", ".join(model.classes),
    )
    if isinstance(dataset, Apollo) != isinstance(model, Baam):
        raise InputError(f"{root}: {ONLY_BAAM}")
    if isinstance(dataset, Apollo):
        return dataset
    objects = dataset.objects()
    if isinstance(dataset, Kitti) and not objects:
        raise InputError(f"the split {split} has no label of the model's classes, {known}")
    if unknown := sorted({spelling(x.label, model.classes) for x in objects} - set(model.classes)):
        raise InputError(
            f"unknown label {unknown[0]!r}: the model's classes are {known}; see --help for the "
            "option that sets them, and for the other presets"
        )
    if model.needs_depth and dataset[0].view.depth is None:
        raise InputError(
            f"the model learns each pixel's depth, and {root} has no depth maps or LiDAR: add "
            "them, or pass --model.depth-from boxes to use the true boxes' faces"
        )
    if warning := model.check_objects(objects):
        warn(warning)
    return dataset

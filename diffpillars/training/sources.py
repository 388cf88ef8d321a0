"""The data that a model trains on. What it cannot learn is found now, not hours later."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from diffpillars.data.apollo import FARTHEST, ONLY_BAAM, Apollo
from diffpillars.data.clevr_look import BEVELS
from diffpillars.data.kitti import Kitti
from diffpillars.data.kitti_files import class_key
from diffpillars.data.samples import Source
from diffpillars.data.splits import Split, open_split
from diffpillars.data.streets import Streets
from diffpillars.data.synthetic import SyntheticClevr
from diffpillars.errors import InputError
from diffpillars.geometry.scene import MAX_OBJECTS, spelling
from diffpillars.models.baam import Baam, BaamConfig
from diffpillars.models.base import Model
from diffpillars.models.recipe import TrainConfig
from diffpillars.models.roi import RoiConfig

TRACED_SAMPLES = 8  # paths per pixel, when scenes are traced during training
SAMPLED_IMAGES = 50  # read before training, for the checks that need an image's size


def fit_config(
    config: Any, root: Path | None, split: str, classes: Sequence[str], warn: Callable[[str], None]
) -> Any:
    """A model's config, made to suit the data before the model is built.

    It takes the `classes`, if any are given, with their sizes from the labels. BAAM, which keeps a
    fixed number of boxes at each stage, gets room for the image with the most cars.
    """
    if classes and (root is None or isinstance(config, BaamConfig)):
        raise InputError("--classes goes with --data, and with a model other than BAAM")
    if root and classes:
        return config.with_classes(_boxes_by_class(open_split(root, split, classes), classes))
    if not (root and isinstance(config, BaamConfig)):
        return config
    dataset = open_split(root, split)
    images = dataset.cars_by_image() if isinstance(dataset, Apollo) else []
    most = max((len(cars.ids) for cars in images), default=0)
    if (fitted := config.with_room_for(most)) != config:
        warn(
            f"An image holds {most} cars, so the model will keep {fitted.rcnn.proposals[1]} "
            f"proposals, {fitted.rcnn.candidates} candidates and {fitted.max_objects} cars."
        )
    return fitted


def _boxes_by_class(dataset: Split, classes: Sequence[str]) -> dict[str, torch.Tensor]:
    if isinstance(dataset, Apollo):
        raise InputError(f"{dataset.root}: {ONLY_BAAM}")
    if len({*map(class_key, classes)}) < len(classes):
        raise InputError(f"--classes takes distinct names, got {' '.join(classes)}")
    objects, boxes = dataset.objects(), {}
    for name in classes:
        if not (own := [x.box for x in objects if class_key(x.label) == class_key(name)]):
            others = ", ".join(sorted({x.label for x in objects}))
            have = dataset.labels.summary() if isinstance(dataset, Kitti) else others
            raise InputError(f"no label with a 3D box is a {name}: the labels have {have}")
        boxes[name] = torch.tensor(own, dtype=torch.float64)
    return boxes


def generated_source(model: Model[Any], config: TrainConfig, split: str) -> Source:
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
    return SyntheticClevr(count, split, config.seed, size, TRACED_SAMPLES, edits)


def stored_source(model: Model[Any], root: Path, split: str, warn: Callable[[str], None]) -> Source:
    """A split on disk. `warn` is told of the labels that the model will not learn."""
    dataset = open_split(root, split, model.classes, model.needs_depth)
    known = ", ".join(model.classes)
    if isinstance(dataset, Apollo) != isinstance(model, Baam):
        raise InputError(f"{root}: {ONLY_BAAM}")
    if isinstance(dataset, Apollo):
        if far := sum(int((x.poses[:, 5] > FARTHEST).sum()) for x in dataset.cars_by_image()):
            warn(f"Not learned: {far} cars that are over {FARTHEST} m away.")
        return dataset

    images = dataset.objects_by_image()
    if isinstance(dataset, Kitti) and not any(images):
        raise InputError(_why_no_objects(dataset, split, known))
    if (most := max(map(len, images))) > MAX_OBJECTS:
        raise InputError(f"a scene holds at most {MAX_OBJECTS} objects, and an image has {most}")
    labels = {item.label for objects in images for item in objects}
    if unknown := sorted(x for x in labels if spelling(x, model.classes) not in model.classes):
        raise InputError(
            f"unknown label {unknown[0]!r}: the model's classes are {known}. To learn the data's, "
            f"pass --classes {shlex.join(sorted(labels))}"
        )
    if model.needs_depth and dataset[0].view.depth is None:
        raise InputError(
            f"the model learns each pixel's depth, and {root} has no depth maps or LiDAR: add "
            "them, or pass --model.depth-from boxes to use the true boxes' faces"
        )
    warnings = model.check_images(images)
    if isinstance(dataset, Kitti):
        warnings += _left_out(dataset, model)
    if isinstance(model.config, RoiConfig):
        warnings.append(_check_centers(dataset))
    for warning in filter(None, warnings):
        warn(warning)
    return dataset


def _check_centers(dataset: Split) -> str | None:
    """A warning if some of a sample's boxes are centred outside the image, and so have no peak."""
    indices, outside, total = range(0, len(dataset), -(-len(dataset) // SAMPLED_IMAGES)), 0, 0
    for truth in (dataset.view(index).truth for index in indices):
        u, v, depth = truth.camera.project(truth.boxes[:, :3]).unbind(-1)
        is_inside = (u >= 0) & (u < truth.camera.width) & (v >= 0) & (v < truth.camera.height)
        outside, total = outside + int((~is_inside | (depth <= 0)).sum()), total + len(depth)
    if not outside:
        return None
    return (
        f"Not learned: boxes whose centre lies outside the image, which are {outside} of {total} "
        f"in a sample of {len(indices)} images. CaDDN does not need the centre to be in view."
    )


def _why_no_objects(dataset: Kitti, split: str, known: str) -> str:
    if flat := dataset.without_3d_box.counts():
        return f"the split {split} has only 2D boxes for {', '.join(flat)}, and the model needs 3D"
    others = dataset.other_classes
    return f"the split {split} has no label of the model's classes, {known}" + (
        f". It has {others.summary()}: to learn those, pass --classes {' '.join(others.counts())}"
        if others.counts()
        else f", nor any other in {dataset.folder / 'label_2'}"
    )


def _left_out(dataset: Kitti, model: Model[Any]) -> Iterator[str]:
    reasons = {
        "which are not among the model's classes: --classes chooses them": dataset.other_classes,
        "which have no 3D box": dataset.without_3d_box,
    }
    if isinstance(model.config, RoiConfig) and not model.config.all_objects:
        beyond = "which are beyond KITTI's hard difficulty: --model.all-objects learns them too"
        if len(dataset.beyond_hard.names) == len(dataset.objects()):
            raise InputError(f"the only labels are {dataset.beyond_hard.summary()}, {beyond}")
        reasons[beyond] = dataset.beyond_hard
    for reason, labels in reasons.items():
        if labels.counts():
            yield f"Not learned: {labels.summary()}, {reason}."

"""Trains BAAM's 3D heads on real labels alone, and compares them with depth from a box's height.

    python -m tools.real_heads apollo_val.json car_deform_result

The heads see the labelled boxes and keypoints, and no pixels. The first 100 images by name train
both, and the others test them.
"""

from pathlib import Path

import torch
import tyro
from torch import Tensor

from diffpillars.datasets.apollo.dataset import CAMERA, MAX_DEPTH
from diffpillars.datasets.apollo.labels import KEYPOINT_FLIP, read_coco
from diffpillars.datasets.apollo.mesh_files import read_templates
from diffpillars.models.meshes.baam.config import BaamConfig
from diffpillars.models.meshes.baam.heads import Heads, PoseAndShape
from diffpillars.models.meshes.baam.model import LOSS_WEIGHTS_3D
from diffpillars.models.meshes.rcnn.config import RcnnConfig
from diffpillars.models.meshes.rcnn.rcnn import Detections2D
from diffpillars.structures import Instances, geometry
from diffpillars.structures.boxes_2d import center_and_size
from diffpillars.structures.meshes import Mesh, at_origin
from diffpillars.transforms.augment import mirrored

TRAINING_IMAGES = 100
BATCH = 4
LEARNING_RATE = 1e-3
PROJECTION = at_origin(CAMERA).projection()[None]


def _read(heads: Heads, cars: Instances, projections: Tensor) -> PoseAndShape:
    batch, slots = cars.ids.shape
    blank = torch.zeros(batch, slots, 2, 1, 1), torch.zeros(batch, 2, 1, 1), torch.zeros(0)
    return heads(
        Detections2D((cars.ids >= 0).sum(1), cars.boxes_2d, cars.keypoints, *blank), projections
    )


def trained_heads(images: list[Instances], templates: Mesh, steps: int) -> Heads:
    """Half of the images are mirrored, and their camera with them."""
    heads = Heads(BaamConfig(rcnn=RcnnConfig(width=2)))
    heads.set_templates(templates)
    views = [images, [mirrored(cars, CAMERA.width, KEYPOINT_FLIP) for cars in images]]
    projections = PROJECTION.repeat(2, 1, 1)
    projections[1, 0, 2] = CAMERA.width - 1 - projections[1, 0, 2]
    optimizer = torch.optim.AdamW(heads.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, steps, pct_start=0.1)
    for _ in range(steps):
        flips = torch.randint(2, (BATCH,))
        chosen = torch.randint(len(images), (BATCH,))
        true = Instances.stack([views[flip][i] for flip, i in zip(flips, chosen, strict=True)])
        terms = heads.losses(_read(heads, true, projections[flips]), true, true.ids >= 0)
        torch.stack([LOSS_WEIGHTS_3D[name] * term for name, term in terms.items()]).sum().backward()
        torch.nn.utils.clip_grad_norm_(heads.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return heads


def by_box_height(cars: Instances, height: float) -> Tensor:
    """On the ray through each box's centre, where a car of this height would fill the box."""
    center, size = center_and_size(cars.boxes_2d)
    return geometry.rays_through(center, PROJECTION)[1] * CAMERA.focal[1] * height / size[..., 1:]


def translation_errors(
    labels: Path, templates: Path, steps: int = 1500, seed: int = 0
) -> dict[str, Tensor]:
    """Each test car's, in metres. The baseline's height is the one that errs least in training."""
    torch.manual_seed(seed)
    images = [
        cars.select(cars.poses[:, 5] <= MAX_DEPTH)
        for _, cars in sorted(read_coco(labels)[0].items())
    ]
    train = Instances.stack(images[:TRAINING_IMAGES])
    test = Instances.stack(images[TRAINING_IMAGES:])

    def errors(places: Tensor, true: Instances) -> Tensor:
        return (places - true.poses[..., 3:]).norm(dim=-1)[true.ids >= 0]

    heights = torch.linspace(1, 3, 201).tolist()
    height = min(heights, key=lambda h: float(errors(by_box_height(train, h), train).mean()))
    heads = trained_heads(images[:TRAINING_IMAGES], read_templates(templates), steps)
    with torch.no_grad():
        places = _read(heads, test, PROJECTION).poses[..., 3:]
    return {"heads": errors(places, test), "box height": errors(by_box_height(test, height), test)}


def main(labels: Path, templates: Path, /, steps: int = 1500, seed: int = 0) -> None:
    for name, errors in translation_errors(labels, templates, steps, seed).items():
        mean = errors.mean()
        median = errors.median()
        print(f"{name}: mean {mean:.2f} m, median {median:.2f} m, of {len(errors)} cars")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

"""Trains a six-camera detector on `bev_pool`, until it overfits a few generated frames.

    python examples/six_cameras.py

A sample's image holds the six views side by side, and the model knows the rig.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import diffpillars
import dp_kernels
from diffpillars import Batch, Camera, Instances, Sample, TrainingStep

WIDTH = 48
HEIGHT = 32
REACH = 8  # metres about the car, in cells of one metre
GRID = dp_kernels.VoxelGrid((-REACH, -REACH, -1), (REACH, REACH, 3), (2 * REACH, 2 * REACH, 1))
DEPTHS = torch.arange(2, 10)
CHANNELS = 16


def camera_facing(angle: float) -> Camera:
    target = math.cos(angle), math.sin(angle), 1.4
    return Camera.look_at((0, 0, 1.5), target, focal=34, width=WIDTH, height=HEIGHT)


RIG = [camera_facing(math.tau * i / 6) for i in range(6)]
PROJECTIONS = torch.stack([camera.projection() for camera in RIG])


def random_frame() -> Sample:
    """Four cars around the rig, one in each quarter."""
    angles = (torch.arange(4) + 0.2 + 0.6 * torch.rand(4)) * math.pi / 2
    distances = 4 + 3 * torch.rand(4)
    boxes = torch.tensor([0, 0, 0.75, 3, 1.6, 1.5, 0]).repeat(4, 1)
    boxes[:, 0] = distances * angles.cos()
    boxes[:, 1] = distances * angles.sin()
    boxes[:, 6] = torch.rand(4) - 0.5
    colors = 0.3 + 0.7 * torch.rand(4, 3)
    views = dp_kernels.rasterize_pillars(
        boxes.expand(6, 4, 7), colors.expand(6, 4, 3), torch.zeros(6, 3), PROJECTIONS, RIG[0].size
    )
    strip = torch.cat(views.image.unbind(), dim=2)
    cars = Instances(boxes, torch.zeros(4, dtype=torch.int64))
    return Sample(strip, RIG[0].cropped(0, 0, 6 * WIDTH, HEIGHT), cars, ("car",))


class SixCameras(diffpillars.Model[None]):
    """Lift-Splat-Shoot's view transform, and a head that gives a score and a box for each cell."""

    classes = ("car",)

    def __init__(self) -> None:
        super().__init__()
        self.backbone = nn.Sequential(
            nn.Conv2d(3, 32, 4, stride=4),
            nn.ReLU(),
            nn.Conv2d(32, CHANNELS + len(DEPTHS), 3, padding=1),
        )
        self.head = nn.Sequential(
            nn.Conv2d(CHANNELS, 32, 5, padding=2), nn.ReLU(), nn.Conv2d(32, 8, 3, padding=1)
        )
        projections = dp_kernels.feature_projection(PROJECTIONS[None], stride=4, offset=1.5)
        self.projections = nn.Buffer(projections)
        self.pool = dp_kernels.BEVPool(GRID, DEPTHS)
        steps = torch.arange(-REACH, REACH) + 0.5
        self.centers = nn.Buffer(torch.cartesian_prod(steps, steps).flip(1))  # [cells, (x, y)]

    def cells(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Each cell's logit ``[B, cells]`` and box ``[B, cells, 7]``."""
        views = torch.stack(images.split(WIDTH, dim=3), dim=1)
        maps = self.backbone(views.flatten(0, 1)).unflatten(0, views.shape[:2])
        features, depth = maps.split([CHANNELS, len(DEPTHS)], dim=2)
        projections = self.projections.expand(len(images), -1, -1, -1)
        bev = self.pool(features, depth.softmax(dim=2), projections).flatten(1, 2)
        logits, offsets, z, sizes, yaw = self.head(bev).flatten(2).mT.split([1, 2, 1, 3, 1], dim=2)
        return logits[..., 0] - 3, torch.cat([self.centers + offsets, z, sizes.exp(), yaw], dim=2)

    def losses(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        logits, boxes = self.cells(batch.images)
        true = batch.instances.boxes
        nearest = torch.cdist(true[..., :2], self.centers).argmin(dim=2)
        is_center = torch.zeros_like(logits).scatter(1, nearest, 1)
        found = boxes.take_along_dim(nearest[..., None], dim=1)
        overlaps = dp_kernels.box_iou_3d(
            found.detach().flatten(0, 1), true.flatten(0, 1), aligned=True
        )
        return {
            "center": 20 * F.binary_cross_entropy_with_logits(logits, is_center),
            "box": F.smooth_l1_loss(found, true, beta=0.1),
            "metrics/iou": overlaps.mean(),
        }

    def predict(self, images: Tensor, projections: Tensor) -> Instances:
        logits, boxes = self.cells(images)
        found = Instances(boxes, torch.zeros_like(logits, dtype=torch.int64), logits.sigmoid())
        return found.where(found.scores > 0.5)


def has_overfit(step: TrainingStep) -> bool:
    return step.best_score == 100


def main() -> None:
    torch.manual_seed(0)
    frames = [random_frame() for _ in range(4)]
    model = diffpillars.train(
        SixCameras(),
        out="runs/six-cameras",
        resume=True,
        data=frames,
        val_data=frames,
        eval_every=50,
        callbacks=[has_overfit],
        batch_size=4,
        learning_rate=3e-3,
        precision="fp32",
    )
    print(diffpillars.evaluate(model, frames))


if __name__ == "__main__":
    main()

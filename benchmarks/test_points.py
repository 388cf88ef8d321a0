"""Points in boxes, against the broadcast form under torch.compile and, on a GPU, against mmcv."""

from functools import partial

import pytest
import torch

import dp_kernels
from benchmarks import mmcv_ops
from benchmarks.test_boxes import CAR
from benchmarks.workloads import DEVICE, ON_GPU, compiled, sized
from dp_kernels import convert


def lidar_scene(count, cars):
    """A sweep of 64 beams that meet the ground or, before that, about the middle of a car.

    The cars are a centimetre above the ground, or rounding would decide each point beneath one.
    """
    places = torch.cat([100 * torch.rand(cars, 2) - 50, torch.full((cars, 1), -0.94)], dim=1)
    boxes = torch.cat([places, CAR.expand(cars, 3), torch.rand(cars, 1) * 2 * torch.pi], dim=1)
    beams = torch.linspace(-0.43, 0.03, 64), torch.linspace(-torch.pi, torch.pi, count // 64)
    pitch, yaw = torch.cartesian_prod(*beams).T
    rays = torch.stack([pitch.cos() * yaw.cos(), pitch.cos() * yaw.sin(), pitch.sin()], dim=1)
    distance = (1.73 / (-pitch).sin()).where(pitch < -0.022, 80)
    for center in places:
        along = rays @ center
        meets = ((along[:, None] * rays - center).norm(dim=1) < 1) & (along > 0)
        distance = distance.minimum(along.where(meets, 80))
    return (rays * distance[:, None]).to(DEVICE), boxes.to(DEVICE)


def broadcast(points, boxes):
    """The reference's formula, with each box's sines found once and no test for empty boxes."""
    x, y, z = (points[:, i, None] - boxes[:, i] for i in range(3))
    half, cos, sin = boxes[:, 3:6].T / 2, boxes[:, 6].cos(), boxes[:, 6].sin()
    along, across = x * cos + y * sin, y * cos - x * sin
    return (along.abs() <= half[0]) & (across.abs() <= half[1]) & (z.abs() <= half[2])


def oriented_broadcast(points, boxes):
    center, size, axes = convert.oriented_to_matrix(boxes)
    x, y, z = (points[:, i, None] - center[:, i] for i in range(3))
    along = [x * axes[:, 0, k] + y * axes[:, 1, k] + z * axes[:, 2, k] for k in range(3)]
    is_within = [along[k].abs() <= size[:, k] / 2 for k in range(3)]
    return is_within[0] & is_within[1] & is_within[2]


def lowest(points, boxes, broadcast=broadcast):
    indices = torch.arange(len(boxes), dtype=torch.int32, device=boxes.device)
    first = indices.where(broadcast(points, boxes), len(boxes)).amin(dim=1)
    return first.where(first < len(boxes), -1)


@pytest.mark.parametrize(
    ("op", "count", "cars", "shuffled"),
    [
        ("points_to_boxes", 120_000, 100, False),
        ("points_to_boxes", 120_000, 100, True),
        ("points_to_boxes", 17_408, 37, False),
        ("points_to_boxes", 300_032, 700, False),
        ("points_in_boxes", 120_000, 100, False),
    ],
)
def test_points(op, count, cars, shuffled, race):
    points, boxes = lidar_scene(sized(count, 1280), cars)
    points = points[torch.randperm(len(points))] if shuffled else points
    rivals = {"compiled": compiled(lowest if op == "points_to_boxes" else broadcast)}
    if ON_GPU and op == "points_to_boxes":
        mmcv, standing = mmcv_ops.load(), boxes.clone()[None]
        standing[..., 2] -= standing[..., 5] / 2
        rivals["mmcv"] = mmcv and (lambda x, _: mmcv.points_in_boxes_part(x[None], standing)[0])
    race(
        f"{op} {count:,}{' shuffled' * shuffled} points, {cars} cars",
        getattr(dp_kernels, op),
        rivals,
        [points, boxes],
        tolerance=1e-2,  # in float32, the rivals put a few points on the other side of a face
    )


@pytest.mark.parametrize(
    ("op", "count", "cars"),
    [
        ("points_to_oriented_boxes", 120_000, 100),
        ("points_to_oriented_boxes", 17_408, 37),
        ("points_in_oriented_boxes", 120_000, 100),
    ],
)
def test_points_in_oriented_boxes(op, count, cars, race):
    points, boxes = lidar_scene(sized(count, 1280), cars)
    pitch_and_roll = 0.1 * torch.randn_like(boxes[:, :2])
    boxes = convert.oriented_from_euler(torch.cat([boxes, pitch_and_roll], dim=1), "ZYX")
    rival = oriented_broadcast
    if op == "points_to_oriented_boxes":
        rival = partial(lowest, broadcast=oriented_broadcast)
    race(
        f"{op} {count:,} points, {cars} cars",
        getattr(dp_kernels, op),
        {"compiled": compiled(rival)},
        [points, boxes],
        tolerance=1e-2,
    )

"""Arrangements of boxes on which a simple NMS takes quadratic time.

The tests and the benchmarks share them. Each function returns float32 boxes ``[count, 7]`` from
torch's global generator. Unless its docstring says otherwise, a scene grows with `count`, so that
each box keeps about the same number of neighbours.
"""

import math

import torch
from torch import Tensor

CAR = torch.tensor([3.9, 1.6, 1.56])


def spread(count: int) -> Tensor:
    """Cars at any heading on a plane, with 25 m² for each."""
    centers = torch.rand(count, 3) * torch.tensor([5 * math.sqrt(count)] * 2 + [0.5])
    sizes = CAR * (0.8 + 0.4 * torch.rand(count, 3))
    return torch.cat([centers, sizes, torch.rand(count, 1) * math.tau], dim=1)


def clusters(count: int) -> Tensor:
    """Cars on a plane, each detected about 30 times."""
    cars = spread(count // 30 + 1) * torch.tensor([3, 3, 1, 1, 1, 1, 1])
    noise = torch.randn(count, 7) * torch.tensor([0.5, 0.5, 0.1, 0.2, 0.1, 0.1, 0.2])
    return cars[torch.randint(len(cars), (count,))] + noise


def stacked(count: int) -> Tensor:
    """A tower of cars, whose footprints all overlap."""
    boxes = spread(count)
    boxes[:, :3] = torch.rand(count, 3) * torch.tensor([1, 1, 2 * count])
    return boxes


def parallel(count: int) -> Tensor:
    """Diagonal strips side by side, each 1 m wide and as long as the scene is wide."""
    yaw, across = 0.6, torch.rand(count) * 2 * count
    boxes = torch.tensor([0, 0, 0, 2 * count, 1, 1, yaw]).repeat(count, 1)
    boxes[:, 0], boxes[:, 1] = -across * math.sin(yaw), across * math.cos(yaw)
    return boxes


def needles(count: int) -> Tensor:
    """Boxes of 50 × 0.1 m at any heading, each of which crosses about 60 others."""
    boxes = spread(count)
    boxes[:, 3:5] = torch.tensor([50, 0.1])
    return boxes


def crossing(count: int) -> Tensor:
    """Boxes of 1,000 × 0.01 m at any heading, in a scene of 1 km² that does not grow."""
    boxes = spread(count)
    boxes[:, :2], boxes[:, 3:5] = torch.rand(count, 2) * 1000, torch.tensor([1000, 0.01])
    return boxes


def mixed_sizes(count: int) -> Tensor:
    """Cars scaled by factors from 0.03 to 30."""
    boxes = spread(count)
    boxes[:, 3:6] *= 30 ** (2 * torch.rand(count, 1) - 1)
    return boxes


def outliers(count: int) -> Tensor:
    """Cars, of which one in 200 covers the whole scene and one in 200 lies up to 1e30 m away."""
    boxes = spread(count)
    boxes[::200, 3:5] *= count ** (0.5 + torch.rand(len(boxes[::200]), 1))
    far = boxes[1::200, :2]
    far.copy_(torch.randn(far.shape) * 10 ** (30 * torch.rand(len(far), 1)))
    return boxes


LAYOUTS = [spread, clusters, stacked, parallel, needles, crossing, mixed_sizes, outliers]

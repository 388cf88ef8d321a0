"""The device, the precision and the inputs that the benchmarks share."""

import pytest
import torch

import dp_kernels
from diffpillars.datasets.clevr.synthetic import SyntheticClevr

ON_GPU = dp_kernels.gpu_obstacle() is None
DEVICE = "cuda" if ON_GPU else "cpu"
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
TOLERANCE = 2e-2 if ON_GPU else 1e-4

both_directions = pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])


def clevr_scenes(count, side):
    """The true scenes of generated square images."""
    source = SyntheticClevr(count, size=(side, side))
    records = [source.describe(i)[0] for i in range(count)]
    return [record.truth(record.camera) for record in records]


def projections(scenes):
    return torch.stack([scene.camera.projection() for scene in scenes]).float().to(DEVICE)

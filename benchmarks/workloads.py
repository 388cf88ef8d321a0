"""The device, the precision and the inputs that the benchmarks share."""

import os

import pytest
import torch

import dp_kernels
from diffpillars.datasets.clevr.synthetic import SyntheticClevr
from tests import SAMPLES
from tests.kernels.rigs import nominal_rig, nuscenes_rig

ON_GPU = dp_kernels.gpu_obstacle() is None
DEVICE = "cuda" if ON_GPU else "cpu"
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
TOLERANCE = 2e-2 if ON_GPU else 1e-4

both_directions = pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])

IS_SMALL = bool(os.environ.get("BENCHMARKS_SMALL"))  # to check that they run, and time nothing


def sized(full, small):
    """A workload's size, or its small one under BENCHMARKS_SMALL."""
    return small if IS_SMALL else full


def compiler_settings(**options):
    """Under BENCHMARKS_SMALL a rival is traced, but no code is generated, as that takes minutes."""
    return sized({"options": options}, {"backend": "aot_eager"})


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, **compiler_settings(**options))


def clevr_scenes(count, side):
    """The true scenes of generated square images."""
    source = SyntheticClevr(count, size=(side, side))
    records = [source.describe(i)[0] for i in range(count)]
    return [record.truth(record.camera) for record in records]


def projections(scenes):
    return torch.stack([scene.camera.projection() for scene in scenes]).float().to(DEVICE)


def surround_cameras(stride, degrees=0.0):
    """The rig's name, and its projections for a batch of 1, or of 8 on a GPU.

    The real rig may not be passed on, so a nominal one stands in where it is missing.
    """
    is_real = (SAMPLES / "nuscenes").exists()
    rig = nuscenes_rig(SAMPLES / "nuscenes") if is_real else nominal_rig()
    projection = rig.projection(stride, degrees).float().to(DEVICE)
    batch = sized(8, 1) if ON_GPU else 1
    name = ("nuScenes rig" if is_real else "nominal rig") + (
        f", turned {degrees}°" if degrees else ""
    )
    return name, projection.repeat(batch, 1, 1, 1)

"""Settings that the tests and the benchmarks share."""

import os

import pytest
import torch

import dp_kernels

GPU_OBSTACLE = dp_kernels.gpu_obstacle()

if GPU_OBSTACLE is None:
    torch.backends.cudnn.allow_tf32 = False  # the float32 references must be float32
else:
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and GPU_OBSTACLE:
        pytest.skip(GPU_OBSTACLE)

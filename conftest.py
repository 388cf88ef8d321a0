"""Settings that the tests and the benchmarks share."""

import os

import pytest
import torch

import dp_kernels
from dp_kernels._core.layouts import clear_layout_caches
from tests import null_gpu

pytest_plugins = ["tests.gpu_faults"]

GPU_OBSTACLE = dp_kernels.gpu_obstacle()

if GPU_OBSTACLE is None:
    torch.backends.cudnn.allow_tf32 = False  # the float32 references must be float32
else:
    os.environ["TRITON_INTERPRET"] = "1"
if null_gpu.IS_ACTIVE:
    torch.backends.cuda.enable_cudnn_sdp(False)  # its stand-in for cuDNN has no attention


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and GPU_OBSTACLE:
        pytest.skip(GPU_OBSTACLE)
    if null_gpu.IS_ACTIVE and item.get_closest_marker("real_gpu"):
        pytest.skip("needs a real GPU")
    clear_layout_caches()  # a test may patch what a plan is made from

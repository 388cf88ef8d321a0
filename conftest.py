"""Settings that the tests and the benchmarks share."""

import os

import pytest
import torch

if torch.cuda.is_available():
    torch.backends.cudnn.allow_tf32 = False  # the float32 references must be float32
else:
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")

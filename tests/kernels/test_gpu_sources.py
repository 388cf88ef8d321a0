"""What can be shown of the GPU code without a GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import dp_kernels
from tests.kernels.calls import example_calls, registered_calls

HERE = Path(__file__).parent
SMALLEST_SHARED_MEMORY = 99 * 1024  # per block, on compute capabilities 8.6 and 8.9


@pytest.mark.parametrize("architecture", ["80", "90"])
def test_triton_kernels_compile(architecture):
    pytest.importorskip("triton")
    command = [sys.executable, HERE / "compile_triton.py", architecture]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True)
    kernels = [json.loads(line) for line in output.splitlines()]
    assert len({name for name, _, _ in kernels}) == 18
    for name, binary, shared in kernels:
        assert binary > 0 and shared <= SMALLEST_SHARED_MEMORY, name


@pytest.mark.parametrize("op", ["rasterize_pillars", "trace_scenes", "trace_surfaces"])
def test_cuda_launches_agree_with_the_cpu(op, emulated):
    calls = registered_calls(getattr(dp_kernels, op), example_calls()[op])
    assert calls
    for registered, arguments in calls:
        with torch.no_grad():
            want = registered(*arguments)
            with emulated:
                got = registered(*arguments)
        assert_close(got, want)

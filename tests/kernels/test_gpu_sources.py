"""What can be shown of the GPU code without a GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torch.utils.cpp_extension import include_paths

import dp_kernels
from tests.kernels.calls import example_calls, registered_calls

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"
SMALLEST_SHARED_MEMORY = 99 * 1024  # per block, on compute capabilities 8.6 and 8.9


@pytest.mark.parametrize("architecture", ["80", "90"])
def test_triton_kernels_compile(architecture):
    pytest.importorskip("triton")
    command = [sys.executable, HERE / "compile_triton.py", architecture]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True)
    kernels = [json.loads(line) for line in output.splitlines()]
    assert len({name for name, _, _ in kernels}) == 8
    for name, binary, shared in kernels:
        assert binary > 0 and shared <= SMALLEST_SHARED_MEMORY, name


@pytest.fixture(scope="module")
def emulated(tmp_path_factory):
    """The .cu files, compiled as C++ against emulator/ and registered under another name."""
    folder = tmp_path_factory.mktemp("emulated")
    (folder / "all.cpp").write_text("".join(f'#include "{path}"\n' for path in CSRC.rglob("*.cu")))
    flags = ["-std=c++20", "-shared", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off"]
    flags += ["-Ddp_kernels=dp_emulated", "-DTORCH_TARGET_VERSION=0x020a000000000000"]
    flags += [f"-I{path}" for path in (HERE / "emulator", CSRC, *include_paths())]
    flags += [f"-L{Path(torch.__file__).parent / 'lib'}", "-ltorch_cpu"]
    subprocess.run(["c++", "all.cpp", "-o", "all.so", *flags], cwd=folder, check=True)
    torch.ops.load_library(folder / "all.so")
    return torch.ops.dp_emulated


@pytest.mark.parametrize(
    "op", ["rasterize_pillars", "box_iou_3d", "batched_nms_3d", "trace_scenes"]
)
def test_cuda_launches_agree_with_the_cpu(op, emulated):
    calls = registered_calls(getattr(dp_kernels, op), example_calls()[op])
    assert calls
    for registered, arguments in calls:
        name = registered.overloadpacket.__name__
        if not hasattr(emulated, name):
            torch.library.define(f"dp_emulated::{name}", str(registered._schema).split(name, 1)[1])
        with torch.no_grad():
            assert_close(getattr(emulated, name)(*arguments), registered(*arguments))

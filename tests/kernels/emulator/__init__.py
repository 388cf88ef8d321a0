"""Runs the .cu files on the CPU, in place of the CPU's own kernels."""

import os
import subprocess
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.cpp_extension import include_paths

HERE = Path(__file__).parent
CSRC = HERE.parents[2] / "csrc"


def build(folder):
    """Compiles the .cu files as C++ against cuda_runtime.h, and registers them as dp_emulated."""
    includes = ["cuda_runtime.h", *CSRC.rglob("*.cu")]
    (folder / "all.cpp").write_text("".join(f'#include "{path}"\n' for path in includes))
    flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-U_FORTIFY_SOURCE"]
    flags += ["-Ddp_kernels=dp_emulated", "-DTORCH_TARGET_VERSION=0x020a000000000000"]
    flags += [f"-I{path}" for path in (HERE, CSRC, *include_paths())]
    flags += [f"-L{Path(torch.__file__).parent / 'lib'}", "-ltorch_cpu"]
    flags += os.environ.get("CXXFLAGS", "").split()
    subprocess.run(["c++", "all.cpp", "-o", "all.so", *flags], cwd=folder, check=True)
    torch.ops.load_library(folder / "all.so")


class Emulated(TorchDispatchMode):
    """Sends our ops to the emulator. New memory is poisoned, so that reading it unwritten shows."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace != "dp_kernels":
            return func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if not hasattr(torch.ops.dp_emulated, name):
            torch.library.define(f"dp_emulated::{name}", str(func._schema).split(name, 1)[1])
        torch._C._set_deterministic_algorithms(True)
        try:
            return getattr(torch.ops.dp_emulated, name)(*args)
        finally:
            torch._C._set_deterministic_algorithms(False)

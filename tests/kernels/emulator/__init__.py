"""Runs the .cu files on the CPU, in place of the CPU's own kernels."""

import hashlib
import os
import subprocess
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.cpp_extension import include_paths

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
CSRC = ROOT / "csrc"


@cache
def load():
    """Registers the .cu files' ops as dp_emulated, compiled as C++ against cuda_runtime.h.

    Returns the library, which is kept in build/ and compiled once for each state of the sources.
    """
    flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-U_FORTIFY_SOURCE"]
    flags += ["-fno-strict-aliasing"]
    flags += ["-Ddp_kernels=dp_emulated", "-DTORCH_TARGET_VERSION=0x020a000000000000"]
    flags += [f"-I{path}" for path in (HERE, CSRC, *include_paths())]
    flags += [f"-L{Path(torch.__file__).parent / 'lib'}", "-ltorch_cpu"]
    flags += os.environ.get("CXXFLAGS", "").split()
    sources = sorted(CSRC.rglob("*.cu"))
    inputs = [*sorted(HERE.rglob("*.*h")), *sources, *sorted(CSRC.rglob("*.*h"))]
    state = b"".join(path.read_bytes() for path in inputs) + f"{flags}{torch.__version__}".encode()
    folder = ROOT / "build" / f"emulator-{hashlib.sha256(state).hexdigest()[:12]}"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "all.so").exists():
            files = "cuda_runtime.h", *sources, "probes.h"
            includes = "".join(f'#include "{path}"\n' for path in files)
            (folder / "all.cpp").write_text(includes)
            subprocess.run(["c++", "all.cpp", "-o", "partial.so", *flags], cwd=folder, check=True)
            (folder / "partial.so").rename(folder / "all.so")
    torch.ops.load_library(folder / "all.so")
    return folder / "all.so"


def call(name, *args):
    """Runs an op in the emulator. New memory is poisoned, so that reading it unwritten shows."""
    mode = torch.are_deterministic_algorithms_enabled()
    torch._C._set_deterministic_algorithms(True)
    try:
        return getattr(torch.ops.dp_emulated, name)(*args)
    finally:
        torch._C._set_deterministic_algorithms(mode)


class Emulated(TorchDispatchMode):
    """Sends our ops to the emulator."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace != "dp_kernels":
            return func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if not hasattr(torch.ops.dp_emulated, name):
            torch.library.define(f"dp_emulated::{name}", str(func._schema).split(name, 1)[1])
        return call(name, *args)

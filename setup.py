"""Compiles csrc/ into dp_kernels: _cpu, _matching and, where a CUDA toolkit is found, _cuda."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from pybind11.setup_helpers import Pybind11Extension
from setuptools import Extension, setup

STABLE_ABI = "-DTORCH_TARGET_VERSION=0x020a000000000000"  # torch 2.10
CXX_FLAGS = [STABLE_ABI, "-O3", "-g0", "-fvisibility=hidden"]
CXX_FLAGS += ["-fno-math-errno", "-fno-trapping-math"]  # these let loops vectorise
# Unless a file includes common/fused.h, its results do not depend on the instruction set in use.
CXX_FLAGS += ["-ffp-contract=off"]
# sm_86 and sm_89 run the code for sm_80. For a GPU that is not listed, the driver compiles the PTX.
ARCHITECTURES = {"sm_75": "7.5", "sm_80": "8.0", "sm_90": "9.0+PTX", "sm_120": "12.0"}


def find_toolkit() -> Path | None:
    """The folder of a CUDA toolkit. Says why if there is none."""
    home = os.environ.get("CUDA_HOME")
    nvcc = shutil.which("nvcc", path=Path(home, "bin") if home else None)
    if nvcc is None:
        reason = "nvcc was not found"
    elif torch.version.cuda is None:
        reason = "this torch has no CUDA support"
    else:
        # The nvcc on the path may be a wrapper script, so ask the real one where it lives.
        plan = subprocess.check_output(
            [nvcc, "--dryrun", "-c", "probe.cu"], stderr=subprocess.STDOUT, text=True
        )
        major = int(re.findall(r"__CUDACC_VER_MAJOR__=(\d+)", plan)[0])
        if major >= 12:
            return Path(re.findall(r"_HERE_=(.+)", plan)[0]).parent
        reason = f"nvcc is from CUDA {major}, and 12 or newer is needed"
    print(f"diffpillars: building the CPU kernels only: {reason}", file=sys.stderr)
    return None


def architectures(toolkit: Path) -> str:
    """Those of `ARCHITECTURES` that this toolkit can compile for."""
    known = subprocess.check_output([toolkit / "bin/nvcc", "--list-gpu-code"], text=True).split()
    return " ".join(name for code, name in ARCHITECTURES.items() if code in known)


toolkit = find_toolkit()
if toolkit:
    os.environ["CUDA_HOME"] = str(toolkit)
    os.environ.setdefault("TORCH_CUDA_ARCH_LIST", architectures(toolkit))

# torch reads CUDA_HOME when this module is imported.
from torch.utils import cpp_extension  # noqa: E402

# We link a CUDA runtime of our own, so it need not be torch's. In an isolated build it seldom is.
cpp_extension._check_cuda_version = lambda compiler_name, compiler_version: None


def extension(name: str, pattern: str, libraries: list[str], folders: list[str]) -> Extension:
    return cpp_extension.CppExtension(
        f"dp_kernels.{name}",
        sorted(map(str, Path("csrc").rglob(pattern))),
        depends=sorted(map(str, Path("csrc").rglob("*.*h"))),
        include_dirs=[str(Path("csrc").resolve())],
        libraries=libraries,
        library_dirs=folders,
        extra_compile_args={"cxx": CXX_FLAGS, "nvcc": [STABLE_ABI, "-O3", "-DUSE_CUDA"]},
        py_limited_api=True,
    )


extensions = [
    extension("_cpu", "*_cpu.cpp", [], []),
    Pybind11Extension("dp_kernels._matching", ["csrc/matching/matching.cpp"], cxx_std=17),
]
if toolkit:
    folders = [str(toolkit / "lib64"), str(toolkit / "lib")]
    cuda = extension("_cuda", "*_cuda.cu", ["torch_cuda", "cudart_static", "rt"], folders)
    cuda.extra_link_args.append("-Wl,--wrap=cudaLaunchKernel")  # see csrc/common/launch_cuda.cu
    extensions.append(cuda)

setup(
    ext_modules=extensions,
    cmdclass={"build_ext": cpp_extension.BuildExtension},
)

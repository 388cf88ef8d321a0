"""Makes a copied checkout usable with a machine's own Python, and installs nothing into that."""

import os
import subprocess
import sys
import sysconfig
from importlib import import_module
from importlib.metadata import distributions
from pathlib import Path

from packaging.utils import canonicalize_name, parse_wheel_filename

from tools.gpu_bundle import BUNDLE, ROOT
from tools.jobs import Job, python

PACKAGES = ROOT / "build/gpu-packages"
MATCHING = ROOT / f"dp_kernels/_matching{sysconfig.get_config_var('EXT_SUFFIX')}"


def search_paths() -> dict[str, str]:
    """The environment variables through which a process finds the checkout and the bundle."""
    folders = {
        "PYTHONPATH": (ROOT, PACKAGES),
        "PATH": (Path(sys.executable).parent, PACKAGES / "bin"),
    }
    return {
        name: os.pathsep.join(filter(None, [*map(str, first), os.getenv(name)]))
        for name, first in folders.items()
    }


def set_up_jobs(rebuild: bool, is_rehearsal: bool) -> list[Job]:
    """What is missing, as jobs that can run side by side.

    Libraries that came with the checkout are kept, since copied files' dates say nothing.
    """
    jobs = []
    present = {canonicalize_name(x.name) for x in distributions(path=[*sys.path, str(PACKAGES)])}
    wheels = [x for x in BUNDLE.glob("*.whl") if parse_wheel_filename(x.name)[0] not in present]
    if wheels:
        options = "--no-index", "--no-deps", f"--target={PACKAGES}"
        jobs.append(Job("install", python("-m", "pip", "install", *options, *map(str, wheels))))
    if "diffpillars" not in present:
        jobs.append(Job("metadata", python("setup.py", "egg_info")))

    is_built = all((ROOT / f"dp_kernels/{name}.abi3.so").exists() for name in ("_cpu", "_cuda"))
    if rebuild or not is_built:
        capability = os.getenv("TORCH_CUDA_ARCH_LIST") or ("9.0" if is_rehearsal else _capability())
        build = python("setup.py", "build_ext", "--inplace")
        jobs.append(Job("build", build, {"TORCH_CUDA_ARCH_LIST": capability}))
    elif not MATCHING.exists():
        jobs.append(_matching_job())
    return jobs


def _capability() -> str:
    query = "nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"
    try:
        return " ".join(set(subprocess.check_output(query, text=True).split()))
    except (FileNotFoundError, subprocess.CalledProcessError):
        sys.exit("nvidia-smi finds no GPU. --rehearse runs the steps on the null GPU.")


def _matching_job() -> Job:
    """The one library that depends on Python's version. setup.py would compile all three."""
    includes = import_module("pybind11").get_include(), sysconfig.get_path("include")
    command = ["c++", "-O2", "-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden"]
    command += [f"-I{folder}" for folder in includes]
    return Job("build", [*command, "csrc/matching/matching.cpp", "-o", str(MATCHING)])

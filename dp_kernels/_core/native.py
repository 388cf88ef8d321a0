"""Loads the compiled libraries, and says what each kind of GPU kernel needs."""

from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

REBUILD = "install diffpillars again from its source, as with `pip install -e .` in a checkout"


def _load(name: str) -> bool:
    spec = find_spec(f"dp_kernels.{name}")
    if spec is not None:
        torch.ops.load_library(spec.origin)
    return spec is not None


if find_spec("dp_kernels._matching") is None or not _load("_cpu"):
    raise ImportError(f"dp_kernels is not compiled for this Python: {REBUILD}")


def compiled_op(name: str) -> Any:
    """Returns the op ``dp_kernels::<name>`` that csrc defines, or raises if the build lacks it."""
    if not hasattr(torch.ops.dp_kernels, name):
        raise ImportError(f"dp_kernels was compiled from sources without {name}: {REBUILD}")
    return getattr(torch.ops.dp_kernels, name).default


class GpuBackend(NamedTuple):
    """A language that GPU kernels are written in, with what it needs in order to run."""

    name: str
    capability: tuple[int, int]  # the lowest compute capability that it runs on
    is_installed: bool
    remedy: str  # how to install it

    def require(self, op: str, device: torch.device) -> None:
        """Raises unless `op`, which has this GPU backend, can run on `device`."""
        if device.type in ("cpu", "meta"):
            return
        if device.type != "cuda":
            raise ValueError(f"{op}: tensors must be on the CPU or a CUDA device, got {device}")
        if not self.is_installed:
            raise RuntimeError(f"{op}: its {self.name} kernel is not installed: {self.remedy}")
        gpu = torch.cuda.get_device_properties(device)
        if (gpu.major, gpu.minor) < self.capability:
            raise RuntimeError(
                f"{op}: needs compute capability {self.capability[0]}.{self.capability[1]} or "
                f"newer, but {gpu.name} has {gpu.major}.{gpu.minor}"
            )


CUDA = GpuBackend(
    "CUDA",
    (7, 5),
    torch.version.cuda is not None and _load("_cuda"),
    f"put an nvcc of CUDA 12 or newer on the PATH, then {REBUILD}",
)
TRITON = GpuBackend(
    "Triton",
    (8, 0),
    find_spec("triton") is not None,
    "install the triton package that matches your torch",
)

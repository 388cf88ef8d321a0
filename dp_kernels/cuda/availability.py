"""Says whether the build has CUDA kernels on tensor cores, and finds a CUDA kernel."""

from torch import Tensor

from dp_kernels.dispatch import Launcher
from dp_kernels.internals import direct_launcher
from dp_kernels.native import CUDA, compiled_op
from dp_kernels.tuning.tables import architecture_of

LEAST_ARCHITECTURE = 80


def is_available(like: Tensor) -> bool:
    """Whether the build has such kernels for this tensor's dtype and GPU."""
    if like.element_size() != 2 or not CUDA.is_installed:
        return False
    # A GPU would also run code for an older architecture, in which these kernels only trap.
    usable = range(LEAST_ARCHITECTURE, architecture_of(like.device) + 1)
    return any(each in usable for each in compiled_op("_cuda_architectures")())


def launcher(name: str) -> Launcher:
    """Returns a function that calls csrc's CUDA kernel for the op of this name."""
    return direct_launcher(compiled_op(f"_cuda_{name}"), "cuda")

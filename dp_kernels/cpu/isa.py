"""Calls the C++ kernels that are compiled once for each instruction set (ISA)."""

from enum import IntEnum
from typing import Any

import torch

from dp_kernels.dispatch import Launcher
from dp_kernels.native import compiled_op


class Isa(IntEnum):
    """The instruction sets, numbered as in csrc/simd/isa.h."""

    BASELINE = 0
    AVX2 = 1
    AVX512 = 2
    AVX512_BF16 = 3


# The kernels use the best instruction set up to this one that the processor has. It follows torch's
# own kernels, so that ATEN_CPU_CAPABILITY limits both.
_BY_CAPABILITY = {"AVX512": Isa.AVX512_BF16, "AVX2": Isa.AVX2}
LIMIT = int(_BY_CAPABILITY.get(torch.backends.cpu.get_cpu_capability(), Isa.BASELINE))


def launcher(name: str) -> Launcher:
    """Returns a function that calls the C++ op `name`, whose first argument is the ISA limit."""
    op, cpu = compiled_op(name)._op_dk, torch._C.DispatchKey.CPU

    def launch(*args: Any) -> Any:
        return op(cpu, LIMIT, *args)

    return launch

"""Limits the instruction set (ISA) of the C++ kernels that are compiled once for each."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any

import torch

from dp_kernels._core.internals import direct_launcher
from dp_kernels._core.native import compiled_op


class Isa(IntEnum):
    """The instruction sets, numbered as in csrc/simd/isa.h."""

    BASELINE = 0
    AVX2 = 1
    AVX512 = 2
    AVX512_BF16 = 3


# The limit follows torch's own kernels, so that ATEN_CPU_CAPABILITY limits both.
_BY_CAPABILITY = {"AVX512": Isa.AVX512_BF16, "AVX2": Isa.AVX2}
DEFAULT_LIMIT = _BY_CAPABILITY.get(torch.backends.cpu.get_cpu_capability(), Isa.BASELINE)


def set_limit(limit: Isa = DEFAULT_LIMIT) -> None:
    """Makes the kernels use the best instruction set up to `limit` that the processor has."""
    compiled_op("_limit_isa")(int(limit))


def launcher(name: str) -> Callable[..., Any]:
    """Returns a function that calls the CPU kernel of the C++ op `name`."""
    return direct_launcher(compiled_op(name), "cpu")


set_limit()

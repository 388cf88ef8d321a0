"""Helpers for testing the CPU kernels on each instruction set and on any number of threads."""

from pathlib import Path

import pytest
import torch

from dp_kernels.cpu.isa import Isa

FLAGS = {Isa.AVX2: "avx2", Isa.AVX512: "avx512bw", Isa.AVX512_BF16: "avx512_bf16"}
each_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16], ids=str
)


def skip_without(isa):
    if isa in FLAGS and FLAGS[isa] not in Path("/proc/cpuinfo").read_text().split():
        pytest.skip(f"this processor lacks {isa.name}")


def on_threads(count, function):
    """Returns the result of `function`, which runs with torch set to `count` threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        return function()
    finally:
        torch.set_num_threads(threads)

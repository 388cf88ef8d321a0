"""What the compilers say of our GPU kernels: their registers, spills and shared memory."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import triton

# The most that a block may have, by architecture. Those that are not listed allow the least.
SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024, 100: 227 * 1024}
LEAST_SHARED_MEMORY = 99 * 1024


class Resources(NamedTuple):
    kernel: str
    registers: int
    spilled: int  # bytes of each thread's stack, which Triton uses for spills alone
    shared: int  # bytes for each block

    def fits(self, architecture: int) -> bool:
        return not self.spilled and self.shared <= SHARED_MEMORY.get(
            architecture, LEAST_SHARED_MEMORY
        )


def resources_of(compiled: Any) -> Resources:
    """Returns the resources that one compiled variant of a Triton kernel uses."""
    with tempfile.TemporaryDirectory() as folder:
        (binary := Path(folder, "kernel.cubin")).write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    spilled = int(usage["STACK"]) + int(usage["LOCAL"])
    shared = compiled.metadata.shared
    return Resources(compiled.name, int(usage["REG"]), spilled, shared)


def _variant_caches() -> Iterator[dict[Any, Any]]:
    modules = [m for name, m in sys.modules.items() if name.startswith("dp_kernels.triton.")]
    found = (x for module in modules for x in vars(module).values())
    for function in {id(x): x for x in found if isinstance(x, triton.JITFunction)}.values():
        for variants, *_ in function.device_caches.values():
            yield variants


def compiled_variants() -> Iterator[Any]:
    """Yields every variant of our Triton kernels that this process has compiled or loaded."""
    for variants in _variant_caches():
        yield from variants.values()


def forget_variants() -> None:
    """Makes this process load each variant again when it is next needed, as a new process would."""
    for variants in _variant_caches():
        variants.clear()

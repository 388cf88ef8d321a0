"""Fills Triton's cache on disk with the kernels that `tune` will time, in several processes.

A worker is `python -m dp_kernels.tuning.compiling DEVICE ENTRY...`.
"""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

import torch

from dp_kernels.tuning import tables
from dp_kernels.tuning.candidates import candidates
from dp_kernels.tuning.workloads import preconditions, workloads

MOST_WORKERS = 12
WORKER_BYTES = 2 * 2**30  # of the GPU's memory, for a CUDA context and the inputs


def compile_ahead(entries: Sequence[str], device: torch.device, seconds: float) -> None:
    """Compiles the entries' candidates, the first ones first, for up to `seconds`."""
    deadline = time.monotonic() + seconds
    free_bytes, _ = torch.cuda.mem_get_info(device)
    cores = len(os.sched_getaffinity(0))
    count = min(cores, free_bytes // WORKER_BYTES, len(entries), MOST_WORKERS)
    if count < 2:
        return
    command = [sys.executable, "-m", __name__, str(device)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    # What fails in a worker fails again when it is timed, and is reported then.
    workers = [
        subprocess.Popen([*command, *entries[i::count]], env=environment, stderr=subprocess.DEVNULL)
        for i in range(count)
    ]
    try:
        for worker in workers:
            with suppress(subprocess.TimeoutExpired):
                worker.wait(max(deadline - time.monotonic(), 0))
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


def _compile(entry: str, device: torch.device) -> None:
    table = tables.defaults(tables.architecture_of(device))
    calls = workloads(entry, device)
    for choice in candidates(entry, table[entry]):
        with suppress(Exception), tables.overridden(preconditions(entry, table) | {entry: choice}):
            for workload in calls:
                workload.prepared()()


if __name__ == "__main__":
    for name in sys.argv[2:]:
        _compile(name, torch.device(sys.argv[1]))

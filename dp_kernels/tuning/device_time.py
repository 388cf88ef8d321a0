"""Times a call on a GPU with CUDA events, from idle or with its launches already queued."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from dp_kernels._core.internals import keep_gpu_busy

CYCLES_PER_MILLISECOND = 3_000_000  # about the fastest clock of any GPU


class Timing(NamedTuple):
    device_ms: float
    host_ms: float  # until the call returned
    was_queued: bool  # whether it had returned before the GPU began its work


def time_on_gpu(call: Callable[[], object], head_start: float = 0) -> Timing:
    """Times one call, which the host launches while the GPU spins for `head_start` milliseconds.

    Without a head start, the time to launch counts. No head start can queue a call that waits for
    the GPU, or that makes more launches than the driver's queue holds.
    """
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    if head_start:
        keep_gpu_busy(int(head_start * CYCLES_PER_MILLISECOND))
    start.record()
    began = time.perf_counter()
    call()
    host_seconds = time.perf_counter() - began
    end.record()
    was_queued = not start.query()
    end.synchronize()
    return Timing(start.elapsed_time(end), 1e3 * host_seconds, was_queued)

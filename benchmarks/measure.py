"""The time and the peak memory of one call."""

import ctypes
import re
import time
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves


def milliseconds(call, on_gpu):
    if not on_gpu:
        start = time.perf_counter()
        call()
        return (time.perf_counter() - start) * 1e3
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()  # so the time to launch counts
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def _resident(field):
    return int(re.findall(rf"{field}:(.*)kB", Path("/proc/self/status").read_text())[0]) * 1024


def peak_megabytes(call, on_gpu):
    """The most that the call holds at once, less the tensors that it returns."""
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
        before, results = torch.cuda.memory_allocated(), call()
        peak = torch.cuda.max_memory_allocated()
    else:
        ctypes.CDLL(None).malloc_trim(0)  # freed memory that is still resident would hide new use
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before, results = _resident("VmRSS"), call()
        peak = _resident("VmHWM")
    return max(peak - before - sum(t.nbytes for t in tree_leaves(results)), 0) / 1e6


def as_call(function, inputs, backward):
    if not backward:
        return lambda: function(*inputs)
    leaves = [t.detach().requires_grad_() for t in inputs]
    upstream = torch.randn_like(function(*leaves))
    return lambda: (out := function(*leaves), torch.autograd.grad(out, leaves, upstream))

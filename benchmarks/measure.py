"""The time and the peak memory of one call, and the limits of the machine."""

import ctypes
import platform
import re
import time
from functools import cache
from importlib.metadata import version
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

from benchmarks.workloads import DEVICE, ON_GPU
from dp_kernels.tuning.device_time import time_on_gpu
from tests import null_gpu


def host_milliseconds(call, least=0.004):
    """The mean over as many calls as take `least` seconds."""
    start, count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < least:
        call()
        count += 1
    return seconds / count * 1e3


def launches(call):
    """On the null GPU: the kernels, copies and graphs that the call launches."""
    counter = null_gpu.variable("launches")
    before = counter.value
    call()
    return counter.value - before


def wall_milliseconds(call):
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e3


def kernel_microseconds(call, rounds=3):
    """On a GPU: each kernel's launches and time in one call, the least of some rounds."""
    best = {}
    for _ in range(rounds):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            call()
            torch.cuda.synchronize()
        for event in profile.key_averages():
            if time := event.self_device_time_total:
                best[event.key] = min((time, event.count), best.get(event.key, (time, event.count)))
    return dict(sorted(best.items(), key=lambda item: item[1], reverse=True))


def _resident(field):
    return int(re.findall(rf"{field}:(.*)kB", Path("/proc/self/status").read_text())[0]) * 1024


def size_of(tensors):
    return sum(t.nbytes for t in tree_leaves(tensors))


def peak_megabytes(call):
    """The most that the call holds at once, less the tensors that it returns."""
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before, results = torch.cuda.memory_allocated(), call()
        peak = torch.cuda.max_memory_allocated()
    else:
        ctypes.CDLL(None).malloc_trim(0)  # freed memory that is still resident would hide new use
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before, results = _resident("VmRSS"), call()
        peak = _resident("VmHWM")
    return max(peak - before - size_of(results), 0) / 1e6


def as_call(function, inputs, backward):
    if not backward:
        return lambda: function(*inputs)
    leaves = [t.detach().requires_grad_() for t in inputs]
    out = function(*leaves)
    values = torch.randn(out.shape, generator=torch.Generator(DEVICE).manual_seed(1), device=DEVICE)
    upstream, out = torch.empty_like(out).copy_(values), None  # the same values, in its own layout
    return lambda: (out := function(*leaves), torch.autograd.grad(out, leaves, upstream))


def deterministically(call):
    def in_that_mode():
        torch._C._set_deterministic_algorithms(True)
        try:
            return call()
        finally:
            torch._C._set_deterministic_algorithms(False)

    return in_that_mode


@torch.no_grad()
def disagreement(ours, theirs, tolerance):
    """Says which result differs by more than the tolerance, if any does."""
    for i, (got, want) in enumerate(zip(ours, theirs, strict=True)):
        error = float((got.float() - want.float()).norm() / want.float().norm().clamp(min=1e-30))
        if not error <= tolerance:  # which also holds for NaN
            return f"result {i} differs by {error:.2g} of its norm"
    return None


def _best_rate(amount, call):
    times = [time_on_gpu(call).device_ms if ON_GPU else wall_milliseconds(call) for _ in range(10)]
    return amount / min(times) * 1e3


def _product_rate(dtype):
    """The better of a matrix product and a convolution, which on a CPU come from two libraries."""
    side, width = (8192, 512) if ON_GPU else (2048, 128)
    matrix = torch.randn(side, side, device=DEVICE).to(dtype)
    image, kernel = (
        torch.randn(shape).to(DEVICE, dtype, memory_format=torch.channels_last)
        for shape in ((8, width, 64, 64), (width, width, 3, 3))
    )
    return max(
        _best_rate(2 * side**3, lambda: matrix @ matrix),
        _best_rate(18 * width * image.numel(), lambda: torch.conv2d(image, kernel, padding=1)),
    )


@cache
def machine(kind):
    packages = ["torch", "torchvision", *["triton"] * ON_GPU]
    versions = {"Python": platform.python_version()} | {name: version(name) for name in packages}
    facts = dict(re.findall(r"(.+?)\s*: (.*)", Path("/proc/cpuinfo").read_text()))
    cpu = (
        f"{facts.get('model name', platform.machine())} ({torch.backends.cpu.get_cpu_capability()})"
    )
    if kind == "host":
        return {"kind": kind, "device": f"{cpu} and the null GPU", "versions": versions}
    device = (
        torch.cuda.get_device_name() if ON_GPU else f"{torch.get_num_threads()} threads of {cpu}"
    )
    source = torch.rand(2**28, device=DEVICE)
    target, dtypes = torch.zeros_like(source), (torch.float32, torch.bfloat16)
    return {
        "kind": kind,
        "device": device,
        "versions": versions,
        "bytes_per_second": _best_rate(2 * source.nbytes, lambda: target.copy_(source)),
        "operations_per_second": {str(dtype): _product_rate(dtype) for dtype in dtypes},
    }

"""Checks and times each entry's candidates on a GPU, and keeps the fastest."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from statistics import geometric_mean, median
from typing import NamedTuple

import torch
from torch import Tensor

from dp_kernels._core.gpus import gpu_obstacle
from dp_kernels._core.verify import HALF_TOLERANCE, relative_error
from dp_kernels.ops import OPS, chosen_ops
from dp_kernels.tuning import saved, tables
from dp_kernels.tuning.candidates import Choice, candidates
from dp_kernels.tuning.device_time import time_on_gpu
from dp_kernels.tuning.workloads import Workload, op_of, preconditions, workloads

GAIN = 1.05  # a candidate must be this much faster than the default, or noise would choose
ROUNDS = 7
COMPILING = 0.55  # the share of the time in which other processes compile
RESERVE = 0.1  # the share that is kept for the last candidate, whose compilation cannot be stopped
# The share of a result that may exceed the limit: float32 misplaces the voxels next to a camera.
OUTLIERS = {"frustum_to_bev": 1e-3, "frustum_to_voxel": 1e-3}
# A 16-bit entry is timed in bfloat16. These have other code for float16, which it also serves.
CUDA_CANDIDATES = "cuda", "slabs"
SHARES_KERNELS_WITH = {"window_attention": "attention", "group_norm": "group_norm_silu"}


class Trial(NamedTuple):
    """The outcome for one candidate."""

    choice: Choice
    microseconds: float | None  # the geometric mean of its workloads' queued times, if it is right
    detail: str = ""  # why it has no time
    is_wrong: bool = False  # whether it ran, and disagreed with the reference


class Tuned(NamedTuple):
    """The outcome for one entry of the GPU's table."""

    entry: str
    chosen: Choice | None  # None if the time ran out before it, or if no candidate passed
    trials: list[Trial]  # the default's is the first. There are none if the time ran out


def tune(
    device: torch.device | str = "cuda",
    ops: Iterable[str] | None = None,
    seconds: float = 180,
    report: Callable[[Tuned], None] | None = None,
) -> list[Tuned]:
    """Finds the fastest kernels and tile sizes for this GPU, which ops then use in every process.

    Each candidate is first checked against the float64 reference. The choices are saved in the
    user's cache as they are made. Nothing else should use the GPU meanwhile.

    Args:
        ops: names among those of `backends()`. By default, all that have candidates.
        seconds: the time to take. Another call starts with the entries that this did not reach.
        report: is called with each entry's outcome, as soon as it is known.

    Raises:
        RuntimeError: if the GPU cannot run the ops, or a candidate leaves it unusable.
    """
    deadline = time.monotonic() + seconds * (1 - RESERVE)
    names = chosen_ops("tune", ops)
    if not 0 < seconds < math.inf:
        raise ValueError(f"tune: seconds must be positive and finite, got {seconds}")
    device = _checked_device(device)
    entries = _entries(device, [SHARES_KERNELS_WITH.get(name, name) for name in names])
    saved.write(device, saved.read(device))  # a cache that cannot be written should fail now

    from dp_kernels.tuning.compiling import compile_ahead  # which is also run as a script

    compile_ahead(entries, device, seconds * COMPILING)
    outcomes = []
    with torch.cuda.device(device), torch.inference_mode(False), torch.enable_grad():
        for entry in entries:
            with torch.autocast("cuda", enabled=False):
                outcomes.append(_tune_entry(entry, device, deadline))
            if report:
                report(outcomes[-1])
    return outcomes


def _checked_device(given: torch.device | str) -> torch.device:
    device = torch.device(given)
    if device.type != "cuda":
        raise ValueError(f"tune: only a GPU's kernels are tuned, got {device}")
    if obstacle := gpu_obstacle(device):
        raise RuntimeError(f"tune: {obstacle}")
    if torch.are_deterministic_algorithms_enabled():
        raise RuntimeError("tune: deterministic mode uses no tuned choice, so turn it off first")
    return torch.device(
        "cuda", torch.cuda.current_device() if device.index is None else device.index
    )


def _entries(device: torch.device, ops: Sequence[str]) -> list[str]:
    """Returns these ops' entries, the untuned ones first.

    Each part is in order of what it can gain: choices of kernels, 16-bit tiles, and 32-bit tiles.
    """
    table = tables.defaults(tables.architecture_of(device))
    done = tables.tuned_choices(device)
    entries = [x for x in table if op_of(x) in ops and len(candidates(x, table[x])) > 1]
    return sorted(entries, key=lambda x: (x in done, isinstance(table[x], list), "32-bit" in x))


def _tune_entry(entry: str, device: torch.device, deadline: float) -> Tuned:
    table = tables.defaults(tables.architecture_of(device))
    calls = workloads(entry, device) if time.monotonic() < deadline else []
    trials = []
    for choice in candidates(entry, table[entry]):
        if time.monotonic() >= deadline:
            return Tuned(entry, None, [])
        with tables.overridden(preconditions(entry, table) | {entry: choice}):
            trials.append(_try(choice, calls))
        if _has_faulted():
            tables.save_choice(device, entry, table[entry])  # so the next run takes it last
            raise RuntimeError(
                f"tune: the candidate {choice} for {entry} left the GPU unusable in this process "
                f"({trials[-1].detail}). The entry keeps its default. Run this again to tune the "
                "others"
            )
    chosen = fastest(trials)
    if chosen is not None:
        tables.save_choice(device, entry, chosen)
    return Tuned(entry, chosen, trials)


def fastest(trials: Sequence[Trial]) -> Choice | None:
    """Returns the default, which is first, unless it has no time or another is clearly faster."""
    default, *others = trials
    best = None if default.microseconds is None else default.choice
    time_to_beat = math.inf if default.microseconds is None else default.microseconds / GAIN
    for trial in others:
        if trial.microseconds is not None and trial.microseconds < time_to_beat:
            best = trial.choice
            time_to_beat = trial.microseconds
    return best


def _try(choice: Choice, calls: Sequence[Workload]) -> Trial:
    times = []
    try:
        if choice in CUDA_CANDIDATES:
            for workload in (each.in_float16() for each in calls if each.is_bfloat16):
                if detail := _disagreement(workload, workload.prepared()()):
                    return Trial(choice, None, f"in float16, {detail}", is_wrong=True)
        for workload in calls:
            call = workload.prepared()
            if detail := _disagreement(workload, call()):
                return Trial(choice, None, detail, is_wrong=True)
            times.append(_queued_microseconds(call))
    except Exception as error:  # as when its tiles need more shared memory than there is
        return Trial(choice, None, f"{type(error).__name__}: {error}".splitlines()[0])
    return Trial(choice, geometric_mean(times))


def _disagreement(workload: Workload, results: Sequence[Tensor]) -> str | None:
    """Says how far the results are from the reference's, if that is too far."""
    is_half = results[0].element_size() == 2
    limit = HALF_TOLERANCE if is_half else OPS[workload.op].tolerance
    pairs = zip(results, workload.expected, strict=True)
    outliers = OUTLIERS.get(workload.op, 0)
    largest = max(relative_error(got, want, outliers) for got, want in pairs)
    if largest <= limit:
        return None
    return f"{workload.op} is off by {largest:.1e}, and the limit is {limit:.0e}"


def _has_faulted() -> bool:
    """Whether a kernel has made an error, such as an illegal access, that CUDA cannot outlive."""
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


def _queued_microseconds(call: Callable[[], object]) -> float:
    head_start = 2 * time_on_gpu(call).host_ms + 1
    milliseconds = median(time_on_gpu(call, head_start).device_ms for _ in range(ROUNDS))
    return max(1e3 * milliseconds, 1e-3)

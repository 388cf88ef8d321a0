"""The time that a GPU takes for a call whose launches are already queued."""

from collections.abc import Callable

import torch

CYCLES_PER_MILLISECOND = 2_000_000  # about the fastest clock of any GPU


def queued_milliseconds(call: Callable[[], object], head_start: float) -> float:
    """The GPU spins for `head_start` milliseconds first, while the host launches the call.

    So the host's time counts only if it is longer than that, or if the call waits for the GPU.
    """
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    torch.cuda._sleep(int(head_start * CYCLES_PER_MILLISECOND))
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)

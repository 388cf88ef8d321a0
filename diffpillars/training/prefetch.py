"""Prepares the coming steps' batches in worker processes, while the device works on this step."""

import gc
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset

from diffpillars.errors import InputError
from diffpillars.runtime.console import log
from diffpillars.runtime.signals import stop_signals
from diffpillars.structures import Batch
from diffpillars.training.batches import Batches

MAX_DEFAULT_WORKERS = 8


def default_workers(device: torch.device) -> int:
    """The usual number of workers: this process's spare cores for a GPU, and 0 for the CPU."""
    if device.type != "cuda":  # the cores are busy with the step
        return 0
    cores = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(max(cores - 1, 1), MAX_DEFAULT_WORKERS)


class _Steps(Dataset[Any]):
    """A run's steps as a data set, whose items are the host's parts of their batches."""

    def __init__(self, batches: Batches) -> None:
        self.batches = batches

    def __getitem__(self, step: int) -> Any:
        """The host's part of a step's batch, or the error that prevented it."""
        try:
            batch = self.batches.on_host(step)
        except InputError as error:  # if it were raised, its message would gain a traceback
            return error
        try:  # the queue would do this in a thread, where a failure leaves the trainer waiting
            return tree_map_only(torch.Tensor, torch.Tensor.share_memory_, batch)
        except RuntimeError as error:
            return MemoryError(str(error))


def _leave_signals_to_the_trainer(_: int) -> None:
    """Has a worker ignore the signals that reach every process, so the trainer can save."""
    for number in stop_signals():
        signal.signal(number, signal.SIG_IGN)


@contextmanager
def prefetched(batches: Batches, first: int, workers: int) -> Iterator[Callable[[int], Batch]]:
    """Yields a function like `batches`, which has the steps from `first` on ready in advance.

    A batch depends on its step alone, so neither the workers' number nor a resume changes it.
    """
    if not workers or first >= batches.config.steps:
        yield batches
        return
    gc.collect()  # a worker that collected a CUDA tensor would crash
    loader = DataLoader(
        _Steps(batches),
        batch_size=None,
        sampler=range(first, batches.config.steps),
        num_workers=workers,
        collate_fn=lambda batch: batch,
        pin_memory=batches.device.type == "cuda",
        worker_init_fn=_leave_signals_to_the_trainer,
        multiprocessing_context="fork",
    )
    prepared: Any = iter(loader)
    upcoming: int | None = first

    def stop_workers() -> None:
        processes = [*prepared._workers]
        prepared._shutdown_workers()
        for process in processes:  # one that is still busy has ignored torch's SIGTERM
            process.kill()

    def batch_of(step: int) -> Batch:
        nonlocal upcoming
        if step != upcoming:
            return batches(step)
        upcoming = step + 1
        batch = next(prepared)
        if isinstance(batch, InputError):
            raise batch
        if isinstance(batch, MemoryError):
            upcoming = None
            stop_workers()
            log(
                f"The workers ran out of shared memory ({batch}), so training goes on without "
                "them. Enlarge /dev/shm, as Docker's '--shm-size' does, or lower --workers."
            )
            return batches(step)
        return batches.on_device(batch)

    try:
        yield batch_of
    finally:
        stop_workers()

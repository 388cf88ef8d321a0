"""The processes that train one model together, as `torchrun` starts them."""

import atexit
import os
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from diffpillars.errors import InputError
from diffpillars.runtime.devices import choose_device

Value = TypeVar("Value")


@dataclass(frozen=True)
class ProcessGroup:
    """The processes of a run, each of which must call every method. By default, one alone."""

    rank: int = 0
    world_size: int = 1
    host_group: Any = None  # torch's group for CPU tensors, if its default group cannot send them

    @property
    def is_main(self) -> bool:
        """Whether this is the process that writes files."""
        return self.rank == 0

    def mean(self, values: Tensor) -> Tensor:
        """The mean of each value over all processes."""
        if self.world_size > 1:
            values = values / self.world_size
            distributed.all_reduce(values, group=self.host_group if values.is_cpu else None)
        return values

    def any(self, flag: bool) -> bool:
        """Whether the flag is set in any process. This waits for them all, but for no GPU."""
        return bool(self.mean(torch.tensor(float(flag))))

    def gather(self, value: Value) -> list[Value]:
        """Every process's value, in the order of their ranks. Any tensors must be on the CPU."""
        values = [value] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(values, value, self.host_group)
        return values

    def from_main(self, value: Value) -> Value:
        """The main process's value. Any tensors must be on the CPU."""
        values = [value]
        if self.world_size > 1:
            cpu = torch.device("cpu")
            distributed.broadcast_object_list(values, src=0, group=self.host_group, device=cpu)
        return values[0]

    def all_equal(self, value: int) -> bool:
        """Whether all processes have the same value."""
        extremes = torch.tensor([value, -value])
        if self.world_size > 1:
            distributed.all_reduce(extremes, distributed.ReduceOp.MAX, self.host_group)
        largest, negated_smallest = extremes.tolist()
        return largest == -negated_smallest


SINGLE_PROCESS = ProcessGroup()


def _require_own_gpus(requested: str | torch.device) -> None:
    """Raises if several of torchrun's processes would share a GPU, given this `--device`."""
    processes = int(os.environ["LOCAL_WORLD_SIZE"])
    gpus = torch.cuda.device_count()
    names_one_gpu = str(requested).startswith("cuda:")
    if processes > gpus or (names_one_gpu and processes > 1):
        raise InputError(
            f"each of {processes} processes needs a GPU of its own, and this machine has "
            f"{gpus}: choose them with CUDA_VISIBLE_DEVICES, not --device"
        )


def join_processes(requested: str | torch.device) -> tuple[ProcessGroup, torch.device]:
    """Joins torchrun's other processes, if any. Returns the group and this process's own device."""
    device = choose_device(requested)
    if not distributed.is_torchelastic_launched():
        return SINGLE_PROCESS, device
    if device.type == "cuda":
        _require_own_gpus(requested)
    if not distributed.is_initialized():  # the group stays for any later run of this process
        distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        atexit.register(_leave)
    host = None
    if "gloo" not in distributed.get_backend_config():
        host = distributed.new_group(backend="gloo")
    return ProcessGroup(distributed.get_rank(), distributed.get_world_size(), host), device


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()

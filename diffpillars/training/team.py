"""The processes that train one model together, as `torchrun` starts them."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch
from torch import Tensor, distributed

from diffpillars.errors import InputError


@dataclass(frozen=True)
class Team:
    rank: int
    size: int

    @property
    def leads(self) -> bool:
        """Whether this is the process that writes files and messages."""
        return self.rank == 0

    def say(self, message: str) -> None:
        if self.leads:
            with suppress(OSError):  # the file that collects a job's messages may be on a full disk
                print(message, file=sys.stderr, flush=True)

    def mean(self, values: Tensor) -> Tensor:
        """Over all processes, each of which must call this."""
        if self.size > 1:
            values = values / self.size
            distributed.all_reduce(values)
        return values

    def any(self, flag: bool) -> bool:
        """Whether any process says so. It waits for them all, but for no GPU."""
        return bool(self.mean(torch.tensor(float(flag))))

    def agree(self, value: int) -> bool:
        """Whether all processes have this value."""
        extremes = torch.tensor([value, -value])
        if self.size > 1:
            distributed.all_reduce(extremes, distributed.ReduceOp.MAX)
        return not extremes.sum()


ALONE = Team(rank=0, size=1)


@contextmanager
def joined(device: torch.device) -> Iterator[tuple[Team, torch.device]]:
    """This process's team, and its own device of this kind."""
    if not distributed.is_torchelastic_launched():
        yield ALONE, device
        return
    if device.type == "cuda":
        processes, gpus = int(os.environ["LOCAL_WORLD_SIZE"]), torch.cuda.device_count()
        if processes > gpus or (device.index is not None and processes > 1):
            raise InputError(
                f"each of {processes} processes needs a GPU of its own, and this machine has "
                f"{gpus}: choose them with CUDA_VISIBLE_DEVICES, not --device"
            )
        device = torch.device("cuda", device.index or int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield Team(distributed.get_rank(), distributed.get_world_size()), device
    finally:
        distributed.destroy_process_group()

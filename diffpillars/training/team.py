"""The processes that train one model together, as `torchrun` starts them."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, distributed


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


ALONE = Team(rank=0, size=1)


@contextmanager
def joined(device: torch.device) -> Iterator[tuple[Team, torch.device]]:
    """This process's team, and its own device of this kind."""
    if not distributed.is_torchelastic_launched():
        yield ALONE, device
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield Team(distributed.get_rank(), distributed.get_world_size()), device
    finally:
        distributed.destroy_process_group()

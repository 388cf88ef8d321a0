"""Chooses a device, sets it up for a block of work, and gets tensors to it without a wait."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

import dp_kernels
from diffpillars.errors import InputError
from diffpillars.runtime.console import log


def require_device(name: str | torch.device) -> torch.device:
    """The device of this name, or an error that lists those of this machine."""
    gpus = torch.cuda.device_count()
    present = ["cpu"]
    if gpus:
        present += ["cuda", *(f"cuda:{i}" for i in range(gpus))]
    if str(name) not in present:
        raise InputError(f"there is no device {name!r}: this machine has {', '.join(present)}")
    return torch.device(name)


def choose_device(name: str | torch.device, ops: Sequence[str] | None = None) -> torch.device:
    """The device for "cpu", "cuda", "cuda:N" or "auto", after checking that `ops` can run on it.

    "auto" is a GPU if every op can run on it. A GPU's device always has its index.
    """
    gpus = torch.cuda.device_count()
    best = "cuda" if gpus else "cpu"
    device = require_device(best if name == "auto" else name)
    if device.type == "cpu":
        return device
    if device.index is None:
        device = torch.device("cuda", _own_gpu() % gpus)
    if obstacle := dp_kernels.gpu_obstacle(device, ops):
        if name != "auto":
            raise InputError(f"cannot use {name}: {obstacle}")
        log(f"Using the CPU, not the GPU: {obstacle}")
        return torch.device("cpu")
    return device


def _own_gpu() -> int:
    """The index that "cuda" stands for: the process's rank under torchrun, or the current GPU."""
    if "LOCAL_RANK" in os.environ:
        return int(os.environ["LOCAL_RANK"])
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Like `tensor.to(device)`, but through pinned memory, so the host does not wait for a GPU."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def use_fastest_convolutions() -> ExitStack:
    """Sets cuDNN as training, inference and the benchmarks have it, until the result is closed.

    cuDNN times its algorithms once for each shape, unless deterministic ones are asked for. float32
    is not rounded to TF32, unless torch's `fp32_precision` settings have been changed.
    """
    cudnn: Any = torch.backends.cudnn
    undo = ExitStack()
    if not (cudnn.deterministic or torch.are_deterministic_algorithms_enabled()):
        undo.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
        cudnn.benchmark = True
    precisions = cudnn.fp32_precision, cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    if precisions == ("none", "tf32", "tf32"):  # torch's defaults
        undo.callback(setattr, cudnn, "allow_tf32", True)
        cudnn.allow_tf32 = False
    return undo


class _ConvolutionSettings:
    """A context for cuDNN's settings, which the first thread to enter sets and the last resets."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.users = 0

    def __enter__(self) -> None:
        with self.lock:
            if self.users == 0:
                self.undo = use_fastest_convolutions()
            self.users += 1

    def __exit__(self, *error: object) -> None:
        with self.lock:
            self.users -= 1
            if self.users == 0:
                self.undo.close()


_CONVOLUTION_SETTINGS = _ConvolutionSettings()


@contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    """For this block alone, makes a GPU the current one, and calls `use_fastest_convolutions`."""
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device), _CONVOLUTION_SETTINGS:
        yield

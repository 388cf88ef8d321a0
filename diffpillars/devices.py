"""Gets values to a device without making the host wait for it, and replays repeated GPU work."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, wraps
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch._guards import active_fake_mode

Maker = TypeVar("Maker", bound=Callable[..., Any])


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """As `tensor.to(device)`, which would wait for all that a GPU has queued."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def cached_tensors(make: Maker) -> Maker:
    """`functools.cache` for a function that makes tensors, which callers must not modify in place.

    A tracer such as `torch.export` gets tensors of its own, since its fakes must not outlive it.
    """
    remembered = cache(torch.inference_mode(False)(make))

    @wraps(make)
    def tensors(*args: Any) -> Any:
        is_traced = torch.compiler.is_compiling() or active_fake_mode() or torch.jit.is_tracing()
        is_traced = is_traced or torch._C._are_functorch_transforms_active()
        return make(*args) if is_traced else remembered(*args)

    tensors.cache_clear = remembered.cache_clear  # type: ignore[attr-defined]
    return cast(Maker, tensors)


@cached_tensors
def constant(
    values: tuple[Any, ...], device: torch.device, dtype: torch.dtype = torch.float32
) -> Tensor:
    """A tensor that is made and copied once for each device, and is then shared."""
    return torch.tensor(values, dtype=dtype, device=device)


def use_fastest_convolutions() -> None:
    """The cuDNN settings of the commands and the benchmarks, for the rest of the process.

    cuDNN times its algorithms once for each shape, and float32 is not rounded to TF32.
    """
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False


def product_dtype(device: torch.device) -> torch.dtype:
    """The dtype in which layers multiply on this device, as autocast now stands."""
    is_low = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_low else torch.float32


def full_precision(device: torch.device) -> AbstractContextManager[object]:
    """Suspends autocast, as coordinates need."""
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)


class _Recording:
    def __init__(self, module: nn.Module, inputs: tuple[Tensor, ...], key: object) -> None:
        self.key, self.graph = key, torch.cuda.CUDAGraph()
        dtype, is_low = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
        # Autocast's cached weights would be freed under the graph, and miss any training since.
        with torch.cuda.device(inputs[0].device), torch.autocast("cuda", dtype, is_low, False):
            self.inputs, stream = [t.clone() for t in inputs], torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                module(*self.inputs)  # compiles and loads the kernels, which a graph cannot do
            with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
                self.output = module(*self.inputs)

    def __call__(self, *inputs: Tensor) -> Tensor:
        for own, given in zip(self.inputs, inputs, strict=True):
            own.copy_(given)
        self.graph.replay()
        return self.output.clone()


_RECORDINGS: WeakKeyDictionary[nn.Module, _Recording] = WeakKeyDictionary()


def replayed(module: nn.Module) -> Callable[..., Tensor]:
    """`module` as a CUDA graph, for calls without gradients whose inputs all have the same sizes.

    A module keeps its last graph, and the memory of one call, for as long as that graph fits.
    """
    recording: _Recording | None = None

    def call(*inputs: Tensor) -> Tensor:
        nonlocal recording
        if recording is None:
            key = (
                [(t.shape, t.stride(), t.dtype, t.device) for t in inputs],
                [(p.data_ptr(), p.stride(), p.dtype) for p in module.parameters()],
                torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
                (torch.is_inference_mode_enabled(), torch.are_deterministic_algorithms_enabled()),
                (threading.get_ident(), torch.cuda.current_stream(inputs[0].device)),
            )
            recording = _RECORDINGS.get(module)
            if recording is None or recording.key != key:
                recording = _RECORDINGS[module] = _Recording(module, inputs, key)
        return recording(*inputs)

    return call

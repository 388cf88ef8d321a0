"""Chooses a device, gets values to it without a wait, and replays GPU work as CUDA graphs."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import wraps
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch._guards import active_fake_mode

import dp_kernels
from diffpillars.console import log
from diffpillars.errors import InputError

Maker = TypeVar("Maker", bound=Callable[..., Any])
Result = TypeVar("Result")


def require_device(name: str | torch.device) -> torch.device:
    """The device of this name, or an error that lists those of this machine."""
    gpus = torch.cuda.device_count()
    present = ["cpu", *["cuda"][:gpus], *(f"cuda:{i}" for i in range(gpus))]
    if str(name) not in present:
        raise InputError(f"there is no device {name!r}: this machine has {', '.join(present)}")
    return torch.device(name)


def choose_device(name: str | torch.device, ops: Sequence[str] | None = None) -> torch.device:
    """The device for "cpu", "cuda", "cuda:N" or "auto", after checking that `ops` can run on it.

    "auto" is a GPU if every op can run on it. A GPU's device always has its index.
    """
    gpus = torch.cuda.device_count()
    device = require_device(("cuda" if gpus else "cpu") if name == "auto" else name)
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


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured. Asking does not initialise CUDA."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def cached_tensors(make: Maker) -> Maker:
    """`functools.cache` for a function that makes tensors, which callers must not modify in place.

    A tracer such as `torch.export` bypasses the cache, since its fake tensors must not outlive it.
    Nor is a tensor kept that is made during a CUDA graph's capture, which computes no values.
    """
    remembered: dict[tuple[Any, ...], Any] = {}

    @wraps(make)
    def tensors(*args: Any) -> Any:
        is_traced = torch.compiler.is_compiling() or active_fake_mode() or torch.jit.is_tracing()
        is_traced = is_traced or torch._C._are_functorch_transforms_active()
        if is_traced:
            return make(*args)
        if args in remembered:
            return remembered[args]
        with torch.inference_mode(False):
            made = make(*args)
        if not is_capturing():
            remembered[args] = made
        return made

    tensors.cache_clear = remembered.clear  # type: ignore[attr-defined]
    return cast(Maker, tensors)


@cached_tensors
def constant(
    values: tuple[Any, ...], device: torch.device, dtype: torch.dtype = torch.float32
) -> Tensor:
    """A tensor of these values. It is cached for each device, so do not modify it in place."""
    return torch.tensor(values, dtype=dtype, device=device)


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
    """All threads share cuDNN's settings, so the first to enter sets them and the last resets."""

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


def has_fast_bf16(device: torch.device) -> bool:
    """Whether this is a GPU, or a CPU with instructions that multiply bfloat16."""
    return device.type == "cuda" or (device.type == "cpu" and torch.cpu._is_avx512_bf16_supported())


def autocast_dtype(device: torch.device) -> torch.dtype:
    """Autocast's dtype on this device, or float32 if autocast is off."""
    is_enabled = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_enabled else torch.float32


def no_autocast(device: torch.device) -> AbstractContextManager[object]:
    """Suspends autocast, since bfloat16 is too coarse for coordinates."""
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)


class CaptureError(InputError):
    """Some work could not be captured as a CUDA graph. None of it has run on the GPU."""


def capture_graph(
    work: Callable[[], Result], stream: torch.cuda.Stream
) -> tuple[torch.cuda.CUDAGraph, Result]:
    """Records `work` on `stream`, which must be on the current device. Also returns its result.

    Raises:
        CaptureError: with the first line of what went wrong. CUDA's state is then as it was, so
            the work can still run op by op. What `work` changed in Python is not undone.
    """
    try:
        return _record(work, stream)
    except CaptureError:
        _release_generator(stream)
        _release_backward()
        raise


def _record(
    work: Callable[[], Result], stream: torch.cuda.Stream
) -> tuple[torch.cuda.CUDAGraph, Result]:
    graph = torch.cuda.CUDAGraph()
    pool = torch.cuda.graph_pool_handle()
    # Other threads, such as the one that pins the next batches, may go on using CUDA meanwhile.
    capture = torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local")
    cause = None  # after an illegal call, ending the capture fails too, with a vaguer error
    try:
        # A capture that fails to end does not restore the current stream itself.
        with torch.cuda.stream(stream), capture:
            try:
                return graph, work()
            except Exception as error:
                cause = error
                raise
    except Exception as error:
        cause = cause or error
        _discard(graph, pool, stream.device.index)
        first_line = str(cause).partition("\n")[0]
        message = f"the capture failed with {type(cause).__name__}: {first_line}"
        raise CaptureError(message) from cause
    finally:
        del cause  # its traceback holds this frame, and that cycle would keep the tensors of `work`


# Before torch 2.13, the allocator of pinned memory keeps a pointer to each of these.
_UNENDED_GRAPHS: list[torch.cuda.CUDAGraph] = []


def _discard(graph: torch.cuda.CUDAGraph, pool: tuple[int, int], device: int) -> None:
    """Gives up the memory pool of a failed capture."""
    try:
        graph.pool()
        has_ended = True
    except RuntimeError:
        has_ended = False
    graph.reset()
    if has_ended or torch.__version__ >= "2.14":
        return
    # An older torch takes such a capture to be under way for ever, and never frees its memory.
    # Each of these calls raises if there is nothing for it to undo.
    _UNENDED_GRAPHS.append(graph)
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device, pool)
    with suppress(RuntimeError):
        torch._C._cuda_releasePool(device, pool)


def _release_generator(stream: torch.cuda.Stream) -> None:
    """Before torch 2.12, the GPU's generator gives no random numbers until some capture ends."""
    scratch = torch.empty(1, device=stream.device)
    try:
        _record(scratch.zero_, stream)
    except CaptureError:  # nothing can be captured, so no other graph shares the generator's state
        generator = torch.cuda.default_generators[stream.device.index]
        generator.graphsafe_set_state(generator.clone_state())


@torch.inference_mode(False)
def _release_backward() -> None:
    """A backward pass that raised keeps its pending nodes and their tensors until the next one."""
    torch.zeros((), device="cpu", requires_grad=True).backward()


class _CapturedGraph:
    """A module's graph for one `key`. If the capture failed, `graph` is None."""

    graph: torch.cuda.CUDAGraph | None = None

    def __init__(self, module: nn.Module, inputs: tuple[Tensor, ...], key: object) -> None:
        self.key = key
        dtype, is_enabled = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
        # Autocast's cached weights would be freed under the graph, and miss any training since.
        with torch.cuda.device(inputs[0].device), torch.autocast("cuda", dtype, is_enabled, False):
            self.inputs, stream = [t.clone() for t in inputs], torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                module(*self.inputs)  # compiles and loads the kernels, which a graph cannot do
            try:
                self.graph, self.output = capture_graph(lambda: module(*self.inputs), stream)
            except CaptureError as error:
                log(f"{type(module).__name__} runs without a CUDA graph, since {error}")

    def run(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        if self.graph is None:
            return module(*inputs)
        for own, given in zip(self.inputs, inputs, strict=True):
            own.copy_(given)
        self.graph.replay()
        return self.output.clone()


_GRAPHS: WeakKeyDictionary[nn.Module, _CapturedGraph] = WeakKeyDictionary()


def cuda_graphed(module: nn.Module) -> Callable[..., Tensor]:
    """`module` as a CUDA graph, for calls without gradients whose inputs all have the same sizes.

    A module keeps its last graph, with the memory of one call, until a call needs another graph.
    If a capture fails, this says so once, and such calls run op by op.
    """
    captured: _CapturedGraph | None = None

    def call(*inputs: Tensor) -> Tensor:
        nonlocal captured
        if captured is None:
            key = (
                [(t.shape, t.stride(), t.dtype, t.device) for t in inputs],
                [(p.data_ptr(), p.stride(), p.dtype) for p in module.parameters()],
                torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
                (torch.is_inference_mode_enabled(), torch.are_deterministic_algorithms_enabled()),
                (threading.get_ident(), torch.cuda.current_stream(inputs[0].device)),
            )
            captured = _GRAPHS.get(module)
            if captured is None or captured.key != key:
                captured = _GRAPHS[module] = _CapturedGraph(module, inputs, key)
        return captured.run(module, inputs)

    return call

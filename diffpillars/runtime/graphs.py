"""Records GPU work as CUDA graphs, and recovers from a capture that fails."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from diffpillars.errors import InputError
from diffpillars.runtime.console import log

Result = TypeVar("Result")


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured. Asking does not initialise CUDA."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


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
    """Frees the GPU's generator, which before torch 2.12 is stuck until some capture ends."""
    scratch = torch.empty(1, device=stream.device)
    try:
        _record(scratch.zero_, stream)
    except CaptureError:  # nothing can be captured, so no other graph shares the generator's state
        generator = torch.cuda.default_generators[stream.device.index]
        generator.graphsafe_set_state(generator.clone_state())


@torch.inference_mode(False)
def _release_backward() -> None:
    """Frees the nodes and tensors that a failed backward pass keeps until the next one."""
    torch.zeros((), device="cpu", requires_grad=True).backward()


class _CapturedGraph:
    """A module's graph for one `key`. If the capture failed, `graph` is None."""

    graph: torch.cuda.CUDAGraph | None = None

    def __init__(self, module: nn.Module, inputs: tuple[Tensor, ...], key: object) -> None:
        self.key = key
        dtype = torch.get_autocast_dtype("cuda")
        is_enabled = torch.is_autocast_enabled("cuda")
        # Autocast's cached weights would be freed under the graph, and miss any training since.
        autocast = torch.autocast("cuda", dtype, enabled=is_enabled, cache_enabled=False)
        with torch.cuda.device(inputs[0].device), autocast:
            self.inputs = [t.clone() for t in inputs]
            stream = torch.cuda.Stream()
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
                captured = _CapturedGraph(module, inputs, key)
                _GRAPHS[module] = captured
        return captured.run(module, inputs)

    return call

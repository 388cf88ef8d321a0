"""Kernel launches and allocations that are prepared once, so that repeating them is cheap."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dp_kernels.layouts import dense_strides

# A torch without CUDA lacks these, and runs only the interpreter, which needs neither.
_current_device: Any = getattr(torch._C, "_cuda_getDevice", None)
_current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)


class Launch:
    """A kernel with its grid, its options and its last arguments, on the device of `like`.

    The first call lets Triton choose and compile a variant. Later calls go straight to that
    variant, so their arguments must be alike: the same integers, and tensors of the same dtypes
    whose addresses are multiples of 16 if the first call's were.
    """

    def __init__(
        self, kernel: Any, grid: Sequence[int], like: Tensor, *last: Any, **options: int
    ) -> None:
        self.kernel, self.grid, self.last, self.options = kernel, (*grid, 1, 1)[:3], last, options
        self.device = like.get_device()
        self.run: Any = None
        self.handles: tuple[Any, ...] = ()

    def __call__(self, *args: Any) -> None:
        device = self.device
        if self.run is not None and _current_device() == device:
            self.run(_current_stream(device), *(self.handles + args + self.last))
            return
        with torch.cuda.device(device):
            if self.run is not None:
                self.run(_current_stream(device), *(self.handles + args + self.last))
                return
            compiled = self.kernel[self.grid](*args, *self.last, **self.options)
        if compiled is not None:  # Triton's interpreter compiles nothing
            self.compiled = compiled  # which unloads its code when it is dropped
            # The last three would be for Triton's own profiler.
            self.handles = compiled.function, compiled.packed_metadata, None, None, None
            self.run = partial(compiled.run, *self.grid)


def allocator(
    like: Tensor,
    shape: Sequence[int],
    order: Sequence[int] | None = None,
    dtype: torch.dtype | None = None,
) -> Callable[[], Tensor]:
    """Returns a function that allocates this shape in this memory order, on `like`'s device."""
    sample = like.new_empty(0, dtype=dtype)
    return partial(sample.new_empty_strided, tuple(shape), dense_strides(shape, order))


def densifier(like: Tensor, order: Sequence[int] | None = None) -> Callable[[Tensor], Tensor]:
    """Returns a function that puts a tensor laid out as `like` in this memory order.

    It copies only if `like` is not already dense in that order.
    """
    if like.permute(tuple(order or range(like.dim()))).is_contiguous():
        return lambda tensor: tensor
    allocate = allocator(like, like.shape, order)
    return lambda tensor: allocate().copy_(tensor)

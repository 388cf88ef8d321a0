"""Launches and allocations that are worked out once, and then cost the host little."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dp_kernels.layouts import dense_strides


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
        self.compiled: Any = None

    def __call__(self, *args: Any) -> None:
        compiled, device = self.compiled, self.device
        if compiled is None or torch._C._cuda_getDevice() != device:
            with torch.cuda.device(device):  # Triton's interpreter returns no compiled kernel
                self.compiled = self.kernel[self.grid](*args, *self.last, **self.options)
            return
        compiled.run(
            *self.grid,
            torch._C._cuda_getCurrentRawStream(device),
            compiled.function,
            compiled.packed_metadata,
            None,  # these three are for Triton's own profiler
            None,
            None,
            *args,
            *self.last,
        )


def allocator(
    like: Tensor,
    shape: Sequence[int],
    order: Sequence[int] | None = None,
    dtype: torch.dtype | None = None,
) -> Callable[[], Tensor]:
    """Makes tensors of this shape, with their axes in this order in memory, beside `like`."""
    sample = like.new_empty(0, dtype=dtype)
    return partial(sample.new_empty_strided, tuple(shape), dense_strides(shape, order))


def densifier(like: Tensor, order: Sequence[int] | None = None) -> Callable[[Tensor], Tensor]:
    """Copies tensors with the layout of `like` into this order, unless they are in it already."""
    if like.permute(tuple(order or range(like.dim()))).is_contiguous():
        return lambda tensor: tensor
    allocate = allocator(like, like.shape, order)
    return lambda tensor: allocate().copy_(tensor)

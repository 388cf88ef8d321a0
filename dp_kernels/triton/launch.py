"""Kernel launches and allocations that are prepared once, so that repeating them is cheap."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from triton import next_power_of_2

from dp_kernels._core.internals import Relaunch, triton_relauncher
from dp_kernels._core.layouts import dense_strides


class Launch:
    """A kernel with its grid, its options and its last arguments, on the device of `like`.

    The first call lets Triton choose and compile a variant. Later calls go straight to that
    variant, so their arguments must be alike: the same integers, and tensors of the same dtypes
    whose addresses are multiples of 16 if the first call's were.
    """

    def __init__(
        self, kernel: Any, grid: Sequence[int], like: Tensor, *last: Any, **options: int
    ) -> None:
        self.kernel = kernel
        self.grid = (*grid, 1, 1)[:3]
        self.last = last
        # Fused multiply-adds are Triton's default. From 3.9 on, it warns that they will not be.
        self.options = {"enable_fp_fusion": True} | options
        self.device = like.get_device()
        self.compiled: Any = None  # the variant, which unloads its code when it is dropped
        self.relaunch: Relaunch | None = None

    def __call__(self, *args: Any) -> None:
        args += self.last
        if self.relaunch is not None:
            self.relaunch(args)
            return
        with torch.cuda.device(self.device):
            compiled = self.kernel[self.grid](*args, **self.options)
            if compiled is not self.compiled:  # Triton's interpreter compiles nothing
                self.compiled = compiled
                self.relaunch = triton_relauncher(compiled, self.grid, self.device, args)


def block_size(size: int, most: int) -> int:
    """Returns the side of a block for `size` values. A matrix product needs at least 16."""
    return min(max(next_power_of_2(size), 16), most)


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

"""Keeps a training step from the convolutions whose gradients the CPU's bfloat16 gets wrong.

oneDNN's bfloat16 kernel reads uninitialised memory into the weight's gradient if a map is narrower
than the stride, or if a volume is shallower than the kernel.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


@contextmanager
def narrow_gradients_in_float32() -> Iterator[None]:
    """Within this block, the CPU differentiates bfloat16 convolutions of narrow maps in float32.

    It stands in for one op's kernel. On AMD EPYC, a dispatch mode made a step 7% slower.
    """
    plain = torch.library.get_kernel("aten::convolution_backward", "CPU").call_boxed

    def kernel(keys: Any, grad: Tensor, x: Tensor, weight: Tensor, *options: Any) -> Any:
        _, stride, _, _, is_transposed, *_ = options
        fine_map = grad if is_transposed else x
        if x.dtype != torch.bfloat16 or not _is_narrow(fine_map, weight, stride):
            return plain(keys, grad, x, weight, *options)
        gradients = plain(keys, grad.float(), x.float(), weight.float(), *options)
        return tuple(None if each is None else each.bfloat16() for each in gradients)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("convolution_backward", kernel, "CPU", with_keyset=True)
        yield


def _is_narrow(x: Tensor, weight: Tensor, stride: Sequence[int]) -> bool:
    """Whether the kernel or the stride spans a side of the map."""
    sides = zip(x.shape[2:], weight.shape[2:], strict=True)
    return any(side <= max(extent, *stride) for side, extent in sides)

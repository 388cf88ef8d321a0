"""Tensors' memory layouts: allocating in one, and recognising a call that repeats one."""

from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Parameter

Value = TypeVar("Value")

TOKENS_FIRST = 0, 2, 1, 3  # attention's ``[B, heads, N, d]``, with a token's heads side by side
CACHE_SIZE = 1024  # layouts that each op remembers

_Keys = torch._C.DispatchKeySet
_ORDINARY = _Keys(torch._C.DispatchKey.BackendSelect) | _Keys(torch._C.DispatchKey.ADInplaceOrView)
_INTERCEPTING = ~_ORDINARY.raw_repr()
_included_keys = torch._C._dispatch_tls_local_include_set
_SEQUENCES = tuple, list
_CACHES: list[dict[Hashable, Any]] = []


def channels_last(dimensions: int) -> tuple[int, ...]:
    """The axes of a channels-last ``[B, C, ...]``, from the outermost in memory."""
    return 0, *range(2, dimensions), 1


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """The strides that lay the axes out in `order`, outermost first. By default, row-major."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def empty_in_order(like: Tensor, shape: Sequence[int], order: Sequence[int] | None) -> Tensor:
    """A new tensor with `dense_strides`. Unlike a permuted view, it may be modified in place."""
    return like.new_empty_strided(shape, dense_strides(shape, order))


def empty_channels_last(like: Tensor, shape: Sequence[int]) -> Tensor:
    return empty_in_order(like, shape, channels_last(len(shape)))


def empty_in_layout(like: Tensor, planar: bool) -> Tensor:
    """A new ``[B, C, ...]`` of the same shape: contiguous if `planar`, and else channels-last."""
    return empty_in_order(like, like.shape, None if planar else channels_last(like.dim()))


def weight_by_level(weight: Tensor, channels: int, levels: int) -> Tensor:
    """The lift's weight ``[O, C·Z]`` as its kernels read it, ``[Z, C, O]``. This is a view."""
    outputs, (per_output, per_column) = weight.shape[0], weight.stride()
    strides = per_column, levels * per_column, per_output
    return weight.as_strided((levels, channels, outputs), strides)


def weight_from_levels(levels: Tensor, like: Tensor, channels: int) -> Tensor:
    """The inverse of `weight_by_level`, as a new tensor, without the last two axes' padding."""
    weight = like.new_empty(like.shape)
    target = weight_by_level(weight, channels, len(levels))
    target.copy_(levels if levels.shape == target.shape else levels[:, :channels, : len(like)])
    return weight


def is_intercepted() -> bool:
    """Whether a dispatch mode, a tracer, `torch.func` or forward-mode AD expects to see each op."""
    return bool(_included_keys().raw_repr() & _INTERCEPTING) or forward_ad._current_level >= 0


def layout_key(values: Sequence[Any]) -> Hashable | None:
    """All that checks and launches depend on: tensors' metadata, and the other values themselves.

    It is None if some tensor's memory does not simply hold its values, or a value is unhashable.
    """
    key: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is Tensor or kind is Parameter:
            try:
                address = value.data_ptr()
            except RuntimeError:  # it is sparse, or a wrapper that `torch.func` left behind
                return None
            if value.is_neg() or (not address and value.numel()):
                return None
            # Triton compiles a kernel for whether each address is a multiple of 16.
            shape, strides = value.shape, value.stride()
            key += shape, strides, value.dtype, value.device, value.requires_grad, address & 15
        elif value is None or kind is int or kind is float or kind is bool:
            key += kind, value
        elif isinstance(value, _SEQUENCES):
            if (inner := layout_key(value)) is None:
                return None
            key += kind, inner
        elif isinstance(value, Tensor) or kind.__hash__ is None:
            return None
        else:
            key += kind, value
    return tuple(key)


class LayoutCache(dict[Hashable, Value]):
    """What was worked out for each `layout_key`. It starts afresh when it is full."""

    def __init__(self) -> None:
        _CACHES.append(self)

    def remember(self, key: Hashable, value: Value) -> Value:
        if len(self) >= CACHE_SIZE:
            self.clear()
        self[key] = value
        return value


def clear_layout_caches() -> None:
    """Makes every op check its arguments and plan its launches again."""
    for cache in _CACHES:
        cache.clear()

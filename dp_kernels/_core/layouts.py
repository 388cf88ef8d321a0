"""Allocates tensors in a given memory layout, and caches work by the layout of a call."""

from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

from torch import Tensor
from torch.nn import Parameter

Value = TypeVar("Value")

TOKENS_FIRST = 0, 2, 1, 3  # attention's ``[B, heads, N, d]``, with a token's heads side by side
CACHE_SIZE = 1024  # the most layouts that one cache holds

_SEQUENCES = tuple, list
_CACHES: list[dict[Hashable, Any]] = []


def channels_last(dimensions: int) -> tuple[int, ...]:
    """Returns the axes of a channels-last ``[B, C, ...]`` in memory order, outermost first."""
    return 0, *range(2, dimensions), 1


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """Returns the strides that store the axes in `order`, outermost first, or else row-major."""
    strides = [0] * len(shape)
    step = 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step = step * shape[axis]
    return tuple(strides)


def image_order(dimensions: int) -> tuple[int, ...]:
    """Returns the memory order of ``[B, C, H, W]`` or ``[B, N, C, H, W]``, channels last."""
    return *range(dimensions - 3), dimensions - 2, dimensions - 1, dimensions - 3


def empty_in_order(like: Tensor, shape: Sequence[int], order: Sequence[int] | None) -> Tensor:
    """Returns an uninitialised tensor with `dense_strides`, and the dtype and device of `like`.

    Unlike a permuted view, an op's result that is made this way may be modified in place.
    """
    return like.new_empty_strided(shape, dense_strides(shape, order))


def empty_channels_last(like: Tensor, shape: Sequence[int]) -> Tensor:
    return empty_in_order(like, shape, channels_last(len(shape)))


def empty_image_gradient(images: Tensor) -> Tensor:
    return empty_in_order(images, images.shape, image_order(images.dim()))


def empty_in_layout(like: Tensor, planar: bool) -> Tensor:
    """Returns an uninitialised tensor like `like`: contiguous if `planar`, else channels-last."""
    return empty_in_order(like, like.shape, None if planar else channels_last(like.dim()))


def weight_by_level(weight: Tensor, channels: int, levels: int) -> Tensor:
    """Returns a view of the lift's weight ``[C_out, C·Z]`` as ``[Z, C, C_out]``, for kernels."""
    outputs = weight.shape[0]
    per_output, per_column = weight.stride()
    strides = per_column, levels * per_column, per_output
    return weight.as_strided((levels, channels, outputs), strides)


def weight_from_levels(levels: Tensor, like: Tensor, channels: int) -> Tensor:
    """Copies a padded ``[Z, C, C_out]`` into a new ``[C_out, C·Z]`` that is shaped as `like`."""
    weight = like.new_empty(like.shape)
    target = weight_by_level(weight, channels, len(levels))
    target.copy_(levels if levels.shape == target.shape else levels[:, :channels, : len(like)])
    return weight


def layout_key(values: Sequence[Any]) -> Hashable | None:
    """Returns a hashable key of all that checks and launches may depend on.

    That is the metadata of the tensors, and the other values themselves. The key is None, which
    means that the call cannot be cached, if a value is unhashable or a tensor is not an ordinary
    dense one.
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
            shape = value.shape
            strides = value.stride()
            key += shape, strides, value.dtype, value.device, value.requires_grad, address & 15
        elif value is None or kind is int or kind is float or kind is bool:
            key += kind, value
        elif isinstance(value, _SEQUENCES):
            inner = layout_key(value)
            if inner is None:
                return None
            key += kind, inner
        elif isinstance(value, Tensor) or kind.__hash__ is None:
            return None
        else:
            key += kind, value
    return tuple(key)


class LayoutCache(dict[Hashable, Value]):
    """A cache whose keys come from `layout_key`. It is emptied when it is full."""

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

"""Reaches the tensors within tuples, named tuples, lists and dicts."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def map_tensors(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Returns `first` with `function` applied to each tensor. Other values stay as they are.

    `others` must be nested as `first` is. Their tensors are the function's further arguments.
    """
    if isinstance(first, Tensor):
        return function(first, *others)
    if isinstance(first, dict):
        return {
            key: map_tensors(function, value, *(other[key] for other in others))
            for key, value in first.items()
        }
    if not isinstance(first, tuple | list):
        return first
    items = [map_tensors(function, *values) for values in zip(first, *others, strict=True)]
    is_named = hasattr(first, "_fields")
    return type(first)(*items) if is_named else type(first)(items)


def tensors_in(value: Any) -> list[Tensor]:
    """Returns the tensors within `value`, in order."""
    found: list[Tensor] = []
    map_tensors(found.append, value)
    return found

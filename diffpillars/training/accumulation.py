"""Splits a batch into parts, whose gradients add up to those of the whole."""

from functools import partial
from itertools import pairwise
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map

from diffpillars.errors import InputError


def split_batch(batch: Any, size: int, count: int) -> list[tuple[Any, float]]:
    """`count` nearly equal parts of a batch of `size` samples, each with its share of them."""
    if count == 1:
        return [(batch, 1.0)]

    def lists_samples(value: Any) -> bool:
        return isinstance(value, list) and len(value) == size

    def rows(start: int, stop: int, value: Any) -> Any:
        if lists_samples(value):
            return value[start:stop]
        if not isinstance(value, Tensor) or value.dim() == 0:
            return value
        if len(value) != size:
            raise InputError(
                f"--training.accumulate needs the batch's {size} samples along the first axis of "
                f"each tensor, and one has the shape {list(value.shape)}"
            )
        return value[start:stop]

    parts = []
    for start, stop in pairwise(size * i // count for i in range(count + 1)):
        part = tree_map(partial(rows, start, stop), batch, is_leaf=lists_samples)
        parts.append((part, (stop - start) / size))
    return parts

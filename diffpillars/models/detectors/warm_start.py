"""Carries what a detector has learned of each class over to a detector with other classes."""

from collections.abc import Mapping

import torch
from torch import Tensor


def copy_entries(own: Tensor, given: Tensor, pairs: Mapping[int, int], dim: int = 0) -> Tensor:
    """A copy of `own` whose entry i along `dim` is entry ``pairs[i]`` of `given`, for each key."""
    targets = torch.tensor(list(pairs), dtype=torch.int64, device=own.device)
    sources = torch.tensor(list(pairs.values()), dtype=torch.int64, device=given.device)
    return own.index_copy(dim, targets, given.index_select(dim, sources).to(own))

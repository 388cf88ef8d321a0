"""Migrates a checkpoint of version 1, which numbered its optimisers' state by parameter."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor


def migrate_version_1(
    saved: Mapping[str, Tensor], adam: Mapping[str, Mapping[str, Tensor]], muon: Sequence[str]
) -> dict[str, Tensor]:
    """The checkpoint's tensors under today's names.

    Args:
        saved: Its tensors, after `migrate_tensors`.
        adam: The state of a new AdamW for each parameter's name, in the optimiser's order.
        muon: The names of Muon's parameters, in its order.
    """
    tensors = {}
    for name, tensor in saved.items():
        if name.startswith("model."):
            tensors[name] = tensor
        elif name.startswith("average."):
            tensors[name.replace("average.", "ema.", 1)] = tensor
    for index, (name, state) in enumerate(adam.items()):
        for key, new in state.items():
            zeros = torch.zeros_like(new)  # for a frozen parameter, which has no saved state
            tensors[f"optimizer.{name}.{key}"] = saved.get(f"optimizer.{index}.{key}", zeros)
    for index, name in enumerate(muon):
        tensors[f"optimizer.{name}.momentum"] = saved[f"muon.{index}"]
    return tensors

"""Chooses the kernel of csrc/pool/slabs.cuh. Its signature is in `dp_kernels.pool`."""

import torch
from torch import Tensor

from dp_kernels.cuda import availability
from dp_kernels.dispatch import Launcher
from dp_kernels.tuning.tables import chosen_kernel


def bev_pool(
    features: Tensor, depth: Tensor, cells: Tensor, shape: list[int], deterministic: bool
) -> Launcher | None:
    if deterministic or features.dtype == torch.float64:
        return None
    if chosen_kernel("bev_pool", features) != "slabs":
        return None
    return availability.launcher("bev_pool")

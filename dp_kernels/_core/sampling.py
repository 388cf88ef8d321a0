"""What deformable attention and aggregation share, whose kernels take the same arguments.

Those are the maps, the locations, the weights, and each level's (H, W). The last are in a tensor
`shapes` or, if that is None, flat in a list `sizes`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dp_kernels.checks import INTEGERS, Arguments, widened
from dp_kernels.dispatch import Kernel

MAX_LEVELS = 64
MAX_SIDE = 2**22  # as in csrc/deformable/levels.h

LevelShapes = Tensor | Sequence[Sequence[int]]


def check_levels(check: Arguments, shapes: Any, maps: str) -> list[int]:
    """Checks `shapes` against the L levels and the S pixels of the argument that `maps` names.

    Returns a kernel's `sizes`: the listed (H, W) in one flat list, or nothing for a tensor.
    """
    levels = check.sizes["L"]
    pixels = check.sizes["S"]
    if levels > MAX_LEVELS:
        raise ValueError(f"{check.op}: takes up to {MAX_LEVELS} levels, but weights has {levels}")
    if isinstance(shapes, Tensor):
        placed = Arguments(check.op) if shapes.is_cpu else check  # the CPU suits any device
        placed.sizes["L"] = levels
        placed.tensor("shapes", shapes, "L 2", INTEGERS)
        return []
    is_list = isinstance(shapes, tuple | list) and len(shapes) == levels
    if not is_list or not all(isinstance(x, tuple | list) and len(x) == 2 for x in shapes):
        raise TypeError(
            f"{check.op}: shapes must be a tensor or a list of {levels} pairs (H, W), got {shapes}"
        )
    sizes = [check.count("each size in shapes", n, least=0) for shape in shapes for n in shape]
    total = sum([sizes[i] * sizes[i + 1] for i in range(0, len(sizes), 2)])
    if total != pixels or any(n > MAX_SIDE for n in sizes):
        raise ValueError(
            f"{check.op}: shapes must hold sizes up to 2²² whose products add up to the S={pixels} "
            f"pixels of {maps}, got {shapes} with {total}"
        )
    return sizes


def kernel_arguments(
    maps: Tensor, shapes: LevelShapes, locations: Tensor, weights: Tensor, sizes: list[int]
) -> tuple[Any, ...]:
    """Returns a kernel's arguments, from those of its op and the result of `check_levels`."""
    dtype = widened(maps.dtype)
    table = shapes.long() if isinstance(shapes, Tensor) else None
    return maps, locations.to(dtype), weights.to(dtype), table, sizes


def run_backward(backward: Kernel, grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """Returns the gradients of the maps, the locations and the weights."""
    return backward(grad, *arguments, torch.are_deterministic_algorithms_enabled())


def attach_gradients(forward: Kernel, backward: Kernel) -> None:
    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:4])
        ctx.sizes = inputs[4]

    def gradients(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return *run_backward(backward, grad, *ctx.saved_tensors, ctx.sizes), None, None

    forward.differentiable(save, gradients)

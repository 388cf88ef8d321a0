"""Deformable aggregation, as in Sparse4D, SparseDrive and GaussianFormer."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from dp_kernels._core import sampling
from dp_kernels._core.examples import Examples
from dp_kernels.calls import checked
from dp_kernels.checks import Arguments
from dp_kernels.dispatch import CudaKernel
from dp_kernels.ops import declare


@CudaKernel
def _deformable_aggregation(
    features: Tensor, locations: Tensor, weights: Tensor, shapes: Tensor | None, sizes: list[int]
) -> Tensor:
    return features.new_empty(*weights.shape[:2], features.shape[3])


@CudaKernel
def _deformable_aggregation_backward(
    grad: Tensor,
    features: Tensor,
    locations: Tensor,
    weights: Tensor,
    shapes: Tensor | None,
    sizes: list[int],
    deterministic: bool,
) -> tuple[Tensor, ...]:
    return tuple(t.new_empty(t.shape) for t in (features, locations, weights))


sampling.attach_gradients(_deformable_aggregation, _deformable_aggregation_backward)


def _example(make: Examples) -> dict[str, Any]:
    shapes, anchors, points, groups, width = make.sizes(
        ([(5, 8), (3, 4)], 7, 2, 2, 6), ([(20, 31), (10, 16), (5, 8)], 75, 5, 3, 40)
    )
    views = 2, anchors, points, 3
    return {
        "features": make.leaf(2, 3, sum(h * w for h, w in shapes), groups * width),
        "shapes": shapes,
        "locations": (1.4 * make.constant(*views, 2) - 0.2).requires_grad_(),
        "weights": make.leaf(*views, len(shapes), groups),
    }


@declare(_deformable_aggregation, _example)
def deformable_aggregation(
    features: Tensor, shapes: Tensor | Sequence[Sequence[int]], locations: Tensor, weights: Tensor
) -> Tensor:
    """Returns each anchor's weighted sum of bilinear samples from all cameras and levels.

    A camera counts for a point only if 0 < x < 1 and 0 < y < 1. Its samples are then those of
    `deformable_attention`, whose rules for dtypes, gradients and `shapes` hold here too.

    Args:
        features: ``[B, N, S, C]``: for each of N cameras, the L levels' maps, each flattened by
            rows, and joined.
        shapes: each level's (H, W), as a list or an integer tensor ``[L, 2]``.
        locations: ``[B, A, P, N, 2]``: where each camera sees each of an anchor's P points, as
            (x, y), with 0 and 1 at the image's outer edges.
        weights: ``[B, A, P, N, L, G]``. Each of G equal groups of consecutive channels has its own.

    Returns:
        ``[B, A, C]``.
    """
    call = _check("deformable_aggregation", features, shapes, locations, weights)
    arguments = sampling.kernel_arguments(features, shapes, locations, weights, call.derived)
    return call.run(_deformable_aggregation, *arguments)


def deformable_aggregation_gradients(
    grad: Tensor, features: Tensor, shapes: sampling.LevelShapes, locations: Tensor, weights: Tensor
) -> tuple[Tensor, ...]:
    """Returns the gradients of `features`, `locations` and `weights`, given that of the result.

    This is the backward kernel alone, for code that has an `autograd.Function` of its own.
    """
    call = _check("deformable_aggregation", features, shapes, locations, weights)
    arguments = sampling.kernel_arguments(features, shapes, locations, weights, call.derived)
    return sampling.run_backward(_deformable_aggregation_backward, grad, *arguments)


@checked
def _check(
    check: Arguments, features: Tensor, shapes: Any, locations: Tensor, weights: Tensor
) -> list[int]:
    """Returns the kernel's `sizes`."""
    check.tensor("features", features, "B N S C")
    check.tensor("locations", locations, "B A P N 2")
    check.tensor("weights", weights, "B A P N L G")
    pixels, channels = features.shape[2:]
    groups = weights.shape[5]
    if groups == 0 or channels % groups:
        raise ValueError(
            f"{check.op}: the G={groups} groups of weights must divide the {channels} channels "
            "of features"
        )
    if pixels >= 2**31:
        raise ValueError(f"{check.op}: takes S below 2³¹, but features has {pixels} pixels")
    return sampling.check_levels(check, shapes, "features")

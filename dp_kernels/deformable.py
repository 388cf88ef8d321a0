"""Multi-scale deformable attention, as in Deformable DETR, BEVFormer and MonoDETR."""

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
def _deformable_attention(
    value: Tensor, locations: Tensor, weights: Tensor, shapes: Tensor | None, sizes: list[int]
) -> Tensor:
    """The forward pass. The levels' (H, W) are in `shapes` or, if that is None, flat in `sizes`."""
    return value.new_empty(*weights.shape[:2], value.shape[2] * value.shape[3])


@CudaKernel
def _deformable_attention_backward(
    grad: Tensor,
    value: Tensor,
    locations: Tensor,
    weights: Tensor,
    shapes: Tensor | None,
    sizes: list[int],
    deterministic: bool,
) -> tuple[Tensor, ...]:
    return tuple(t.new_empty(t.shape) for t in (value, locations, weights))


sampling.attach_gradients(_deformable_attention, _deformable_attention_backward)


def _example(make: Examples) -> dict[str, Any]:
    shapes, queries, heads, width, points = make.sizes(
        ([(5, 8), (3, 4)], 7, 2, 6, 3), ([(20, 31), (10, 16), (5, 8)], 75, 3, 40, 7)
    )
    samples = 2, queries, heads, len(shapes), points
    return {
        "value": make.leaf(2, sum(h * w for h, w in shapes), heads, width),
        "shapes": shapes,
        "locations": (1.2 * make.constant(*samples, 2) - 0.1).requires_grad_(),
        "weights": make.leaf(*samples),
    }


@declare(_deformable_attention, _example)
def deformable_attention(
    value: Tensor, shapes: Tensor | Sequence[Sequence[int]], locations: Tensor, weights: Tensor
) -> Tensor:
    """Returns each head's weighted sum of bilinear samples from several feature maps.

    A sample is what ``grid_sample(align_corners=False)`` gives with zero padding, and it is zero if
    its location is not finite. The result has the dtype of `value`. Locations, weights and sums are
    float32, or float64 if `value` is. Gradients reach `value`, `locations` and `weights`. On a GPU
    that of `value` is deterministic only under ``torch.use_deterministic_algorithms(True)``.

    Args:
        value: ``[B, S, heads, d]``: the L levels' maps, each flattened by rows, and joined.
        shapes: each level's (H, W), as a list or an integer tensor ``[L, 2]``. The products must
            add up to S. A tensor on a GPU cannot be checked without waiting for it, so if it is
            wrong, the result is all NaN.
        locations: ``[B, Q, heads, L, P, 2]``, as (x, y), with 0 and 1 at a map's outer edges.
        weights: ``[B, Q, heads, L, P]``.

    Returns:
        ``[B, Q, heads·d]``.
    """
    call = _check("deformable_attention", value, shapes, locations, weights)
    arguments = sampling.kernel_arguments(value, shapes, locations, weights, call.derived)
    return call.run(_deformable_attention, *arguments)


def deformable_attention_gradients(
    grad: Tensor, value: Tensor, shapes: sampling.LevelShapes, locations: Tensor, weights: Tensor
) -> tuple[Tensor, ...]:
    """Returns the gradients of `value`, `locations` and `weights`, given that of the result.

    This is the backward kernel alone, for code that has an `autograd.Function` of its own.
    """
    call = _check("deformable_attention", value, shapes, locations, weights)
    arguments = sampling.kernel_arguments(value, shapes, locations, weights, call.derived)
    return sampling.run_backward(_deformable_attention_backward, grad, *arguments)


@checked
def _check(
    check: Arguments, value: Tensor, shapes: Any, locations: Tensor, weights: Tensor
) -> list[int]:
    """Returns the kernel's `sizes`."""
    check.tensor("value", value, "B S heads d")
    check.tensor("locations", locations, "B Q heads L P 2")
    check.tensor("weights", weights, "B Q heads L P")
    if value.shape[1] * value.shape[2] >= 2**31:
        raise ValueError(
            f"{check.op}: takes S·heads below 2³¹, got a value of shape {list(value.shape)}"
        )
    return sampling.check_levels(check, shapes, "value")

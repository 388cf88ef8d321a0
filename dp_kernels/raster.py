"""Draws boxes with feature vectors into a camera."""

from typing import Any

import torch
from torch import Tensor

from dp_kernels.checks import Arguments, widened
from dp_kernels.dispatch import refuse_derivative
from dp_kernels.structures import Raster


def rasterize_pillars(
    boxes: Tensor, features: Tensor, background: Tensor, projection: Tensor, size: tuple[int, int]
) -> Raster:
    """Gives each pixel the features of the nearest box on the ray through its centre.

    Ties go to the lower index. An empty or non-finite box is never drawn, so zeros serve as
    padding. A camera inside a box sees that box at depth 0. Gradients reach `features` and
    `background`, and are deterministic.

    Args:
        boxes: ``[B, N, 7]``.
        features: ``[B, N, C]``.
        background: ``[B, C]``, for pixels that see no box.
        projection: ``[B, 3, 4]``.
        size: (height, width).

    Returns:
        The channels-last feature image ``[B, C, H, W]``, each pixel's depth, and its box.
    """
    check = Arguments("rasterize_pillars")
    check.tensor("boxes", boxes, "B N 7")
    check.tensor("features", features, "B N C")
    check.tensor("background", background, "B C", (features.dtype,))
    check.tensor("projection", projection, "B 3 4")
    check.image_size(size)
    check.constant("boxes", boxes)
    check.constant("projection", projection)

    exact = widened(features.dtype)
    table = torch.cat([background[:, None].to(exact), features.to(exact)], dim=1)
    image, depth, mask = torch.ops.dp_kernels.rasterize_pillars(
        boxes.double().contiguous(), table.contiguous(), projection.double().contiguous(), *size
    )
    return Raster(image.to(features.dtype).permute(0, 3, 1, 2), depth, mask)


@torch.library.register_fake("dp_kernels::rasterize_pillars")
def _(
    boxes: Tensor, table: Tensor, projection: Tensor, height: int, width: int
) -> tuple[Tensor, Tensor, Tensor]:
    pixels = (table.shape[0], height, width)
    image = table.new_empty(*pixels, table.shape[2])
    return image, table.new_empty(pixels), table.new_empty(pixels, dtype=torch.int64)


@torch.library.register_fake("dp_kernels::rasterize_pillars_backward")
def _(grad: Tensor, index: Tensor, rows: int) -> Tensor:
    return grad.new_empty(grad.shape[0], rows, grad.shape[3])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.rows = inputs[1].shape[1]
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(output[2])


def _backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    (mask,) = ctx.saved_tensors
    table = torch.ops.dp_kernels.rasterize_pillars_backward(grad.contiguous(), mask, ctx.rows)
    return None, table, None, None, None


torch.library.register_autograd("dp_kernels::rasterize_pillars", _backward, setup_context=_save)
refuse_derivative("rasterize_pillars_backward")

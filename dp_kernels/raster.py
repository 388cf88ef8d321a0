"""Rasterises boxes that carry feature vectors into feature images."""

from typing import Any

import torch
from torch import Tensor

from dp_kernels._core.examples import Examples
from dp_kernels.calls import checked
from dp_kernels.checks import Arguments, as_real
from dp_kernels.dispatch import CudaKernel
from dp_kernels.ops import declare
from dp_kernels.structures import Raster


@CudaKernel
def _rasterize_pillars(
    boxes: Tensor, table: Tensor, projection: Tensor, height: int, width: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The forward pass. `table` ``[B, 1 + N, C]`` has the background's row, then each box's."""
    pixels = (table.shape[0], height, width)
    image = table.new_empty(*pixels, table.shape[2])
    return image, table.new_empty(pixels), table.new_empty(pixels, dtype=torch.int64)


@CudaKernel
def _rasterize_pillars_backward(grad: Tensor, index: Tensor, rows: int) -> Tensor:
    return grad.new_empty(grad.shape[0], rows, grad.shape[3])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.rows = inputs[1].shape[1]
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(output[2])


def _gradients(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    (index,) = ctx.saved_tensors
    table = _rasterize_pillars_backward(grad.contiguous(), index.contiguous(), ctx.rows)
    return None, table, None, None, None


_rasterize_pillars.differentiable(_save, _gradients)


def _example(make: Examples) -> dict[str, Any]:
    appearance = {"features": make.leaf(2, 5, 35), "background": make.leaf(2, 35)}
    size = make.sizes((5, 8), (50, 77))
    view = {"projection": make.projections(size), "size": size}
    return {"boxes": make.boxes(2, 5)} | appearance | view


@declare(_rasterize_pillars, _example)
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
        The channels-last image ``[B, C, H, W]``, and each pixel's depth and box ``[B, H, W]``.
    """
    call = _check("rasterize_pillars", boxes, features, background, projection, size)
    table = torch.cat([as_real(background)[:, None], as_real(features)], dim=1)
    boxes = boxes.double().contiguous()
    projection = projection.double().contiguous()
    image, depth, mask = call.run(_rasterize_pillars, boxes, table, projection, *size)
    return Raster(image.to(features.dtype).permute(0, 3, 1, 2), depth, mask)


@checked
def _check(
    check: Arguments,
    boxes: Tensor,
    features: Tensor,
    background: Tensor,
    projection: Tensor,
    size: tuple[int, int],
) -> None:
    check.tensor("boxes", boxes, "B N 7")
    check.tensor("features", features, "B N C")
    check.tensor("background", background, "B C", (features.dtype,))
    check.tensor("projection", projection, "B 3 4")
    check.image_size(size)
    check.constant("boxes", boxes)
    check.constant("projection", projection)

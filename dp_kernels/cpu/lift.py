"""The lift on the CPU, a span of bird's-eye cells at a time. Signatures are in `dp_kernels.lift`.

C++ samples and scatters each span's voxels as ``[B, cells, Z, C]``; torch multiplies them.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from dp_kernels.checks import widened

SPAN_VALUES = 1 << 20  # 4 MB of float32, so that a span is still cached when it is multiplied


class _Frustum:
    def __init__(
        self,
        features: Tensor,
        depth: Tensor,
        projection: Tensor,
        metric: list[float],
        shape: list[int],
        spacing: int,
    ) -> None:
        self.dtype, self.levels = features.dtype, shape[2]
        self.inputs = [t.to(widened(t.dtype)).contiguous() for t in (features, depth)]
        self.geometry = projection.double().contiguous(), metric, shape[0], spacing
        self.grads: list[Tensor] = []

    def sample_into(self, voxels: Tensor, first_cell: int) -> Tensor:
        torch.ops.dp_kernels._sample_span(voxels, *self.inputs, *self.geometry, first_cell)
        return voxels

    def sample(self, span: slice) -> Tensor:
        batch, _, _, channels = self.inputs[0].shape
        voxels = self.inputs[0].new_empty(batch, span.stop - span.start, self.levels, channels)
        return self.sample_into(voxels, span.start)

    def scatter(self, span: slice, grad: Tensor) -> None:
        self.grads = self.grads or [t.new_zeros(t.shape) for t in self.inputs]
        torch.ops.dp_kernels._scatter_span(
            *self.grads, grad, *self.inputs, *self.geometry, span.start
        )

    def gradients(self) -> tuple[Tensor, ...]:
        return tuple(t.to(self.dtype) for t in self.grads)


def _columns(voxels: Tensor) -> Tensor:
    """``[B, Z, Y, X, C]`` as ``[B, cells, Z, C]``."""
    return voxels.flatten(2, 3).transpose(1, 2)


def _spans(bev: Tensor, weight: Tensor) -> Iterator[slice]:
    batch, cells, _ = bev.shape
    step = max(SPAN_VALUES // max(batch * weight.shape[0] * weight.shape[1], 1), 1)
    return (slice(start, min(start + step, cells)) for start in range(0, cells, step))


def _collapse(read: Callable[[slice], Tensor], weight: Tensor, *shape: int) -> Tensor:
    bev = weight.new_empty(*shape, weight.shape[2])
    cells, matrix = bev.flatten(1, 2), weight.flatten(0, 1).to(widened(weight.dtype))
    for span in _spans(cells, weight):
        cells[:, span] = read(span).flatten(2).to(matrix.dtype) @ matrix
    return bev


def _collapse_backward(
    grad: Tensor,
    read: Callable[[slice], Tensor],
    write: Callable[[slice, Tensor], object],
    weight: Tensor,
) -> Tensor:
    """Hands the voxels' gradients to `write`, and returns the weight's."""
    cells, matrix = grad.flatten(1, 2), weight.flatten(0, 1).to(widened(weight.dtype))
    grad_matrix = matrix.new_zeros(matrix.shape)
    for span in _spans(cells, weight):
        part = cells[:, span].to(matrix.dtype).contiguous()
        write(span, (part @ matrix.T).unflatten(2, weight.shape[:2]))
        voxels = read(span).flatten(2).flatten(0, 1).to(matrix.dtype)
        grad_matrix.addmm_(voxels.T, part.flatten(0, 1))
    return grad_matrix.view(weight.shape).to(weight.dtype)


def frustum_to_voxel(
    features: Tensor,
    depth: Tensor,
    projection: Tensor,
    metric: list[float],
    shape: list[int],
    spacing: int,
) -> Tensor:
    frustum = _Frustum(features, depth, projection, metric, shape, spacing)
    voxels = frustum.inputs[0].new_empty(len(features), *shape[::-1], features.shape[3])
    frustum.sample_into(_columns(voxels), 0)
    return voxels.to(features.dtype)


def frustum_to_voxel_backward(grad: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    frustum = _Frustum(*inputs)
    frustum.scatter(slice(0, None), _columns(grad.to(widened(grad.dtype)).contiguous()))
    return frustum.gradients()


def bev_collapse(voxels: Tensor, weight: Tensor) -> Tensor:
    columns = _columns(voxels)
    return _collapse(lambda span: columns[:, span], weight, len(voxels), *voxels.shape[2:4])


def bev_collapse_backward(grad: Tensor, voxels: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    grad_voxels = voxels.new_empty(voxels.shape)
    columns, grad_columns = _columns(voxels), _columns(grad_voxels)
    grad_weight = _collapse_backward(
        grad,
        lambda span: columns[:, span],
        lambda span, part: grad_columns[:, span].copy_(part),
        weight,
    )
    return grad_voxels, grad_weight


def frustum_to_bev(
    features: Tensor,
    depth: Tensor,
    projection: Tensor,
    weight: Tensor,
    metric: list[float],
    shape: list[int],
    spacing: int,
) -> Tensor:
    frustum = _Frustum(features, depth, projection, metric, shape, spacing)
    return _collapse(frustum.sample, weight, len(features), shape[1], shape[0])


def frustum_to_bev_backward(
    grad: Tensor, features: Tensor, depth: Tensor, projection: Tensor, weight: Tensor, *grid: Any
) -> tuple[Tensor, ...]:
    frustum = _Frustum(features, depth, projection, *grid)
    grad_weight = _collapse_backward(grad, frustum.sample, frustum.scatter, weight)
    return *frustum.gradients(), grad_weight

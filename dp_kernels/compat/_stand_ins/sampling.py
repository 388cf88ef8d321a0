"""Deformable attention, as mmcv and Deformable DETR compile it, and Sparse4D's aggregation."""

from collections.abc import Iterator

import torch
from torch import Tensor

from dp_kernels import deformable_aggregation, deformable_attention
from dp_kernels.aggregation import deformable_aggregation_gradients
from dp_kernels.compat._stand_ins.buffers import fill
from dp_kernels.deformable import deformable_attention_gradients


def ms_deform_attn_forward(
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    im2col_step: int,
) -> Tensor:
    """The levels must follow one another in `value`, so `starts` is not read."""
    return deformable_attention(value, shapes, locations, weights)


def ms_deform_attn_backward(
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    grad: Tensor,
    grad_value: Tensor,
    grad_locations: Tensor,
    grad_weights: Tensor,
    im2col_step: int,
) -> None:
    """mmcv's form, which fills three buffers."""
    grads = deformable_attention_gradients(grad, value, shapes, locations, weights)
    fill(grad_value, grads[0])
    fill(grad_locations, grads[1])
    fill(grad_weights, grads[2])


def ms_deform_attn_gradients(
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    grad: Tensor,
    im2col_step: int,
) -> tuple[Tensor, ...]:
    """Deformable DETR's form of the backward, which returns the three gradients."""
    return deformable_attention_gradients(grad, value, shapes, locations, weights)


def deformable_aggregation_forward(
    features: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> Tensor:
    """Serves both forms of the extension, which `_as_one_call` describes."""
    if inputs := _as_one_call(features, shapes, locations, weights):
        return deformable_aggregation(*inputs)
    cameras = _by_camera(features, shapes, starts, locations, weights)
    return torch.stack([deformable_aggregation(*inputs) for inputs in cameras]).sum(dim=0)


def deformable_aggregation_backward(
    features: Tensor,
    shapes: Tensor,
    starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    grad: Tensor,
    grad_features: Tensor,
    grad_locations: Tensor,
    grad_weights: Tensor,
) -> None:
    if inputs := _as_one_call(features, shapes, locations, weights):
        grads = deformable_aggregation_gradients(grad, *inputs)
        fill(grad_features, grads[0])
        fill(grad_locations, grads[1])
        fill(grad_weights, grads[2])
        return
    cameras = _by_camera(features, shapes, starts, locations, weights)
    buffers = _by_camera(grad_features, shapes, starts, grad_locations, grad_weights)
    for inputs, (of_features, _, of_locations, of_weights) in zip(cameras, buffers, strict=True):
        grads = deformable_aggregation_gradients(grad, *inputs)
        of_features.add_(grads[0])
        of_locations.add_(grads[1])
        of_weights.add_(grads[2])


Inputs = tuple[Tensor, Tensor, Tensor, Tensor]

# Reading a GPU's shapes waits for it, so that is done once for each count of pixels and cameras.
_CAMERAS_ARE_ALIKE: dict[tuple[int, int], bool] = {}


def _as_one_call(
    features: Tensor, shapes: Tensor, locations: Tensor, weights: Tensor
) -> Inputs | None:
    """Returns the arguments of `deformable_aggregation`, or None if the cameras' sizes differ.

    Sparse4D v3 joins all cameras in features ``[B, N·S, C]``, and has shapes ``[N, L, 2]``. The
    older form has features ``[B, N, S, C]`` and shapes ``[L, 2]``, and no axis of points.
    """
    if features.dim() == 4:
        return features, shapes, locations.unsqueeze(2), weights.unsqueeze(2)
    batch, pixels, channels = features.shape
    cameras = shapes.shape[0]
    are_alike = _CAMERAS_ARE_ALIKE.get((pixels, cameras))
    if are_alike is None or shapes.is_cpu:
        listed = shapes.tolist()
        are_alike = all(levels == listed[0] for levels in listed)
        _CAMERAS_ARE_ALIKE[pixels, cameras] = are_alike
    if not are_alike:
        return None
    return features.view(batch, cameras, pixels // cameras, channels), shapes[0], locations, weights


def _by_camera(
    features: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> Iterator[Inputs]:
    """Yields views of each camera's part of the arguments."""
    counts = shapes.prod(dim=2).sum(dim=1).tolist()
    for camera, start in enumerate(starts[:, 0].tolist()):
        yield (
            features.narrow(1, start, counts[camera]).unsqueeze(1),
            shapes[camera],
            locations.narrow(3, camera, 1),
            weights.narrow(3, camera, 1),
        )

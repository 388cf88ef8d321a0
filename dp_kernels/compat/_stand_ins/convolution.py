"""mmcv's deformable convolutions. The tensors' shapes tell the kernel's size and the groups."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from dp_kernels import deform_conv2d
from dp_kernels._core.windows import tap_pixels
from dp_kernels.compat._shared import call_without_autocast
from dp_kernels.compat._stand_ins.buffers import fill
from dp_kernels.deform_conv import deform_conv2d_gradients

Geometry = tuple[tuple[int, int], tuple[int, int], tuple[int, int]]  # stride, padding and dilation


def _geometry_v1(sizes: dict[str, int]) -> Geometry:
    stride = sizes["dH"], sizes["dW"]
    padding = sizes["padH"], sizes["padW"]
    dilation = sizes["dilationH"], sizes["dilationW"]
    return stride, padding, dilation


def _geometry_v2(sizes: dict[str, int]) -> Geometry:
    stride = sizes["stride_h"], sizes["stride_w"]
    padding = sizes["pad_h"], sizes["pad_w"]
    dilation = sizes["dilation_h"], sizes["dilation_w"]
    return stride, padding, dilation


def _run(function: Callable[..., Any], first: Tensor, *rest: Any, **options: bool) -> Any:
    """Runs the function in the dtype of its tensors. Only the CPU's kernels have float64."""
    if first.dtype is torch.float64 and first.is_cuda:
        results = function(*_moved([first, *rest], "cpu"), **options)
        return _moved(results, first.device)
    return call_without_autocast(function, first, *rest, **options)


def _moved(value: Any, device: torch.device | str) -> Any:
    if isinstance(value, list):
        return [_moved(item, device) for item in value]
    return value.to(device) if isinstance(value, Tensor) else value


def _as_in_mmcv(grad_offset: Tensor, offset: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """Clears the gradient of a tap that lies exactly on row or column -1, as padding starts out.

    The sample has a kink there. Ours takes the slope on the inner side, and mmcv that on the outer.
    """
    edges = _offsets_to_edge(offset.shape, weight.shape, geometry, offset.device)
    return grad_offset.masked_fill_(offset == edges, 0)


@lru_cache(maxsize=64)
def _offsets_to_edge(
    offset_shape: torch.Size, weight_shape: torch.Size, geometry: Geometry, device: torch.device
) -> Tensor:
    """Returns the offsets ``[G·K·2, Ho, Wo]`` that move each tap to row -1 and column -1."""
    stride, padding, dilation = geometry
    y, x = tap_pixels(offset_shape, weight_shape, [*stride, *padding, *dilation], device)
    places = torch.stack(torch.broadcast_tensors(y, x), dim=1).flatten(0, 1)
    return (-1.0 - places).repeat(offset_shape[1] // len(places), 1, 1)


def deform_conv_forward(
    input: Tensor, weight: Tensor, offset: Tensor, output: Tensor, *scratch: Tensor, **sizes: int
) -> None:
    fill(output, _run(deform_conv2d, input, offset, weight, None, *_geometry_v1(sizes)))


def deform_conv_backward_input(
    input: Tensor,
    offset: Tensor,
    grad: Tensor,
    grad_input: Tensor,
    grad_offset: Tensor,
    weight: Tensor,
    *scratch: Tensor,
    **sizes: int,
) -> None:
    geometry = _geometry_v1(sizes)
    grads = _run(
        deform_conv2d_gradients, grad, input, offset, weight, *geometry, None, wants_weight=False
    )
    fill(grad_input, grads[0])
    fill(grad_offset, _as_in_mmcv(grads[1], offset, weight, geometry))


def deform_conv_backward_parameters(
    input: Tensor,
    offset: Tensor,
    grad: Tensor,
    grad_weight: Tensor,
    *scratch: Tensor,
    scale: float,
    **sizes: int,
) -> None:
    """mmcv does not pass the weight. Its gradient depends only on its shape, which is known."""
    geometry = _geometry_v1(sizes)
    grads = _run(
        deform_conv2d_gradients,
        grad,
        input,
        offset,
        grad_weight,
        *geometry,
        None,
        wants_inputs=False,
    )
    fill(grad_weight, grads[3] if scale == 1 else grads[3] * scale)


def modulated_deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    output: Tensor,
    columns: Tensor,
    **sizes: int,
) -> None:
    given_bias = bias if sizes["with_bias"] else None
    fill(output, _run(deform_conv2d, input, offset, weight, given_bias, *_geometry_v2(sizes), mask))


def modulated_deform_conv_backward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    columns: Tensor,
    grad_input: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
    grad_offset: Tensor,
    grad_mask: Tensor,
    grad: Tensor,
    **sizes: int,
) -> None:
    geometry = _geometry_v2(sizes)
    grads = _run(deform_conv2d_gradients, grad, input, offset, weight, *geometry, mask)
    fill(grad_input, grads[0])
    fill(grad_offset, _as_in_mmcv(grads[1], offset, weight, geometry))
    fill(grad_mask, grads[2])
    fill(grad_weight, grads[3])
    if sizes["with_bias"]:
        torch.sum(grad, dim=(0, 2, 3), out=grad_bias)

"""Launches the C++ kernels of csrc/deform_conv, which compute in the dtype of the offsets.

`dp_kernels.deform_conv` declares them.
"""

from torch import Tensor

from dp_kernels.cpu.isa import launcher

_forward = launcher("_cpu_deform_conv2d")
_backward = launcher("_cpu_deform_conv2d_backward")


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    window: list[int],
    planar: bool,
) -> Tensor:
    exact = offset.dtype
    bias = None if bias is None else bias.to(exact)
    result = _forward(input.to(exact), offset, weight.to(exact), bias, mask, window, planar)
    return result.to(input.dtype)


def deform_conv2d_backward(
    grad: Tensor,
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    window: list[int],
    planar: bool,
    wants_inputs: bool,
    wants_weight: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    exact = offset.dtype
    tensors = grad.to(exact), input.to(exact), offset, weight.to(exact), mask
    grad_input, *terms = _backward(*tensors, window, planar, wants_inputs, wants_weight)
    grad_offset, grad_mask, grad_weight = (t.sum(dim=0) for t in terms)
    return grad_input.to(input.dtype), grad_offset, grad_mask, grad_weight.to(weight.dtype)

"""Group normalisation, fused with its input's bias, a per-sample scale and shift, and SiLU.

The kernels take a flag `channels_first`. If it is set they read and write contiguous tensors, and
otherwise channels-last ones. An input with any other strides is copied into that layout first.

Each value becomes z = (x - center)·gain + offset. The forward leaves the backward its `stats`,
which are these numbers for each sample and channel:

0. The centre, which is close to the group's mean less the channel's `input_bias`.
1. The gain.
2. The offset.
3. The mean's error, which is what the centre lacks of its exact value.
4. The reciprocal of the group's standard deviation.
5. The sum of x - center over the pixels. It need be right only if there is an `input_bias`.
"""

import math
from typing import Any

import torch
from torch import Tensor

from dp_kernels.calls import checked
from dp_kernels.checks import Arguments, widened
from dp_kernels.dispatch import TritonKernel
from dp_kernels.examples import Examples
from dp_kernels.layouts import empty_in_layout
from dp_kernels.ops import declare

STATISTICS = 6


@TritonKernel
def _group_norm(
    x: Tensor,
    input_bias: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    channels_first: bool,
    silu: bool,
    groups: int,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """Returns the output and `stats`."""
    stats = x.new_empty(STATISTICS, *x.shape[:2], dtype=widened(x.dtype))
    return empty_in_layout(x, channels_first), stats


@TritonKernel
def _group_norm_backward(
    grad: Tensor,
    stats: Tensor,
    x: Tensor,
    input_bias: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    channels_first: bool,
    silu: bool,
    groups: int,
) -> list[Tensor]:
    """Returns the gradient of x, then those of the parameters that are not None."""
    given = [t for t in (input_bias, weight, bias, scale, shift) if t is not None]
    return [empty_in_layout(x, channels_first), *(t.new_empty(t.shape) for t in given)]


# `jacobian(vectorize=True)` and `grad(is_grads_batched=True)` use an older vmap than `torch.vmap`.
# It maps only ops that return a fixed number of tensors, so it gets this one with a padded list.
_LIBRARY = torch.library.Library("dp_kernels", "FRAGMENT")
_LIBRARY.define(
    "group_norm_backward_padded(Tensor grad, Tensor stats, Tensor x, Tensor? input_bias, "
    "Tensor? weight, Tensor? bias, Tensor? scale, Tensor? shift, bool channels_first, bool silu, "
    "int groups) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
)


def _padded_backward(grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
    grads = _group_norm_backward.registered(grad, *args)
    return *grads, *(grad.new_empty(0) for _ in range(6 - len(grads)))


def _batched_backward(grad: Tensor, stats: Tensor, *args: Any) -> list[Tensor]:
    count = sum(isinstance(value, Tensor) for value in args)
    return [*torch.ops.dp_kernels.group_norm_backward_padded(grad, stats, *args)[:count]]


_LIBRARY.impl("group_norm_backward_padded", _padded_backward, "CompositeImplicitAutograd")
_LIBRARY.impl("group_norm_backward", _batched_backward, "Batched")


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.options = inputs[6:9]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1], *inputs[:6])


def _gradients(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 10
    saved = ctx.saved_tensors
    grads = iter(_group_norm_backward(grad, *saved, *ctx.options))
    return *[None if t is None else next(grads) for t in saved[1:]], None, None, None, None


_group_norm.differentiable(_save, _gradients)


def _example(make: Examples) -> dict[str, Any]:
    channels, *image = make.sizes((6, 5, 7), (80, 30, 37))
    x = make.leaf(2, *image, channels).movedim(-1, 1).detach().requires_grad_()
    return {"x": x, "groups": 2, "weight": make.leaf(channels), "bias": make.leaf(channels)}


def _full_example(make: Examples) -> dict[str, Any]:
    plain = _example(make)
    batch, channels = plain["x"].shape[:2]
    modulation = {name: make.leaf(batch, channels) for name in ("scale", "shift")}
    return plain | modulation | {"input_bias": make.leaf(channels)}


@declare(_group_norm, _full_example)
def group_norm_silu(
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    input_bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Computes SiLU(GroupNorm(x + input_bias)·(1 + scale) + shift) in one fused operation.

    Gradients flow to every tensor. Results and gradients are deterministic.

    Args:
        x: ``[B, C, ...]``. The result is channels-last if `x` is, and otherwise contiguous.
        groups: The number of groups, which must divide C.
        weight: ``[C]``, or None for ones.
        bias: ``[C]``, or None for zeros.
        scale: ``[B, C]``, or None for zeros. A diffusion model derives it from its timestep.
        shift: ``[B, C]``, or None for zeros.
        input_bias: ``[C]``, or None for zeros. It can be the bias of the convolution that gave `x`.
            Neither it nor its gradient costs a pass over `x`.
        eps: The constant that is added to the variance.

    Returns:
        A tensor with the shape and dtype of `x`, even under autocast. The other arguments may have
        any floating dtype.
    """
    call = _check("group_norm_silu", x, groups, weight, bias, scale, shift, input_bias, eps)
    return call.run(_group_norm, x, input_bias, weight, bias, scale, shift, *call.derived)[0]


@declare(_group_norm, _example)
def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    input_bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Computes GroupNorm(x + input_bias), keeping the dtype and the memory layout of `x`.

    The arguments and the gradients are as in `group_norm_silu`.
    """
    call = _check("group_norm", x, groups, weight, bias, None, None, input_bias, eps)
    return call.run(_group_norm, x, input_bias, weight, bias, None, None, *call.derived)[0]


@checked
def _check(
    check: Arguments,
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    input_bias: Tensor | None,
    eps: float,
) -> tuple[bool, bool, int, float]:
    """Checks the arguments, and returns the kernel's `channels_first`, `silu`, `groups`, `eps`."""
    check.tensor("x", x, "B C" + "".join(f" S{i}" for i in range(getattr(x, "ndim", 2) - 2)))
    check.no_float64_on_gpu(x)
    parameters = {
        "weight": weight,
        "bias": bias,
        "scale": scale,
        "shift": shift,
        "input_bias": input_bias,
    }
    for name, value in parameters.items():
        if value is not None:
            check.tensor(name, value, "B C" if name in ("scale", "shift") else "C")
    groups = check.count("groups", groups, least=1)
    check.number("eps", eps, least=0)
    if x.shape[1] % groups:
        raise ValueError(
            f"{check.op}: groups must divide the {x.shape[1]} channels of x, got {groups}"
        )
    channels_first = math.prod(x.shape[2:]) > 1 and (x.is_contiguous() or x.stride(1) != 1)
    return bool(channels_first), check.op == "group_norm_silu", groups, float(eps)

"""Group normalisation, fused with a per-sample modulation and SiLU.

The registered ops take a contiguous x: ``[B, C, pixels]`` if planar, else ``[B, pixels, C]``.
"""

import math
from typing import Any

import torch
from torch import Tensor

from dp_kernels.checks import Arguments, widened
from dp_kernels.dispatch import register


def group_norm_silu(
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """SiLU(GN(x)·(1 + scale) + shift). Every tensor gets a gradient, and all repeat exactly.

    Args:
        x: ``[B, C, ...]``. The result is channels-last if `x` is, and otherwise contiguous.
        groups: divides C.
        weight: ``[C]``, or None for ones.
        bias: ``[C]``, or None for zeros.
        scale: ``[B, C]``, such as a diffusion model derives from its timestep.
        shift: ``[B, C]``.

    Returns:
        The shape and dtype of `x`, under autocast too. The other tensors may have any float dtype.
    """
    return _normalized("group_norm_silu", x, groups, weight, bias, scale, shift, eps)


def group_norm(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, *, eps: float = 1e-5
) -> Tensor:
    """GN(x) alone, which keeps the dtype and layout of `x`. Otherwise as `group_norm_silu`."""
    return _normalized("group_norm", x, groups, weight, bias, None, None, eps)


def _normalized(
    op: str,
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    eps: float,
) -> Tensor:
    check = Arguments(op)
    check.tensor("x", x, "B C" + "".join(f" S{i}" for i in range(getattr(x, "ndim", 2) - 2)))
    check.no_float64_on_gpu(x)
    parameters = {"weight": weight, "bias": bias, "scale": scale, "shift": shift}
    for name, value in parameters.items():
        if value is not None:
            check.tensor(name, value, "C" if name in ("weight", "bias") else "B C")
    check.count("groups", groups, least=1)
    check.number("eps", eps, least=0)
    (batch, channels), pixels = x.shape[:2], math.prod(x.shape[2:])
    if channels % groups:
        raise ValueError(f"{op}: groups must divide the {channels} channels of x, got {groups}")

    planar = pixels > 1 and (x.is_contiguous() or x.stride(1) != 1)
    dense = (x if planar else x.movedim(1, -1)).contiguous()
    flat = dense.view((batch, channels, pixels) if planar else (batch, pixels, channels))
    y, _ = _group_norm(flat, weight, bias, scale, shift, planar, op != "group_norm", groups, eps)
    return y.view(dense.shape) if planar else y.view(dense.shape).movedim(-1, 1)


@register("norm")
def _group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    planar: bool,
    silu: bool,
    groups: int,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """The result, and each group's mean and reciprocal standard deviation."""
    return x.new_empty(x.shape), x.new_empty(x.shape[0], groups, 2, dtype=torch.float64)


@register("norm")
def _group_norm_backward(
    grad: Tensor,
    stats: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    planar: bool,
    silu: bool,
) -> tuple[Tensor, Tensor]:
    """The gradient of x, and ``[4, B, C]``: each sample's for weight, bias, scale and shift."""
    sizes = 4, x.shape[0], x.shape[1 if planar else 2]
    return x.new_empty(x.shape), x.new_empty(sizes, dtype=widened(x.dtype))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.flags = inputs[5:7]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1], *inputs[:5])


def _backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 9
    grad_x, per_sample = _group_norm_backward(grad, *ctx.saved_tensors, *ctx.flags)
    grads = grad_x, *per_sample[:2].sum(dim=1), *per_sample[2:], None, None, None, None
    return tuple(
        g if wanted else None for g, wanted in zip(grads, ctx.needs_input_grad, strict=True)
    )


torch.library.register_autograd("dp_kernels::group_norm", _backward, setup_context=_save)

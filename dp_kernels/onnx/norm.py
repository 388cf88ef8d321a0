"""Group normalisation, in at least float32 whatever the dtypes of its arguments."""

from torch import Tensor

from dp_kernels import reference
from dp_kernels.checks import widened


def group_norm(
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
) -> tuple[Tensor, None]:
    exact = x.to(widened(x.dtype))
    input_bias, weight, bias, scale, shift = (
        None if t is None else t.to(exact.dtype) for t in (input_bias, weight, bias, scale, shift)
    )
    if silu:
        y = reference.group_norm_silu(
            exact, groups, weight, bias, scale=scale, shift=shift, input_bias=input_bias, eps=eps
        )
    else:
        y = reference.group_norm(exact, groups, weight, bias, input_bias=input_bias, eps=eps)
    return y.to(x.dtype), None

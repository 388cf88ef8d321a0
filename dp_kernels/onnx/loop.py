"""A loop that exports as one ONNX Loop."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def while_loop(
    condition: Callable[..., Tensor],
    body: Callable[..., tuple[Tensor, ...]],
    start: Sequence[Tensor],
    constants: Sequence[Tensor],
) -> tuple[Tensor, ...]:
    """Repeats ``state = body(*state, *constants)`` while ``condition(*state)``. Returns the state.

    The functions must take all their tensors and dynamic sizes from their arguments, and cannot
    make a tensor from a list.

    This calls the operator behind `torch.while_loop`. That function goes through Dynamo, whose
    cached graphs from an earlier call can fix this call's dynamic sizes.
    """
    tensors = *start, *constants
    # Unless a dynamic size is an input, the tracer may read it from a stride, which ONNX lacks.
    sizes = {str(n): n for t in tensors for n in t.shape if isinstance(n, torch.SymInt)}
    return torch.ops.higher_order.while_loop(
        lambda *given: condition(*given[: len(start)]),
        lambda *given: body(*given[: len(tensors)]),
        (*start,),
        (*constants, *sizes.values()),
    )

"""A loop that exports as one ONNX Loop, or on torch 2.10 as one Scan."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

EXPORTS_WHILE_LOOP = torch.__version__ >= "2.11"


def while_loop(
    condition: Callable[..., Tensor],
    body: Callable[..., tuple[Tensor, ...]],
    start: Sequence[Tensor],
    constants: Sequence[Tensor],
    steps: int,
) -> tuple[Tensor, ...]:
    """Repeats ``state = body(*state, *constants)`` while ``condition(*state)``. Returns the state.

    The functions must take all their tensors and dynamic sizes from their arguments, and cannot
    make a tensor from a list.

    The exporter of torch 2.10 has only loops of a fixed length. There the body runs `steps` times
    whatever the condition is, so that must be at least 1 and give the same result.

    This calls the operator behind `torch.while_loop`. That function goes through Dynamo, whose
    cached graphs from an earlier call can fix this call's dynamic sizes.
    """
    # The tracer may read a dynamic size from an input's stride, which ONNX lacks. So the tensors
    # enter flat, and the sizes that restore their shapes are inputs too.
    tensors = *start, *constants
    sizes = {str(n): n for t in tensors for n in t.shape if isinstance(n, torch.SymInt)}

    def restored(given: Sequence[Any]) -> list[Tensor]:
        own = dict(zip(sizes, given[len(tensors) :], strict=True))
        shapes = ([own.get(str(n), n) for n in t.shape] for t in tensors)
        return [flat.view(shape) for shape, flat in zip(shapes, given, strict=False)]

    def goes_on(*given: Any) -> Tensor:
        return condition(*restored(given)[: len(start)])

    def step(*given: Any) -> tuple[Tensor, ...]:
        return _flat(body(*restored(given)))

    def numbered_step(*given: Any) -> list[Tensor]:
        return [*step(*given[: len(start)], *given[len(start) + 1 :])]

    extras = *_flat(constants), *sizes.values()
    if EXPORTS_WHILE_LOOP:
        state = torch.ops.higher_order.while_loop(goes_on, step, _flat(start), extras)
    else:
        numbers = torch.arange(steps, device=start[0].device)
        state = torch.ops.higher_order.scan(numbered_step, [*_flat(start)], [numbers], extras)
    return tuple(flat.view(t.shape) for flat, t in zip(state, start, strict=True))


def _flat(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(t.flatten() for t in tensors)

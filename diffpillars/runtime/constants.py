"""Constant tensors, which are made once for each device, so that no step waits for an upload."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch._guards import active_fake_mode

from diffpillars.runtime.graphs import is_capturing

Maker = TypeVar("Maker", bound=Callable[..., Any])


def cached_tensors(make: Maker) -> Maker:
    """`functools.cache` for a function that makes tensors, which callers must not modify in place.

    A tracer such as `torch.export` bypasses the cache, since its fake tensors must not outlive it.
    Nor is a tensor kept that is made during a CUDA graph's capture, which computes no values.
    """
    remembered: dict[tuple[Any, ...], Any] = {}

    @wraps(make)
    def tensors(*args: Any) -> Any:
        if _is_traced():
            return make(*args)
        if args in remembered:
            return remembered[args]
        with torch.inference_mode(False):
            made = make(*args)
        if not is_capturing():
            remembered[args] = made
        return made

    tensors.cache_clear = remembered.clear  # type: ignore[attr-defined]
    return cast(Maker, tensors)


@cached_tensors
def constant(
    values: tuple[Any, ...], device: torch.device, dtype: torch.dtype = torch.float32
) -> Tensor:
    """A tensor of these values. It is cached for each device, so do not modify it in place."""
    return torch.tensor(values, dtype=dtype, device=device)


def _is_traced() -> bool:
    """Whether the caller runs under torch.compile, torch.export, torch.jit or torch.func."""
    return (
        torch.compiler.is_compiling()
        or active_fake_mode() is not None
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
    )

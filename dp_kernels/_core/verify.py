"""Runs each op on a device, and compares it with its reference in float64."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from dp_kernels._core.examples import Examples
from dp_kernels._core.native import TRITON
from dp_kernels._core.nested import map_tensors, tensors_in
from dp_kernels.ops import OPS, Op, chosen_ops

HALF_TOLERANCE = 2e-2  # bfloat16 rounds a value by up to 0.4%


class OpCheck(NamedTuple):
    """The outcome for one op, device and dtype."""

    op: str
    device: str
    dtype: str
    status: Literal["ok", "FAILED", "unavailable"]
    error: float | None  # the largest error of a result or gradient, relative to its largest value
    tolerance: float
    seconds: float  # including any compilation
    detail: str  # why it failed or cannot run


def check_ops(
    device: torch.device | str = "cpu", ops: Iterable[str] | None = None
) -> Iterator[OpCheck]:
    """Yields a check of each op's values and gradients in float32. Triton ops also get bfloat16.

    Each op is called twice, since a first call and a repeated one are launched differently. An op
    that raises gives a failed check, and does not stop the others.

    Args:
        ops: names among those of `backends()`. By default, all of them.
    """
    device = torch.device(device)
    for name in chosen_ops("check_ops", ops):
        yield _check(name, device, torch.float32, OPS[name].tolerance)
        if OPS[name].kernel.gpu is TRITON:
            yield _check(name, device, torch.bfloat16, HALF_TOLERANCE)


def _check(name: str, device: torch.device, dtype: torch.dtype, tolerance: float) -> OpCheck:
    start = time.monotonic()

    def outcome(status: Any, error: float | None, detail: str = "") -> OpCheck:
        subject = name, str(device), str(dtype).removeprefix("torch.")
        return OpCheck(*subject, status, error, tolerance, time.monotonic() - start, detail)

    try:
        OPS[name].kernel.gpu.require(name, device)
    except RuntimeError as error:
        return outcome("unavailable", None, str(error))
    try:
        largest = _largest_error(OPS[name], device, dtype)
    except Exception as error:  # such as a compiler's or a driver's, which the report should show
        return outcome("FAILED", None, f"{name}: {type(error).__name__}: {error}")
    return outcome("ok" if largest <= tolerance else "FAILED", largest)


@torch.enable_grad()
def _largest_error(op: Op, device: torch.device, dtype: torch.dtype) -> float:
    errors = []
    for seed in (0, 1):
        make = Examples(seed=seed, large=True, regular=dtype != torch.float32)
        errors += _errors(op, op.example(make), dtype, device, torch.device("cpu"))
        # Only on the same device does the reference get the same random numbers.
        for example in op.more_examples:
            errors += _errors(op, example(make), dtype, device, device)
    return max(errors)


def _errors(
    op: Op,
    example: dict[str, Any],
    dtype: torch.dtype,
    device: torch.device,
    reference_device: torch.device,
) -> list[float]:
    """Returns the error of each result and gradient. It leaves torch's generators as they were."""

    def exact(t: Tensor) -> Tensor:
        return t.to(reference_device, torch.float64 if t.is_floating_point() else t.dtype)

    given = map_tensors(lambda t: t.to(dtype) if t.requires_grad else t, example)
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        got = _results(op.function, given, lambda t: t.to(device))
    with torch.random.fork_rng(gpus):
        want = _results(op.reference, given, exact)
    return [relative_error(*pair, op.outlier_fraction) for pair in zip(got, want, strict=True)]


def _results(
    function: Callable[..., Any], arguments: dict[str, Any], convert: Callable[[Tensor], Tensor]
) -> list[Tensor]:
    """Returns the function's results and then the gradients of the first, as CPU float64."""
    arguments = map_tensors(
        lambda t: convert(t.detach()).requires_grad_(t.requires_grad), arguments
    )
    results = tensors_in(function(**arguments))
    if leaves := [x for x in tensors_in(arguments) if x.requires_grad]:
        upstream = Examples().constant(*results[0].shape).bfloat16() - 0.5
        results += torch.autograd.grad(results[0], leaves, upstream.to(results[0]))
    return [t.detach().cpu().double() for t in results]


def relative_error(got: Tensor, want: Tensor, outlier_fraction: float) -> float:
    """Returns the largest error over the largest value, ignoring the worst `outlier_fraction`."""
    if got.shape != want.shape or not got.isfinite().all():
        return math.inf
    differences = (got - want).abs().flatten()
    counted = differences.topk(math.floor(len(differences) * outlier_fraction) + 1).values[-1]
    return float(counted / want.abs().max().clamp(min=1e-30))

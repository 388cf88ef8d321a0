"""The table of public ops, which `backends()`, `check_ops()`, the tests and benchmarks read."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from dp_kernels import reference
from dp_kernels.dispatch import Kernel
from dp_kernels.examples import Examples

Function = TypeVar("Function", bound=Callable[..., Any])


class Op(NamedTuple):
    function: Callable[..., Any]
    kernel: Kernel  # which says what runs on each device, and which GPUs it needs
    example: Callable[[Examples], dict[str, Any]]  # the keyword arguments of one call
    autocasts: bool = False  # whether autocast lowers its inputs, as it does a matrix product's
    tolerance: float = 1e-4  # of its float32 results, as a share of their largest value
    stray_share: float = 0.0  # of its values, which rounding may put on the other side of an edge

    @property
    def reference(self) -> Callable[..., Any]:
        return getattr(reference, self.function.__name__)


OPS: dict[str, Op] = {}


def declare(
    kernel: Kernel, example: Callable[[Examples], dict[str, Any]], **traits: Any
) -> Callable[[Function], Function]:
    """Enters a public function in `OPS`. It must have a namesake in `dp_kernels.reference`.

    `traits` are those of `Op`'s last fields that differ from their defaults.
    """

    def enter(function: Function) -> Function:
        OPS[function.__name__] = Op(function, kernel, example, **traits)
        return function

    return enter


def chosen_ops(caller: str, names: Iterable[str] | None) -> list[str]:
    """These names of ops, or by default all of them."""
    chosen = list(OPS if names is None else [names] if isinstance(names, str) else names)
    if unknown := [name for name in chosen if name not in OPS]:
        raise ValueError(f"{caller}: there is no op {unknown[0]!r}; the ops are {', '.join(OPS)}")
    return chosen


def backends() -> dict[str, dict[str, str | None]]:
    """For each op, the kernel that runs on ``"cpu"`` and on ``"cuda"``; None if not installed."""
    return {
        name: {"cpu": kernel.cpu, "cuda": kernel.gpu.name if kernel.gpu.is_installed else None}
        for name, (_, kernel, *_) in OPS.items()
    }

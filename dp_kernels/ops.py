"""The table of public ops, which `backends()`, `check_ops()`, the tests and benchmarks read."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from dp_kernels import reference
from dp_kernels._core.examples import Examples
from dp_kernels.dispatch import Kernel

Function = TypeVar("Function", bound=Callable[..., Any])


class Op(NamedTuple):
    """A public op's declaration."""

    function: Callable[..., Any]
    kernel: Kernel  # it says what runs on each device, and which GPUs it needs
    example: Callable[[Examples], dict[str, Any]]  # makes the keyword arguments of one call
    autocasts: bool = False  # whether autocast casts its inputs, as it does a matrix product's
    tolerance: float = 1e-4  # the error allowed in float32, relative to the largest result
    outlier_fraction: float = 0.0  # of results, which may exceed that at the edge of a shape
    # Further calls for `check_ops`, which reach other kernels. They may draw random numbers.
    more_examples: tuple[Callable[[Examples], dict[str, Any]], ...] = ()

    @property
    def reference(self) -> Callable[..., Any]:
        return getattr(reference, self.function.__name__)


OPS: dict[str, Op] = {}


def declare(
    kernel: Kernel, example: Callable[[Examples], dict[str, Any]], **traits: Any
) -> Callable[[Function], Function]:
    """Returns a decorator that registers a public function in `OPS`.

    `dp_kernels.reference` must have a function of the same name. `traits` sets any of the optional
    fields of `Op`.
    """

    def enter(function: Function) -> Function:
        OPS[function.__name__] = Op(function, kernel, example, **traits)
        return function

    return enter


def chosen_ops(caller: str, names: Iterable[str] | None) -> list[str]:
    """Returns `names` as a list, or all ops' names for None. Raises on an unknown name."""
    if names is None:
        return list(OPS)
    chosen = [names] if isinstance(names, str) else list(names)
    if unknown := [name for name in chosen if name not in OPS]:
        raise ValueError(f"{caller}: there is no op {unknown[0]!r}; the ops are {', '.join(OPS)}")
    return chosen


def backends() -> dict[str, dict[str, str | None]]:
    """Returns each op's kind of kernel on ``"cpu"`` and on ``"cuda"``, or None if not installed."""
    kinds = {}
    for name, op in OPS.items():
        gpu = op.kernel.gpu
        kinds[name] = {"cpu": op.kernel.cpu, "cuda": gpu.name if gpu.is_installed else None}
    return kinds

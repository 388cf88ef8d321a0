"""Checks an op's arguments once for each layout, and keeps the launcher that suits them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from dp_kernels import layouts
from dp_kernels.checks import Arguments
from dp_kernels.dispatch import Kernel, Launcher
from dp_kernels.layouts import LayoutCache, layout_key
from dp_kernels.ops import OPS


class Call:
    """A call whose arguments have passed their checks. It runs through torch's dispatcher."""

    def __init__(self, op: str, checker: Callable[..., Any], args: tuple[Any, ...]) -> None:
        check = Arguments(op, OPS[op].kernel.gpu)
        self.derived = checker(check, *args)  # what the checker worked out from the metadata
        self.autocast_dtype = check.autocast_dtype

    def autocast(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """The tensors that were given to `Arguments.one_dtype`, in the dtype that it chose."""
        dtype = self.autocast_dtype
        return tensors if dtype is None else tuple([t.to(dtype) for t in tensors])

    def run(self, kernel: Kernel, *args: Any) -> Any:
        """Runs a kernel, which like its arguments' layout must follow from what was checked."""
        return kernel.dispatch(*args)


class _RepeatedCall(Call):
    """Stands for all ordinary eager calls with one layout, and launches the kernel directly."""

    launcher: Launcher | None = None

    def run(self, kernel: Kernel, *args: Any) -> Any:
        if self.launcher is None:
            wants_gradient = any(isinstance(x, Tensor) and x.requires_grad for x in args)
            may_record = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
            self.is_recorded = wants_gradient and may_record
            self.launcher = kernel.plan(*args)
        if self.is_recorded:
            return kernel.launch_with_gradient(*args, self.launcher)
        return self.launcher(*args)


def _autocast_state() -> tuple[torch.dtype | bool, ...]:
    return (
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
    )


def checked(checker: Callable[..., Any]) -> Callable[..., Call]:
    """Turns ``checker(check: Arguments, *args)`` into ``function(op's name, *args) -> Call``.

    The checker may read only the tensors' metadata, since it runs once for each layout.
    """
    calls: LayoutCache[Call] = LayoutCache()

    def check(op: str, *args: Any) -> Call:
        if is_compiling() or layouts.is_intercepted() or (layout := layout_key(args)) is None:
            return Call(op, checker, args)
        mode = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        key = op, layout, mode, OPS[op].autocasts and _autocast_state()
        return calls.get(key) or calls.remember(key, _RepeatedCall(op, checker, args))

    return check

"""Checks an op's arguments once per layout, and caches the kernel launcher for that layout.

A call's layout is everything about its arguments except the values in its tensors: their shapes,
strides, dtypes and devices, and the other arguments themselves. See `_core.layouts`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from dp_kernels import onnx
from dp_kernels._core import internals
from dp_kernels._core.layouts import LayoutCache, layout_key
from dp_kernels.checks import Arguments
from dp_kernels.dispatch import Kernel, Launcher
from dp_kernels.ops import OPS


class Call:
    """A call whose arguments have passed their checks. It runs through torch's dispatcher."""

    def __init__(self, op: str, checker: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self.op = op
        check = Arguments(op, OPS[op].kernel.gpu)
        self.derived = checker(check, *args)  # the checker's return value
        self.autocast_dtype = check.autocast_dtype

    def autocast(self, *tensors: Any) -> tuple[Any, ...]:
        """Returns the tensors that `Arguments.one_dtype` checked, cast to the autocast dtype."""
        dtype = self.autocast_dtype
        if dtype is None:
            return tensors
        return tuple([None if t is None else t.to(dtype) for t in tensors])

    def run(self, kernel: Kernel, *args: Any) -> Any:
        """Runs the kernel and returns its results.

        The launcher may be cached, so the kernel and the layout of `args` must depend only on the
        layout of the arguments that were checked.
        """
        if onnx.is_exporting():
            return onnx.run(self.op, kernel.name, *args)
        return kernel.dispatch(*args)


class _CachedCall(Call):
    """A cached call, shared by all eager calls with one layout. It bypasses the dispatcher."""

    launcher: Launcher | None = None

    def run(self, kernel: Kernel, *args: Any) -> Any:
        if self.launcher is None:
            wants_gradient = any(isinstance(x, Tensor) and x.requires_grad for x in args)
            may_record = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
            self.needs_autograd = wants_gradient and may_record
            self.launcher = kernel.plan(*args)
        if self.needs_autograd:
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
        layout = None if is_compiling() or internals.is_intercepted() else layout_key(args)
        if layout is None:
            return Call(op, checker, args)
        mode = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        is_deterministic = torch.are_deterministic_algorithms_enabled()
        key = op, layout, mode, is_deterministic, OPS[op].autocasts and _autocast_state()
        return calls.get(key) or calls.remember(key, _CachedCall(op, checker, args))

    return check

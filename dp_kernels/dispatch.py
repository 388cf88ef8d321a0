"""Registers kernels as torch ops, attaches their gradients, and launches them.

A kernel is declared by its fake implementation, an annotated function that only allocates the
results. There are three ways to run it, and all share one gradient formula:

- Ordinary eager code calls the device's launcher directly, within a lean `autograd.Function`.
- `torch.compile`, `torch.export`, dispatch modes and tensor subclasses see the registered op.
- `torch.func` gets an `autograd.Function` around the registered op.

`torch.onnx.export` sees no kernel, since `calls.Call.run` then takes its form in `dp_kernels.onnx`.
"""

import inspect
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from dp_kernels import internals
from dp_kernels.layouts import LayoutCache, layout_key
from dp_kernels.native import CUDA, REBUILD, TRITON, GpuBackend, compiled_op
from dp_kernels.nested import map_tensors

Launcher = Callable[..., Any]  # takes a kernel's arguments, and returns its results
KERNELS: dict[str, "Kernel"] = {}

_LIBRARY = torch.library.Library("dp_kernels", "FRAGMENT")


class Kernel:
    """The op ``dp_kernels::<name>``, whose name is that of `fake` without the underscore."""

    cpu = "native C++"
    gpu: GpuBackend

    def __init__(self, fake: Callable[..., Any]) -> None:
        self.name = fake.__name__.lstrip("_")
        self.family = fake.__module__.rpartition(".")[2]
        self.registered = self._register(fake)
        self._launchers: LayoutCache[Launcher] = LayoutCache()
        self._transformable: Callable[..., Any] = self.registered
        torch.library.register_fake(self.registered, fake, lib=_LIBRARY)
        torch.library.register_vmap(self.registered, self._vmap_rule, lib=_LIBRARY)
        if self.name.endswith("_backward"):  # a second derivative must raise, not be zero
            self.differentiable(lambda *_: None, self._refuse_derivative)
        KERNELS[self.name] = self

    def _register(self, fake: Callable[..., Any]) -> Any:
        raise NotImplementedError

    def plan(self, *args: Any) -> Launcher:
        """Returns a function that launches the kernel on any arguments laid out as these."""
        raise NotImplementedError

    def plan_cuda(self, *args: Any) -> Launcher | None:
        """Returns the launcher in `dp_kernels.cuda`, if that has one for these arguments."""
        module = f"dp_kernels.cuda.{self.family}"
        if find_spec(module) is None or not hasattr(import_module(module), self.name):
            return None
        return getattr(import_module(module), self.name)(*args)

    def differentiable(self, save: Callable[..., None], backward: Callable[..., Any]) -> None:
        """Attaches a gradient formula, given as two functions like those of `autograd.Function`.

        They are ``save(ctx, inputs, output)`` and ``backward(ctx, *grads)``.
        """
        registered = self.registered

        def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            save(ctx, inputs, output)

        def eager_forward(ctx: Any, *args: Any) -> Any:
            inputs = args[:-1]
            output = args[-1](*inputs)
            save(ctx, inputs, output)
            return output

        class Transformable(torch.autograd.Function):
            generate_vmap_rule = True

            @staticmethod
            def forward(*args: Any) -> Any:
                output = registered(*args)
                return tuple(output) if isinstance(output, list) else output

            @staticmethod
            def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
                save(ctx, inputs, output)

            @staticmethod
            def backward(ctx: Any, *grads: Any) -> Any:
                return backward(ctx, *grads)

        # Its name shows in profiles and as a result's `grad_fn`.
        eager: Any = type(
            self.name.title().replace("_", ""),
            (torch.autograd.Function,),
            {
                "forward": staticmethod(eager_forward),
                "backward": staticmethod(lambda ctx, *grads: (*backward(ctx, *grads), None)),
            },
        )
        # This takes the kernel's arguments followed by their launcher.
        self.launch_with_gradient = internals.lean_apply(eager)
        self._transformable = Transformable.apply
        torch.library.register_autograd(
            registered, backward, setup_context=setup_context, lib=_LIBRARY
        )

    def dispatch(self, *args: Any) -> Any:
        """Runs the kernel through torch's dispatcher, which suits any arguments and any mode."""
        if internals.is_transformed():
            return self._transformable(*args)
        return self.registered(*args)

    def __call__(self, *args: Any) -> Any:
        """Runs the kernel from a backward pass. A public op uses `calls.Call.run` instead."""
        if torch.is_grad_enabled() or torch.compiler.is_compiling() or internals.is_intercepted():
            return self.dispatch(*args)
        return self._launch(self.dispatch, *args)

    def _launch(self, otherwise: Launcher, *args: Any) -> Any:
        if (key := layout_key(args)) is None:
            return otherwise(*args)
        key = key, torch.are_deterministic_algorithms_enabled()
        return (self._launchers.get(key) or self._launchers.remember(key, self.plan(*args)))(*args)

    def _vmap_rule(self, info: Any, axes: Sequence[Any], *args: Any) -> tuple[Any, Any]:
        """The rule for `torch.vmap`, which `jacrev` needs. It calls the op once for each item."""
        if info.batch_size == 0:  # The sum of no items is zeros, whose results have the shapes.
            pairs = zip(args, axes, strict=True)
            zeros = (x.sum(axis, dtype=x.dtype) if type(axis) is int else x for x, axis in pairs)
            results = map_tensors(lambda t: t[None][:0], self.registered(*zeros))
            return results, map_tensors(lambda _: 0, results)

        def item(i: int) -> Any:
            pairs = zip(args, axes, strict=True)
            return self.registered(
                *(x.select(axis, i).contiguous() if type(axis) is int else x for x, axis in pairs)
            )

        results = map_tensors(lambda *parts: torch.stack(parts), *map(item, range(info.batch_size)))
        return results, map_tensors(lambda _: 0, results)

    def _refuse_derivative(self, ctx: Any, *grads: Tensor) -> None:
        raise RuntimeError(f"{self.name.removesuffix('_backward')}: has no second derivative")


class CudaKernel(Kernel):
    """A kernel that csrc defines and implements, in C++ for the CPU and in CUDA for a GPU."""

    gpu = CUDA

    def _register(self, fake: Callable[..., Any]) -> Any:
        op = compiled_op(self.name)
        names = internals.argument_names(op)
        if names is not None and names != list(inspect.signature(fake).parameters):
            raise ImportError(f"dp_kernels was compiled with another {self.name}: {REBUILD}")
        return op

    def plan(self, *args: Any) -> Launcher:
        if not args[0].is_cuda:
            return internals.direct_launcher(self.registered, "cpu")
        return self.plan_cuda(*args) or internals.direct_launcher(self.registered, "cuda")


class TritonKernel(Kernel):
    """A kernel that is launched from Python, with Triton on a GPU.

    It is declared in a module `dp_kernels.<family>`, and needs two functions that have its name and
    its arguments. The one in `dp_kernels.cpu.<family>` runs it on the CPU. The one in
    `dp_kernels.triton.<family>` returns a function that launches it on arguments of that layout.
    """

    gpu = TRITON

    def _register(self, fake: Callable[..., Any]) -> Any:
        self.cpu_launcher = getattr(import_module(f"dp_kernels.cpu.{self.family}"), self.name)
        schema = torch.library.infer_schema(fake, mutates_args=())
        _LIBRARY.define(self.name + schema, tags=(torch.Tag.pt2_compliant_tag,))

        def implementation(*args: Any) -> Any:
            with torch.no_grad():
                return self._launch(lambda *_: self.plan(*args)(*args), *args)

        for device in ("CPU", "CUDA"):
            _LIBRARY.impl(self.name, implementation, device)
        return getattr(torch.ops.dp_kernels, self.name).default

    def plan(self, *args: Any) -> Launcher:
        if not args[0].is_cuda:
            return self.cpu_launcher
        return self.plan_cuda(*args) or self.plan_triton(*args)

    def plan_triton(self, *args: Any) -> Launcher:
        """Returns the Triton launcher. Triton is not imported until this is first called."""
        return getattr(import_module(f"dp_kernels.triton.{self.family}"), self.name)(*args)

"""Every use that dp_kernels makes of torch's and Triton's private names.

Each is tried once. If it is missing or raises, a warning says so and a public way takes its place,
which gives the same results for more of the host's time. A name that works is used as it is, with
no check on the way to a launch.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, TypeVar

import torch
from torch.autograd import forward_ad

Value = TypeVar("Value")
DeviceType = Literal["cpu", "cuda"]


def _private(find: Callable[[], Value], otherwise: Value) -> Value:
    """Returns `find()`, which looks up private names and tries them, or else `otherwise`."""
    try:
        return find()
    except Exception as error:
        warnings.warn(
            "dp_kernels does not know this version of torch or Triton, so its ops may take longer "
            f"to launch ({type(error).__name__}: {error})",
            RuntimeWarning,
            stacklevel=1,  # so that each message is shown once
        )
        return otherwise


def _find_is_intercepted() -> Callable[[], bool]:
    keys = torch._C.DispatchKey
    key_set = torch._C.DispatchKeySet
    ordinary = key_set(keys.BackendSelect) | key_set(keys.ADInplaceOrView)
    intercepting = ~ordinary.raw_repr()
    included_keys = torch._C._dispatch_tls_local_include_set

    def is_intercepted() -> bool:
        return forward_ad._current_level >= 0 or bool(included_keys().raw_repr() & intercepting)

    is_intercepted()
    return is_intercepted


# Whether a dispatch mode, a tracer, `torch.func` or forward-mode AD expects to see each op. The
# answer "yes" is always safe, since it sends a call to the registered op.
is_intercepted = _private(_find_is_intercepted, otherwise=lambda: True)


def _find_shares_storage() -> Callable[[torch.Tensor], bool]:
    count_users = torch._C._storage_Use_Count
    storage_of = torch._C._storage_address  # type: ignore[attr-defined]

    def shares_storage(tensor: torch.Tensor) -> bool:
        return count_users(storage_of(tensor)) > 1

    shares_storage(torch.empty(0, device="cpu"))
    return shares_storage


# Whether another tensor may have this one's memory. The answer "yes" costs only a copy.
shares_storage = _private(_find_shares_storage, otherwise=lambda tensor: True)


def _find_is_transformed() -> Callable[[], bool]:
    is_transformed = torch._C._are_functorch_transforms_active
    is_transformed()
    return is_transformed


# Whether a transform of `torch.func` is running. Outside `torch.compile`, "yes" is always safe.
is_transformed = _private(_find_is_transformed, otherwise=lambda: not torch.compiler.is_compiling())


def _find_require() -> Callable[..., None]:
    require = torch._check
    require(True, lambda: "")
    return require


def _plain_require(condition: bool, message: Callable[[], str] = lambda: "a check failed") -> None:
    if not condition:
        raise RuntimeError(message())


# ``require(condition, message)`` raises unless the condition holds. It also tells a tracer so.
require = _private(_find_require, otherwise=_plain_require)


def _find_direct_launcher() -> Callable[[Any, DeviceType], Callable[..., Any]]:
    keys = {"cpu": torch._C.DispatchKey.CPU, "cuda": torch._C.DispatchKey.CUDA}

    def launcher(op: Any, device_type: DeviceType) -> Callable[..., Any]:
        return partial(op._op_dk, keys[device_type])

    launcher(torch.ops.aten.empty.memory_format, "cpu")([0], device="cpu")
    return launcher


_direct_launcher = _private(_find_direct_launcher, otherwise=lambda op, device_type: op)


def direct_launcher(op: Any, device_type: DeviceType) -> Callable[..., Any]:
    """Returns a function that calls the kernel of `op`, such as a `compiled_op`, for this device.

    It skips torch's dispatcher, so the caller must see to gradients and give it ordinary tensors.
    """
    return _direct_launcher(op, device_type)


def _find_lean_apply() -> Callable[[Any], Callable[..., Any]]:
    class Identity(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, value: int) -> int:
            return value

    def apply_of(function: Any) -> Callable[..., Any]:
        return super(torch.autograd.Function, function).apply

    apply_of(Identity)(0)
    return apply_of


_lean_apply = _private(_find_lean_apply, otherwise=lambda function: function.apply)


def lean_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Returns `function.apply` without its Python part, which only `torch.func` needs."""
    return _lean_apply(function)


def argument_names(op: Any) -> list[str] | None:
    """Returns the names in a registered op's schema, or None if torch does not tell them."""
    return _private(lambda: [argument.name for argument in op._schema.arguments], otherwise=None)


def call_while_tracing(function: Callable[[], Value]) -> Callable[[], Value]:
    """Makes Dynamo call a function and keep its result, where it would trace the function.

    `torch.compiler.assume_constant_result` sets the same mark, but imports Dynamo, which is slow.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


# Dynamo traces the bodies of `torch.cond` and `torch.while_loop`, and would take
# `is_in_onnx_export` for False there.
@call_while_tracing
def is_exporting() -> bool:
    """Whether `torch.onnx.export` is running."""
    return torch.onnx.is_in_onnx_export()


def _multiply_for(cycles: int) -> None:
    matrix = torch.ones(4096, 4096, device="cuda")
    for _ in range(cycles // 1_000_000 + 1):  # one product takes at least that many on any GPU
        matrix @ matrix


def keep_gpu_busy(cycles: int) -> None:
    """Queues work that takes the current GPU at least this many of its clock cycles."""
    _private(lambda: torch.cuda._sleep, otherwise=_multiply_for)(cycles)


Relaunch = Callable[[tuple[Any, ...]], None]


def triton_relauncher(
    compiled: Any, grid: Sequence[int], device: int, args: tuple[Any, ...]
) -> Relaunch | None:
    """Returns a function that launches a compiled Triton variant on a tuple like `args`.

    It skips Triton's choice of a variant. None means that only Triton's ordinary launch will do.
    `device` must be the current one now, though not at a launch.
    """

    def relauncher(sizes: Sequence[int]) -> Relaunch:
        current_device = torch._C._cuda_getDevice
        current_stream = torch._C._cuda_getCurrentRawStream
        run = partial(compiled.run, *sizes)
        # The last three would be for Triton's own profiler.
        handles = compiled.function, compiled.packed_metadata, None, None, None

        def relaunch(args: tuple[Any, ...]) -> None:
            if current_device() == device:
                run(current_stream(device), *(handles + args))
                return
            with torch.cuda.device(device):
                run(current_stream(device), *(handles + args))

        return relaunch

    def find() -> Relaunch:
        relauncher((0, 0, 0))(args)  # for an empty grid, Triton only checks the arguments
        return relauncher(grid)

    return _private(find, otherwise=None)


def triton_needs_compiler() -> bool:
    """Whether Triton has yet to run a C compiler in order to launch kernels. This imports Triton.

    It need not if it was given another way to build. From 3.7 on, it builds a single module for all
    kernels, so it also need not if its cache holds that. Any failure here means that it does.
    """

    def refuse(*args: Any) -> str:
        raise RuntimeError("the module is not in Triton's cache")

    try:
        import triton

        if triton.knobs.build.impl is not None:
            return False
        if triton.__version__.startswith("3.6."):
            return True
        with triton.knobs.build.scope():
            triton.knobs.build.impl = refuse
            triton.runtime.driver.active.get_current_target()
    except Exception:
        return True
    return False

"""Registration that the op families share."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Fake = TypeVar("Fake", bound=Callable[..., Any])


def refuse_derivative(op: str) -> None:
    """Makes differentiating the backward op ``dp_kernels::<op>`` an error, not a silent zero."""

    def backward(ctx: Any, *grads: Tensor) -> None:
        raise RuntimeError(f"{op.removesuffix('_backward')}: has no second derivative")

    torch.library.register_autograd(f"dp_kernels::{op}", backward)


def register(family: str) -> Callable[[Fake], Fake]:
    """Turns an annotated fake kernel into ``dp_kernels::<its name>``, launched from Python.

    The real kernels have the same name and signature, in `dp_kernels.cpu.<family>` and
    `dp_kernels.triton.<family>`. Triton is imported when a CUDA tensor first arrives.
    """

    def decorate(fake: Fake) -> Fake:
        name = fake.__name__.lstrip("_")

        def on_cpu(*args: Any) -> Any:
            return getattr(import_module(f"dp_kernels.cpu.{family}"), name)(*args)

        def on_gpu(first: Tensor, *args: Any) -> Any:
            with torch.cuda.device(first.device):
                return getattr(import_module(f"dp_kernels.triton.{family}"), name)(first, *args)

        schema = torch.library.infer_schema(fake, mutates_args=())
        op = torch.library.custom_op(
            f"dp_kernels::{name}", on_cpu, mutates_args=(), device_types="cpu", schema=schema
        )
        op.register_kernel("cuda", on_gpu)
        op.register_fake(fake)
        if name.endswith("_backward"):
            refuse_derivative(name)
        return cast(Fake, op)

    return decorate

"""Argument checks. They read only tensors' metadata, so they never synchronise with the GPU."""

import math
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from dp_kernels.native import TRITON, GpuBackend

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class Arguments:
    """Checks one call's tensors against their layouts and against each other."""

    def __init__(self, op: str, gpu: GpuBackend | None = None) -> None:
        """`op` is the name for error messages. `gpu` is None for a function in plain PyTorch."""
        self.op, self.gpu = op, gpu
        self.autocast_dtype: torch.dtype | None = None
        self.sizes: dict[str, int] = {}
        self.first: tuple[str, torch.device] | None = None

    def tensor(
        self, name: str, value: Tensor, layout: str, dtypes: tuple[torch.dtype, ...] = FLOATS
    ) -> None:
        """Checks a tensor's type, dtype, device and shape.

        `layout` lists the axes, as in ``"B N 7"``. A named axis must have the same size in all the
        tensors of one call. A leading ``...`` allows any number of further axes.
        """
        if not isinstance(value, Tensor):
            raise TypeError(f"{self.op}: {name} must be a tensor, got {type(value).__name__}")
        if value.dtype not in dtypes:
            allowed = " or ".join(str(dtype) for dtype in dtypes)
            raise TypeError(f"{self.op}: {name} must be {allowed}, got {value.dtype}")
        if self.gpu and forward_ad.unpack_dual(value).tangent is not None:
            raise ValueError(f"{self.op}: gives no forward-mode derivative for {name}")
        if self.first is None:
            if self.gpu:
                self.gpu.require(self.op, value.device)
            self.first = name, value.device
        elif value.device != self.first[1]:
            raise ValueError(
                f"{self.op}: {name} is on {value.device}, but {self.first[0]} is on {self.first[1]}"
            )

        axes, shape, sizes = layout.split(), value.shape, self.sizes.copy()
        leads = axes[0] == "..."
        fits = len(shape) >= len(axes) - 1 if leads else len(shape) == len(axes)
        for back in range(-1, leads - len(axes) - 1, -1) if fits else ():
            axis, size = axes[back], shape[back]
            fits = fits and size == (int(axis) if axis.isdigit() else sizes.setdefault(axis, size))
        if not fits:
            known = [f"{a}={self.sizes[a]}" if a in self.sizes else a for a in axes]
            raise ValueError(
                f"{self.op}: {name} must have shape [{', '.join(known)}], got {list(shape)}"
            )
        self.sizes = sizes

    def count(self, name: str, value: Any, least: int) -> Any:
        """Checks for an integer of at least `least`. Returns it, converted if it is NumPy's."""
        if isinstance(value, Tensor) and torch.jit.is_tracing():  # which makes sizes tensors
            value = value.tolist()
        if not isinstance(value, int | np.integer | torch.SymInt):
            raise TypeError(f"{self.op}: {name} must be an integer, got {value!r}")
        if value < least:
            raise ValueError(f"{self.op}: {name} must be at least {least}, got {value}")
        return int(value) if isinstance(value, np.integer) else value

    def number(self, name: str, value: float, least: float = -math.inf) -> None:
        """Checks for a finite number of at least `least`."""
        if not isinstance(value, Real | torch.SymFloat | torch.SymInt):
            raise TypeError(f"{self.op}: {name} must be a number, got {value!r}")
        if not (least <= value < math.inf and value > -math.inf):
            wanted = "finite" if least == -math.inf else f"finite and at least {least}"
            raise ValueError(f"{self.op}: {name} must be {wanted}, got {value}")

    def instance(self, name: str, value: object, kind: type) -> None:
        if not isinstance(value, kind):
            raise TypeError(
                f"{self.op}: {name} must be a {kind.__name__}, got {type(value).__name__}"
            )

    def broadcast(self, **pair: Tensor) -> torch.Size | None:
        """Checks that two tensors' shapes broadcast, ignoring their last two axes.

        Returns the leading sizes to which they broadcast, or None if they already have the same.
        """
        a, b = (t.shape for t in pair.values())
        if a[:-2] == b[:-2]:
            return None
        if any(i != j and i != 1 and j != 1 for i, j in zip(a[-3::-1], b[-3::-1], strict=False)):
            raise ValueError(
                f"{self.op}: the leading axes of {' and '.join(pair)} must broadcast, "
                f"got shapes {list(a)} and {list(b)}"
            )
        return torch.broadcast_shapes(a[:-2], b[:-2])

    def image_size(self, size: tuple[int, int]) -> tuple[int, int]:
        if not isinstance(size, tuple | list) or len(size) != 2:
            raise TypeError(f"{self.op}: size must be (height, width), got {size!r}")
        return self.count("height", size[0], least=0), self.count("width", size[1], least=0)

    def constant(self, name: str, value: Tensor) -> None:
        """Raises if the input requires a gradient, because the op computes none for it."""
        if value.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{self.op}: gives no gradient for {name}; pass {name}.detach()")

    def one_dtype(self, **given: Tensor | None) -> None:
        """Checks that the operands of a matrix product have one dtype, or will under autocast."""
        tensors = {name: t for name, t in given.items() if t is not None}
        values = list(tensors.values())
        device, dtypes = values[0].device.type, [t.dtype for t in values]
        is_lowered = device != "meta" and torch.is_autocast_enabled(device)
        if is_lowered and torch.float64 not in dtypes:
            low = torch.get_autocast_dtype(device)
            self.autocast_dtype = low if any(dtype != low for dtype in dtypes) else None
        elif any(dtype != dtypes[0] for dtype in dtypes):
            got = ", ".join(f"{name} {t.dtype}" for name, t in tensors.items())
            raise TypeError(f"{self.op}: the inputs must have one dtype, got {got}")
        if self.gpu is TRITON:
            self.no_float64_on_gpu(values[0])

    def no_float64_on_gpu(self, value: Tensor) -> None:
        if value.is_cuda and value.dtype == torch.float64:
            raise TypeError(f"{self.op}: float64 runs on the CPU only; use float32 on cuda")


def widened(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype in which to accumulate `dtype`: float64 for itself, otherwise float32."""
    return torch.promote_types(dtype, torch.float32)


def as_real(tensor: Tensor) -> Tensor:
    """Returns the tensor as csrc takes it: contiguous, and float32 unless it is float64."""
    return (tensor if tensor.dtype == torch.float64 else tensor.float()).contiguous()

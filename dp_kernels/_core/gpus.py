"""Finds out beforehand whether the ops can run on a GPU."""

import os
import shutil
import subprocess
import sysconfig
from collections.abc import Iterable

import torch

from dp_kernels._core.internals import triton_needs_compiler
from dp_kernels._core.native import CUDA, TRITON
from dp_kernels.boxes import box_iou_bev
from dp_kernels.ops import OPS, chosen_ops


def gpu_obstacle(
    device: torch.device | str = "cuda", ops: Iterable[str] | None = None
) -> str | None:
    """Returns the reason why one of these ops cannot run on this CUDA device, or None if all can.

    If an op has a CUDA kernel, this launches one and waits for it. That finds a driver too old for
    our CUDA runtime, or a build without code for this GPU. It also initialises CUDA on the device.
    If an op has a Triton kernel, this also tries the C compiler that Triton builds launchers with.

    Args:
        ops: names among those of `backends()`. By default, all of them.
    """
    names = chosen_ops("gpu_obstacle", ops)
    if not torch.cuda.is_available():
        return "torch finds no usable GPU"
    device = torch.device(device)
    if (device.index or 0) >= torch.cuda.device_count():
        return f"there is no {device}: torch finds {torch.cuda.device_count()} GPU(s)"
    try:
        for name in names:
            OPS[name].kernel.gpu.require(name, device)
    except RuntimeError as error:
        return str(error)
    backends = [OPS[name].kernel.gpu for name in names]
    if TRITON in backends:
        obstacle = _compiler_obstacle()
        if obstacle is not None and triton_needs_compiler():
            return obstacle
    try:
        if CUDA in backends:
            box = torch.ones(1, 7, device=device)
            box_iou_bev(box, box).item()
    except RuntimeError as error:
        return (
            f"a trial launch of our CUDA kernels failed ({str(error).splitlines()[0]}). The NVIDIA "
            "driver must be as new as the nvcc that built them, and TORCH_CUDA_ARCH_LIST, if "
            "set at the build, must include this GPU"
        )
    return None


def _compiler_obstacle() -> str | None:
    """Returns why Triton's C compiler cannot build a Python module, or None if it can.

    This looks for the compiler and for Python's headers as `triton.runtime.build` does.
    """
    compiler = os.environ.get("CC", shutil.which("gcc") or shutil.which("clang"))
    if compiler is None:
        return "Triton needs a C compiler: put gcc or clang on the PATH, or name one in CC"
    scheme = sysconfig.get_default_scheme()
    if scheme == "posix_local":  # Debian's, whose folder does not hold Python's own headers
        scheme = "posix_prefix"
    headers = sysconfig.get_path("include", scheme)
    try:
        done = subprocess.run(
            [compiler, "-E", f"-I{headers}", "-x", "c", "-"],
            input="#include <Python.h>\n",
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            errors="replace",
        )
    except OSError as error:
        return (
            f"Triton needs a C compiler, but cannot run {compiler!r} ({error.strerror}): "
            "set CC to the path of one, without options"
        )
    if done.returncode == 0:
        return None
    errors = [line for line in done.stderr.splitlines() if "error" in line]
    reason = errors[0] if errors else f"exit status {done.returncode}"
    return (
        f"Triton needs {compiler} to compile with Python.h, which fails ({reason}): install the "
        "headers of Python and of the C library, such as Debian's python3-dev and libc6-dev"
    )

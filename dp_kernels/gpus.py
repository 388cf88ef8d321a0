"""Finds out beforehand whether the ops can run on a GPU."""

from collections.abc import Iterable

import torch

from dp_kernels.boxes import box_iou_bev
from dp_kernels.native import CUDA
from dp_kernels.ops import OPS, chosen_ops


def gpu_obstacle(
    device: torch.device | str = "cuda", ops: Iterable[str] | None = None
) -> str | None:
    """Returns the reason why one of these ops cannot run on this CUDA device, or None if all can.

    If an op has a CUDA kernel, this launches one and waits for it. That finds a driver too old for
    our CUDA runtime, or a build without code for this GPU. It also initialises CUDA on the device.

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
    try:
        if any(OPS[name].kernel.gpu is CUDA for name in names):
            box = torch.ones(1, 7, device=device)
            box_iou_bev(box, box).item()
    except RuntimeError as error:
        return (
            f"a trial launch of our CUDA kernels failed ({str(error).splitlines()[0]}). The NVIDIA "
            "driver must be as new as the nvcc that built them, and TORCH_CUDA_ARCH_LIST, if "
            "set at the build, must include this GPU"
        )
    return None

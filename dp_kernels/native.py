"""Loads the compiled libraries, and says which kernel serves each op on each device."""

from importlib.util import find_spec

import torch

_REBUILD = "install diffpillars again from its source, as with `pip install -e .` in a checkout"


def _load(name: str) -> bool:
    spec = find_spec(f"dp_kernels.{name}")
    if spec is not None:
        torch.ops.load_library(spec.origin)
    return spec is not None


if find_spec("dp_kernels._matching") is None or not _load("_cpu"):
    raise ImportError(f"dp_kernels is not compiled for this Python: {_REBUILD}")
if not hasattr(torch.ops.dp_kernels, "rasterize_meshes"):  # the newest op
    raise ImportError(f"dp_kernels was compiled from older sources: {_REBUILD}")
_BUILT = {
    "CUDA": torch.version.cuda is not None and _load("_cuda"),
    "Triton": find_spec("triton") is not None,
}
_REMEDY = {
    "CUDA": f"put an nvcc of CUDA 12 or newer on the PATH, then {_REBUILD}",
    "Triton": "install the triton package that matches your torch",
}
_KERNELS = {  # op: (CPU, GPU)
    "frustum_to_voxel": ("native C++", "Triton"),
    "bev_collapse": ("native C++", "Triton"),
    "frustum_to_bev": ("native C++", "Triton"),
    "attention": ("torch", "Triton"),
    "window_attention": ("torch", "Triton"),
    "group_norm_silu": ("native C++", "Triton"),
    "group_norm": ("native C++", "Triton"),
    "rasterize_pillars": ("native C++", "CUDA"),
    "rasterize_meshes": ("native C++", "CUDA"),
    "box_iou_bev": ("native C++", "CUDA"),
    "box_iou_3d": ("native C++", "CUDA"),
    "box_giou_3d": ("native C++", "CUDA"),
    "box_diou_3d": ("native C++", "CUDA"),
    "nms_bev": ("native C++", "CUDA"),
    "nms_3d": ("native C++", "CUDA"),
    "nms_center": ("native C++", "CUDA"),
    "batched_nms_bev": ("native C++", "CUDA"),
    "batched_nms_3d": ("native C++", "CUDA"),
    "batched_nms_center": ("native C++", "CUDA"),
    "trace_scenes": ("native C++", "CUDA"),
    "trace_surfaces": ("native C++", "CUDA"),
}


def backends() -> dict[str, dict[str, str | None]]:
    """For each op, the kernel that runs on ``"cpu"`` and on ``"cuda"``; None if not installed."""
    return {
        op: {"cpu": cpu, "cuda": gpu if _BUILT[gpu] else None}
        for op, (cpu, gpu) in _KERNELS.items()
    }


def require_kernel(op: str, device: torch.device) -> None:
    """Raises unless `op` has a kernel for `device`. There is no slow path to fall back on."""
    if device.type in ("cpu", "meta"):
        return
    if device.type != "cuda":
        raise ValueError(f"{op}: tensors must be on the CPU or a CUDA device, got {device}")
    kind = _KERNELS[op][1]
    if not _BUILT[kind]:
        raise RuntimeError(f"{op}: its {kind} kernel is not installed: {_REMEDY[kind]}")
    properties = torch.cuda.get_device_properties(device)
    if properties.major < 8:
        raise RuntimeError(
            f"{op}: needs compute capability 8.0 or newer, "
            f"but {properties.name} has {properties.major}.{properties.minor}"
        )


def gpu_obstacle(device: torch.device | str = "cuda") -> str | None:
    """Why some op cannot run on this CUDA device, or None if all can."""
    if not torch.cuda.is_available():
        return "torch finds no usable GPU"
    try:
        for op in _KERNELS:
            require_kernel(op, torch.device(device))
    except RuntimeError as error:
        return str(error)
    return None

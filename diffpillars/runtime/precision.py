"""Where bfloat16 is fast, and autocast's state on a device."""

from contextlib import AbstractContextManager, nullcontext

import torch


def has_fast_bf16(device: torch.device) -> bool:
    """Whether this is a GPU, or a CPU with instructions that multiply bfloat16."""
    return device.type == "cuda" or (device.type == "cpu" and torch.cpu._is_avx512_bf16_supported())


def autocast_dtype(device: torch.device) -> torch.dtype:
    """Autocast's dtype on this device, or float32 if autocast is off."""
    is_enabled = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_enabled else torch.float32


def no_autocast(device: torch.device) -> AbstractContextManager[object]:
    """Suspends autocast, since bfloat16 is too coarse for coordinates."""
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)

"""Each kernel's tile sizes on each GPU architecture, as `tools/sweep_tiles.py` writes them.

An entry's name is the kernel's, the bits of its values and, for attention, the padded head width.
"""

import json
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

FOLDER = Path(__file__).parent / "tables"
INTERPRETER = 90  # the architecture whose tiles Triton's interpreter uses


@cache
def table(architecture: int) -> dict[str, Any]:
    """Returns the table for this compute capability, such as 89, or the nearest earlier one."""
    known = [int(path.stem.removeprefix("sm_")) for path in FOLDER.glob("sm_*.json")]
    nearest = max(number for number in known if number <= architecture)
    return json.loads((FOLDER / f"sm_{nearest}.json").read_text())["tiles"]


def architecture_of(device: torch.device) -> int:
    if device.type != "cuda":
        return INTERPRETER
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def _entry(name: str, like: Tensor, *more: int) -> Any:
    key = " ".join(map(str, (name, f"{8 * like.element_size()}-bit", *more)))
    return table(architecture_of(like.device))[key]


def tile_sizes(kernel: str, like: Tensor, *more: int) -> list[int]:
    """Returns this kernel's tile sizes for the device and the dtype of `like`."""
    return _entry(kernel, like, *more)


def chosen_kernel(op: str, like: Tensor, *more: int) -> str:
    """Returns which of its kernels this op runs for the device and the dtype of `like`."""
    return _entry(op, like, *more)

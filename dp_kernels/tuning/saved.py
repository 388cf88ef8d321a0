"""The file in the user's cache that holds what `tune` chose for one model of GPU."""

import hashlib
import json
import os
import re
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import torch

PACKAGE = Path(__file__).parents[1]
KERNEL_FILES = "_cuda*.so", "cuda/*.py", "triton/*.py", "tuning/defaults/*.json"


def folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "diffpillars/tuning"


@cache
def _kernels_hash() -> str:
    digest = hashlib.sha256()
    for pattern in KERNEL_FILES:
        for path in sorted(PACKAGE.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def path_for(device: torch.device) -> Path:
    """Returns the GPU's file. Its name has all that a choice depends on, so none is ever stale."""
    triton = import_module("triton").__version__ if find_spec("triton") else "none"
    gpu = torch.cuda.get_device_name(device)
    name = f"{gpu}-torch-{torch.__version__}-triton-{triton}-{_kernels_hash()}"
    return folder() / (re.sub(r"[^\w.+]+", "-", name) + ".json")


def read(device: torch.device) -> dict[str, Any]:
    """Returns the choices by entry, or none if the file is missing or broken."""
    try:
        if not folder().exists():  # which spares most users the hashing
            return {}
        choices = json.loads(path_for(device).read_bytes())
    except (OSError, ValueError, RuntimeError):  # the last is for a user with no home
        return {}
    return choices if isinstance(choices, dict) else {}


def write(device: torch.device, choices: dict[str, Any]) -> None:
    """Replaces the file in one step, so no process reads half of it."""
    folder().mkdir(parents=True, exist_ok=True)
    lines = ",\n".join(f"  {json.dumps(x)}: {json.dumps(choices[x])}" for x in choices)
    with NamedTemporaryFile("w", dir=folder(), suffix=".partial", delete=False) as file:
        file.write(f"{{\n{lines}\n}}\n")
    Path(file.name).replace(path_for(device))

"""Looks up which kernel an op runs on a GPU, and with which tile sizes.

An entry's name is that of an op or a Triton kernel, the bits of its values and, for attention, the
padded head width. Its value is the name of a kernel, or a list of tile sizes. It comes from what
`tune` saved for this GPU, or else from the table in `defaults/` for its architecture.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dp_kernels._core.layouts import clear_layout_caches
from dp_kernels.tuning import saved
from dp_kernels.tuning.candidates import Choice, candidates

FOLDER = Path(__file__).parent / "defaults"
INTERPRETER = 90  # the architecture whose tiles Triton's interpreter uses

_overrides: dict[str, Choice] = {}


def architecture_of(device: torch.device) -> int:
    if device.type != "cuda":
        return INTERPRETER
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


@cache
def defaults(architecture: int) -> dict[str, Choice]:
    """Returns the table for this compute capability, such as 89, or the nearest earlier one.

    A GPU that is older than all tables takes the first, for the ops that it can run.
    """
    known = [int(path.stem.removeprefix("sm_")) for path in FOLDER.glob("sm_*.json")]
    nearest = max((number for number in known if number <= architecture), default=min(known))
    return json.loads((FOLDER / f"sm_{nearest}.json").read_text())["entries"]


@cache
def _tuned(device: torch.device) -> dict[str, Choice]:
    table = defaults(architecture_of(device))
    return {
        entry: choice
        for entry, choice in saved.read(device).items()
        if entry in table and choice in candidates(entry, table[entry])
    }


def tuned_choices(device: torch.device | str = "cuda") -> dict[str, Choice]:
    """Returns what `tune` chose for this GPU, by entry. It is empty if `tune` has not run.

    What it chose with other versions of torch, Triton or our kernels does not count.
    """
    return dict(_tuned(torch.device(device)))


def save_choice(device: torch.device, entry: str, choice: Choice) -> None:
    """Keeps a choice for this GPU, and makes this process use it."""
    saved.write(device, saved.read(device) | {entry: choice})
    _tuned.cache_clear()
    clear_layout_caches()


@contextmanager
def overridden(choices: Mapping[str, Choice]) -> Iterator[None]:
    """Within this context, every thread's ops use these choices."""
    before = dict(_overrides)
    _overrides.update(choices)
    clear_layout_caches()
    try:
        yield
    finally:
        _overrides.clear()
        _overrides.update(before)
        clear_layout_caches()


def choice_of(entry: str, device: torch.device, tuned: bool = True) -> Any:
    """Returns an entry's value. Unless `tuned`, it ignores what `tune` chose."""
    if entry in _overrides:
        return _overrides[entry]
    # Tile sizes change the order of sums, so repeatable results cannot depend on a timing.
    may_be_tuned = device.type == "cuda" and not torch.are_deterministic_algorithms_enabled()
    if tuned and may_be_tuned and entry in _tuned(device):
        return _tuned(device)[entry]
    return defaults(architecture_of(device))[entry]


def entry_name(subject: str, dtype: torch.dtype, *more: int) -> str:
    return " ".join(map(str, (subject, f"{8 * dtype.itemsize}-bit", *more)))


def tile_sizes(kernel: str, like: Tensor, *more: int, tuned: bool = True) -> list[int]:
    """Returns a Triton kernel's tile sizes for the device and the dtype of `like`."""
    return choice_of(entry_name(kernel, like.dtype, *more), like.device, tuned)


def chosen_kernel(op: str, like: Tensor, *more: int) -> str:
    """Returns which of its kernels an op runs for the device and the dtype of `like`."""
    return choice_of(entry_name(op, like.dtype, *more), like.device)

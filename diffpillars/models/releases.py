"""Reads the checkpoints that a paper's own code saved, without running any code that they name."""

import re
import warnings
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from diffpillars.files import reading
from diffpillars.io.weights import to_preferred_layout
from diffpillars.models.base import Model

# A checkpoint may keep NumPy's scalars beside its tensors, as OpenPCDet's learning rates are.
_NUMPY = "numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar", "numpy.dtype"
_STATE_KEYS = "model_state", "model"  # under which the releases save their tensors
_ZIP_START = b"PK\x03\x04"
_UNREADABLE = "it is cut short, or is not a PyTorch checkpoint: download it again"


class _Discarded:
    """A stand-in for a NumPy object, which keeps nothing of it."""

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _require_intact(file: BinaryIO) -> None:
    """Checks a zip archive's CRCs, which torch ignores. Files from before torch 1.6 have none."""
    if file.read(len(_ZIP_START)) == _ZIP_START:
        try:
            with zipfile.ZipFile(file) as archive:
                # torch can be told to leave the sums out, and then writes zeros.
                has_sums = any(entry.CRC for entry in archive.infolist())
                damaged = archive.testzip() if has_sums else None
        except Exception as error:  # a damaged archive can fail in many ways
            raise ValueError(_UNREADABLE) from error
        if damaged:
            raise ValueError(f"it is corrupt: its part {damaged} fails its CRC: download it again")
    file.seek(0)


class Release:
    """A checkpoint's tensors, each of which an importer must take or declare to have no effect.

    Its methods raise ValueError, which names the tensor at fault as the file does.
    """

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self._left = {name: name for name in tensors}  # those not yet taken, to their stored names

    @classmethod
    def load(cls, path: Path) -> "Release":
        """Reads the tensors of a .pth file."""
        with reading(path, "checkpoint"), path.open("rb") as file:
            if path.suffix.lower() == ".safetensors":
                raise ValueError("it is no release's .pth file, and a weights file needs no import")
            _require_intact(file)
            try:
                with (
                    torch.serialization.safe_globals([(_Discarded, name) for name in _NUMPY]),
                    warnings.catch_warnings(action="ignore"),
                ):
                    content = torch.load(file, map_location="cpu", weights_only=True)
            except Exception as error:  # a damaged pickle can fail in any way
                named = re.search(r"GLOBAL (\w+(?:\.\w+)+) ", str(error))
                raise ValueError(
                    f"it holds a {named[1]}, and only tensors and numbers are read"
                    if named
                    else _UNREADABLE
                ) from error
            keys = [key for key in _STATE_KEYS if isinstance(content, dict) and key in content]
            state = content[keys[0]] if keys else content
            if not (
                isinstance(state, dict)
                and all(isinstance(k, str) and isinstance(t, Tensor) for k, t in state.items())
            ):
                raise ValueError("it has no tensors under `model_state` or `model`")
        return cls(state).without_in_names(r"^module\.")

    def without_in_names(self, pattern: str, instead: str = "") -> "Release":
        """Lets the tensors be asked for without this part of their names, or with another."""
        short: dict[str, str] = {}
        for name, own in self._left.items():
            other = short.setdefault(re.sub(pattern, instead, name), own)
            if other != own:
                raise ValueError(f"its tensors {other} and {own} are the same weight")
        self._left = short
        return self

    def take(self, name: str, *shape: int) -> Tensor:
        """The tensor of this name, which must have this shape and be finite."""
        if name not in self._left:
            raise ValueError(f"it has no tensor {name}")
        own = self._left.pop(name)
        tensor = self._tensors[own].detach()
        if tensor.shape != shape:
            raise ValueError(f"its tensor {own} has shape {[*tensor.shape]}, not {[*shape]}")
        if tensor.is_meta or tensor.layout != torch.strided or not tensor.is_floating_point():
            raise ValueError(f"its tensor {own} is not a dense tensor of floating-point numbers")
        if not tensor.isfinite().all():
            raise ValueError(f"its tensor {own} is not finite")
        if name.endswith("running_var") and (tensor < 0).any():
            raise ValueError(f"its tensor {own} holds a negative variance")
        return tensor

    def discard(self, pattern: str) -> None:
        """Declares that the tensors whose names start with this pattern have no effect."""
        self._left = {name: own for name, own in self._left.items() if not re.match(pattern, name)}

    def fill(self, model: Model[Any], source: Callable[[str, torch.Size], Tensor]) -> Model[Any]:
        """Gives a model on the meta device ``source(name, shape)`` for each of its tensors."""
        self.discard(r".*\.num_batches_tracked$")
        state = {}
        for name, own in model.state_dict().items():
            if own.is_floating_point():
                state[name] = source(name, own.shape).to(own.dtype, copy=True)
            else:
                state[name] = torch.zeros_like(own, device="cpu")
        if spare := list(self._left.values()):
            raise ValueError(f"the model has no place for its tensor {spare[0]}")
        model.load_state_dict(state, assign=True)
        return to_preferred_layout(model).eval()


def refuse_sampling(sampling: str | None) -> None:
    """Raises if the option `sampling` is given for a release that samples no frustum."""
    if sampling is not None:
        raise ValueError("--sampling is for CaDDN")


def translated(name: str, rules: Sequence[tuple[str, Any]]) -> str:
    """The name after the first of the (pattern, replacement) rules that matches its start."""
    for pattern, replacement in rules:
        if re.match(pattern, name):
            return re.sub(pattern, replacement, name, count=1)
    return name

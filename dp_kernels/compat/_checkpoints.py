"""Opens the checkpoints of mmcv and mmengine without running pickled code.

Beside tensors they hold NumPy's numbers and arrays, and mmengine's history of the logged values,
all of which `torch.load` refuses by default. Allowing their real constructors would also allow
`getattr`, and arrays of raw pointers. So the file is only given records that keep what they are
told, and the real objects are built afterwards, from numbers alone.
"""

import pickle
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np
import torch


class _Record:
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def built(self) -> Any:
        return None


class _Dtype(_Record):
    def built(self) -> np.dtype:
        dtype = np.dtype(str(self.arguments[0]))
        if dtype.kind not in "biufU":
            raise pickle.UnpicklingError(f"the checkpoint holds NumPy values of type {dtype}")
        return dtype.newbyteorder(self.state[1])


class _Scalar(_Record):
    def built(self) -> np.generic:
        dtype, data = self.arguments
        return np.frombuffer(data, dtype.built())[0]


class _Array(_Record):
    def built(self) -> np.ndarray:
        _, shape, dtype, is_by_columns, data = self.state
        values = np.frombuffer(data, dtype=dtype.built()).copy()
        return values.reshape(shape, order="F" if is_by_columns else "C")


class _History(_Record):
    def built(self) -> Any:
        values = _built(self.state["_log_history"])
        counts = _built(self.state["_count_history"])
        logging = import_module("mmengine.logging")
        return logging.HistoryBuffer(values, counts, self.state["max_length"])


def _no_bytes() -> bytes:
    return b""


_RECORDS: list[Any] = [
    (_Dtype, "numpy.dtype"),
    (_Record, "numpy.ndarray"),  # which is only named, as the type of an array
    (_Array, "numpy.core.multiarray._reconstruct"),
    (_Array, "numpy._core.multiarray._reconstruct"),
    (_Scalar, "numpy.core.multiarray.scalar"),
    (_Scalar, "numpy._core.multiarray.scalar"),
    (_no_bytes, "builtins.bytes"),  # the data of an empty array
    (_History, "mmengine.logging.history_buffer.HistoryBuffer"),
    (_Record, "builtins.getattr"),  # by which a history names its methods; a new one has them
]


def _built(value: Any) -> Any:
    """Replaces the records. Dictionaries change in place, so a state dict keeps its metadata."""
    if isinstance(value, _Record):
        return value.built()
    if isinstance(value, dict):
        items = _built(list(value.items()))
        value.clear()
        for key, item in items:
            value[key] = item
    elif type(value) in (list, tuple, set):
        return type(value)(map(_built, value))
    return value


def load_as_data(load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Returns `load(*args, **kwargs)`, for a function that reads a checkpoint with `torch.load`."""
    try:
        return load(*args, **kwargs)  # with whatever the program itself has allowed
    except pickle.UnpicklingError:
        pass
    with torch.serialization.safe_globals(_RECORDS):
        return _built(load(*args, **kwargs))

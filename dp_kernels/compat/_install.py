"""Puts the stand-ins and the mends into this process, and into the workers that it starts."""

import sys
from collections.abc import Callable, Iterable
from functools import partial
from multiprocessing import spawn
from typing import Any

from dp_kernels.compat._importer import Importer
from dp_kernels.compat._mends import MENDS
from dp_kernels.compat._stand_ins.module import is_stand_in
from dp_kernels.compat._stand_ins.table import functions_of

_IMPORTER = Importer()


def install(*, replace: bool = False, unused: Iterable[str] = ()) -> None:
    """Stands in for the compiled modules of mmcv, OpenPCDet and the projects that build on them.

    Call it before they are imported. It also mends what stops their old releases on a current
    torch, NumPy and Python. It lasts for this process and its `multiprocessing` workers, and
    changes no file. A function that we lack raises `NotImplementedError` when it is called.

    Args:
        replace: also stand in for a module that has been compiled here, which is otherwise used.
        unused: packages that the code imports but never calls, such as BEVFormer's "detectron2".
            If one is missing, it can still be imported, and its names raise when they are called.
    """
    if isinstance(unused, str):
        raise TypeError(f"install: unused must be a list of packages, such as [{unused!r}]")
    if replace:
        for name, module in list(sys.modules.items()):
            if functions_of(name) is not None and not is_stand_in(module):
                raise RuntimeError(f"install: cannot replace {name}, which is already imported")
    _IMPORTER.replaces |= replace
    _IMPORTER.unused.update(unused)
    if _IMPORTER in sys.meta_path:
        return
    sys.meta_path.insert(0, _IMPORTER)
    for name, mend in MENDS.items():
        if name in sys.modules:
            mend(sys.modules[name])
    spawn.get_preparation_data = partial(_with_install, spawn.get_preparation_data)


class _OnArrival:
    """A call that a spawned worker makes as it unpickles what its parent sends to prepare it."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self.call


def _with_install(get_preparation_data: Callable[[str], dict], name: str) -> dict:
    """Has a spawned worker call `install` before it imports the main script."""
    data = get_preparation_data(name)
    same_install = partial(install, replace=_IMPORTER.replaces, unused=_IMPORTER.unused)
    # The path comes first, since the worker may need it to find this package.
    set_path = _OnArrival(spawn.prepare, {"sys_path": data["sys_path"]})
    return data | {"dp_kernels": [set_path, _OnArrival(same_install)]}

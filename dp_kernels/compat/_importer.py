"""The import hook, which supplies the stand-ins and mends modules as they are imported."""

import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from dp_kernels.compat._mends import MENDS
from dp_kernels.compat._stand_ins.module import StandIn, Unused, is_stand_in
from dp_kernels.compat._stand_ins.table import (
    FLASH_MODULES,
    KITTI_OVERLAPS,
    ends_with,
    functions_of,
)


class Importer(MetaPathFinder):
    def __init__(self) -> None:
        self.replaces = False
        self.unused: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        functions = functions_of(name)
        is_unused = name.partition(".")[0] in self.unused
        if functions is None and not is_unused and name not in MENDS:
            return None
        real = self._real_spec(name, path)
        if name in MENDS and real is not None:
            real.loader = _Mending(real.loader, MENDS[name])
            return real
        if functions is not None:
            return self._stand_in_spec(name, functions, real)
        if is_unused and real is None and _may_be_made_up(name):
            return ModuleSpec(name, Unused(), is_package=True)
        return None

    def _real_spec(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path)):
                return spec
        return None

    def _stand_in_spec(
        self, name: str, functions: Mapping[str, Any], real: ModuleSpec | None
    ) -> ModuleSpec | None:
        is_built = real is not None and real.origin is not None  # a bare folder has no origin
        # KITTI's overlaps are never built: numba would compile them for CUDA on each import.
        if is_built and not self.replaces and not ends_with(name, KITTI_OVERLAPS):
            return None
        if name in FLASH_MODULES and not _may_be_made_up(name):
            return None
        return ModuleSpec(name, StandIn(functions), is_package=name == "flash_attn")


def _may_be_made_up(name: str) -> bool:
    """Whether a module is at the top level, or within a package that we made up."""
    parent = name.rpartition(".")[0]
    return not parent or is_stand_in(sys.modules.get(parent))


class _Mending(Loader):
    """Wraps a module's own loader, and mends the module once that has run it."""

    def __init__(self, loader: Any, mend: Callable[[Any], None]) -> None:
        self.loader = loader
        self.mend = mend

    def exec_module(self, module: Any) -> None:
        module.__loader__ = self.loader
        module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        self.mend(module)

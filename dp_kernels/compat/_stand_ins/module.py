"""Makes the modules that take the place of missing ones."""

import logging
from collections.abc import Callable, Mapping
from importlib.abc import Loader
from typing import Any, NoReturn

from dp_kernels.compat._stand_ins.table import FLASH_MODULES

LOG = logging.getLogger("dp_kernels.compat")


class StandIn(Loader):
    """Loads a module that has these functions, and in which any other raises when it is called.

    Every name must exist, because mmcv checks for about a hundred on import.
    """

    def __init__(self, functions: Mapping[str, Any]) -> None:
        self.functions = functions

    def exec_module(self, module: Any) -> None:
        def missing(name: str) -> Any:
            # A package's submodules are looked for only once it is found to lack their names.
            if name.startswith("__") or f"{module.__name__}.{name}" in FLASH_MODULES:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            return self.placeholder(module.__name__, name)

        vars(module).update(self.functions, __getattr__=missing)
        if self.functions:
            LOG.info("dp_kernels stands in for %s", module.__name__)

    def placeholder(self, module: str, name: str) -> Any:
        return _refusal(f"dp_kernels has no stand-in for {module}.{name}")


class Unused(StandIn):
    """Loads a package that is imported but never called. Its names can also be base classes."""

    def __init__(self) -> None:
        super().__init__({})

    def placeholder(self, module: str, name: str) -> Any:
        return _UnusedName.make(f"{module}.{name}")


class _UnusedName(type):
    """The type of a class that cannot be called, and whose attributes are more such classes."""

    @classmethod
    def make(cls, name: str) -> type:
        package = name.partition(".")[0]
        refuse = _refusal(f"{name} was called, but {package} was declared unused; install it")
        return cls(name, (), {"__new__": refuse})

    def __getattr__(cls, name: str) -> type:
        if name.startswith("_"):
            raise AttributeError(name)
        return _UnusedName.make(f"{cls.__name__}.{name}")


def _refusal(message: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(message)

    return refuse


def is_stand_in(module: object) -> bool:
    return isinstance(getattr(module, "__loader__", None), StandIn)

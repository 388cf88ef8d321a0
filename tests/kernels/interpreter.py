"""Removes repeated bookkeeping from Triton's interpreter, which takes most of its time.

None of this changes what a kernel computes, or which of the interpreter's errors it can raise.
"""

from dataclasses import replace

from triton.language import core
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter


def _memoised(function, key):
    results = {}

    def lookup(*args):
        if (name := key(*args)) not in results:
            results[name] = function(*args)
        return results[name]

    return lookup


def _tensor_attributes(kind, plain=core.tensor.__init__):
    tensor = object.__new__(core.tensor)
    plain(tensor, None, kind)
    return vars(tensor)


# These depend only on types, and a type's name spells out its shape and its elements.
_attributes = _memoised(_tensor_attributes, lambda kind: kind.name)
_numpy_dtype = _memoised(interpreter._get_np_dtype, lambda kind: kind.name)
_with_element_type = _memoised(core.block_type.with_element_ty, lambda a, b: (a.name, b.name))
_ir_type = _memoised(core.block_type.to_ir, lambda kind, builder: (kind.name, builder))
_shape = _memoised(lambda kind: kind.is_block() and list(kind.shape), lambda kind: kind.name)


def _init_tensor(self, handle, type):
    self.__dict__.update(_attributes(type), handle=handle)


def _broadcast(self, a, b, plain=TritonSemantic.broadcast_impl_value):
    return (a, b) if _shape(a.type) == _shape(b.type) else plain(self, a, b)


def _cast(self, value, kind, *rounding, plain=TritonSemantic.cast, **options):
    is_same_type = value.dtype is kind and not any((*rounding, *options.values()))
    return value if is_same_type else plain(self, value, kind, *rounding, **options)


def speed_up(monkeypatch):
    """Patches the interpreter. Returns a list to which each launch appends its kernel's name."""
    function, builder = interpreter.InterpretedFunction, interpreter.interpreter_builder
    launched, prepared_modules = [], set()

    def launch(self, *args, plain=function.run, **options):
        launched.append(self.fn.__name__)
        prepared_modules.clear()
        return plain(self, *args, **options)

    # Every call of a device function patches the language anew. Once a launch is enough.
    def call(self, *args, patching=function.__call__, **options):
        if self.fn.__module__ in prepared_modules:
            return self.rewrite()(*args, **options)
        prepared_modules.add(self.fn.__module__)
        return patching(self, *args, **options)

    monkeypatch.setattr(function, "run", launch)
    monkeypatch.setattr(function, "__call__", call)
    # Every integer operation is tested for overflow, but outside debug mode the answer is ignored.
    unchecked = replace(builder.options, sanitize_overflow=builder.options.debug)
    monkeypatch.setattr(builder, "options", unchecked)
    monkeypatch.setattr(interpreter, "_get_np_dtype", _numpy_dtype)
    monkeypatch.setattr(core.block_type, "with_element_ty", _with_element_type)
    monkeypatch.setattr(core.tensor, "__init__", _init_tensor)
    monkeypatch.setattr(TritonSemantic, "broadcast_impl_value", _broadcast)
    monkeypatch.setattr(TritonSemantic, "cast", _cast)
    monkeypatch.setattr(core.block_type, "to_ir", _ir_type)
    return launched

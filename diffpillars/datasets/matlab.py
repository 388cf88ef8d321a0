"""Reads a variable of a MAT-file as plain arrays, so that nothing in the file is ever run.

SciPy trusts the types and sizes that a file states, and a damaged one can crash the process or
exhaust its memory. So the file's structure is checked first.
"""

import io
import math
import struct
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

HEADER_BYTES = 128
BYTE_ORDERS = {b"\0\1IM": "<", b"\1\0MI": ">"}  # by the last four bytes of the header
MAX_BYTES = 2**30
# The format's codes for the type of a data element, and for the class of an array.
MATRIX = 14
COMPRESSED = 15
NUMBERS_AND_TEXT = {*range(1, 8), 9, 12, 13, 16, 17, 18}
CELL = 1
STRUCT = 2
PLAIN_CLASSES = {4, *range(6, 16)}
COMPLEX_FLAG = 0x800
DAMAGED = "it is damaged or cut short"


def read_variable(path: Path, name: str) -> Any:
    """The variable, with a dictionary for a struct and no axis of size 1. Call it in `reading`."""
    from scipy.io.matlab import MatReadError, loadmat  # slow to import

    data = path.read_bytes()
    order = BYTE_ORDERS.get(data[HEADER_BYTES - 4 : HEADER_BYTES])
    if order is None:
        raise ValueError("it is not a MAT-file of the formats that MATLAB's -v6 and -v7 write")
    try:
        for kind, body in _elements(memoryview(data)[HEADER_BYTES:], order):
            if kind == COMPRESSED:
                for inner_kind, inner_body in _inflated(body, order):
                    _check_array(inner_kind, inner_body, order)
            else:
                _check_array(kind, body, order)
        with warnings.catch_warnings(action="ignore"):
            variables = loadmat(io.BytesIO(data), variable_names=[name], simplify_cells=True)
    except (
        MatReadError,
        struct.error,
        zlib.error,
        TypeError,
        LookupError,
        ArithmeticError,
    ) as error:
        raise ValueError(f"{DAMAGED} ({error})") from error
    if name not in variables:
        raise ValueError(f"it has no variable `{name}`")
    return variables[name]


def _elements(data: memoryview, order: str) -> Iterator[tuple[int, memoryview]]:
    """The type and the bytes of each data element in turn."""
    while data:
        kind, size = struct.unpack_from(order + "II", data)
        start = 8
        padding = 0 if kind == COMPRESSED else -size % 8
        end = start + size + padding
        if kind >> 16:  # a small element, which shares eight bytes with its tag
            size, kind = divmod(kind, 1 << 16)
            start = 4
            end = 8
        if start + size > min(end, len(data)):
            raise ValueError(DAMAGED)
        yield kind, data[start : start + size]
        data = data[end:]


def _inflated(data: memoryview, order: str) -> Iterator[tuple[int, memoryview]]:
    stream = zlib.decompressobj()
    plain = stream.decompress(data, MAX_BYTES)
    if not stream.eof:
        raise ValueError(f"{DAMAGED}, or holds a variable of over {MAX_BYTES:,} bytes")
    return _elements(memoryview(plain), order)


def _check_array(kind: int, data: memoryview, order: str) -> None:
    """Raises unless this is an array of numbers, text, cells or structs, with all of its parts."""
    if kind == MATRIX and not data:
        return  # an empty array
    parts = list(_elements(data, order))
    if kind != MATRIX or len(parts) < 3:
        raise ValueError(DAMAGED)
    (_, flags), (_, shape), _, *contents = parts
    flag, _ = struct.unpack(order + "II", flags)  # SciPy reads 8 bytes, whatever size is stated
    sides = struct.unpack(f"{order}{len(shape) // 4}I", shape)
    count = math.prod(sides)
    if len(sides) < 2 or count > len(data):  # SciPy allocates the entries before it reads any
        raise ValueError(DAMAGED)

    array_class = flag & 0xFF
    if array_class in PLAIN_CLASSES:
        # SciPy crashes on values of an unknown type, also when it runs on into the next array.
        expected = 2 if flag & COMPLEX_FLAG else 1
        if len(contents) != expected or any(each not in NUMBERS_AND_TEXT for each, _ in contents):
            raise ValueError(DAMAGED)
        return
    if array_class == STRUCT:
        (_, name_length), (_, names), *contents = contents
        count *= len(names) // struct.unpack(order + "I", name_length)[0]
    elif array_class != CELL:
        raise ValueError("it holds an object, a function or a sparse array, which is never loaded")
    if len(contents) != count:
        raise ValueError(DAMAGED)
    for inner_kind, inner_body in contents:
        _check_array(inner_kind, inner_body, order)

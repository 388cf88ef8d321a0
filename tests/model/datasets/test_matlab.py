"""Small MAT-files on which SciPy alone crashes, or allocates gigabytes, are refused."""

import struct
import zlib

import pytest

from diffpillars.datasets import matlab

HEADER = b"MATLAB 5.0 MAT-file".ljust(124) + b"\0\1IM"
CELL = 1
STRUCT = 2
TEXT = 4
SPARSE = 5
DOUBLE = 6
COMPLEX = 0x800


def element(kind, body):
    return struct.pack("<II", kind, len(body)) + body + bytes(-len(body) % 8)


def array(flags, shape, *contents):
    start = element(6, struct.pack("<II", flags, 0))
    start += element(5, struct.pack(f"<{len(shape)}I", *shape)) + element(1, b"x")
    return element(14, start + b"".join(contents))


def compressed(data):
    body = zlib.compress(data)
    return struct.pack("<II", 15, len(body)) + body


ONE = element(9, struct.pack("<d", 1))
NUMBER = array(DOUBLE, (1, 1), ONE)
UNKNOWN_TYPE = array(DOUBLE, (1, 1), element(200, bytes(8)))
ONE_FIELD = element(5, struct.pack("<I", 2)), element(1, b"a\0")

CRASHES = {
    "unknown type": UNKNOWN_TYPE,
    "unknown type in a cell": array(CELL, (1, 1), UNKNOWN_TYPE),
    "unknown type in a struct": array(STRUCT, (1, 1), *ONE_FIELD, UNKNOWN_TYPE),
    "unknown type, compressed": compressed(UNKNOWN_TYPE),
    "no imaginary part": array(CELL, (1, 2), array(DOUBLE | COMPLEX, (1, 1), ONE), NUMBER),
    "text without a shape": array(TEXT, (), element(16, b"a")),
    "damaged sparse array": array(SPARSE, (1, 1), element(200, bytes(8))),
}
GIGABYTES = {
    "huge cell": array(CELL, (1, 2**29), NUMBER),
    "huge struct": array(STRUCT, (1, 2**29), *ONE_FIELD, NUMBER),
    "huge empty text": array(TEXT, (1, 2**30), element(16, b"")),
}


def read(tmp_path, content):
    path = tmp_path / "a.mat"
    path.write_bytes(HEADER + content)
    return matlab.read_variable(path, "x")


def test_whole_files_are_read(tmp_path):
    assert read(tmp_path, NUMBER) == 1
    assert read(tmp_path, compressed(array(STRUCT, (1, 1), *ONE_FIELD, NUMBER))) == {"a": 1}


@pytest.mark.parametrize("name", [*CRASHES, *GIGABYTES])
def test_a_harmful_file_never_reaches_scipy(tmp_path, monkeypatch, name):
    monkeypatch.setattr("scipy.io.matlab.loadmat", lambda *_, **__: pytest.fail("it was loaded"))
    with pytest.raises(ValueError, match=r"damaged|never loaded"):
        read(tmp_path, (CRASHES | GIGABYTES)[name])


def test_a_small_file_is_not_inflated_beyond_the_limit(tmp_path, monkeypatch):
    content = compressed(array(DOUBLE, (1, 2**17), element(9, bytes(2**20))))
    assert len(content) < 2000 and len(read(tmp_path, content)) == 2**17
    monkeypatch.setattr(matlab, "MAX_BYTES", 2**19)
    with pytest.raises(ValueError, match="over 524,288 bytes"):
        read(tmp_path, content)

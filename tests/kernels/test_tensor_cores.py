"""The emulator's matrix instructions, against the register layouts that NVIDIA publishes.

The shapes and strides are those of CuTe's traits in CUTLASS 4.2, in `mma_traits_sm80.hpp` and
`copy_traits_sm75.hpp`. A layout maps a lane and one of its values to an index into the operand.
"""

import ctypes

import numpy as np
import pytest

from tests.kernels import emulator

MMA, MMA_OF_8, LOAD_MATRICES, LOAD_TRANSPOSED, TRANSPOSE = range(5)
REGISTERS = np.dtype([("a", np.float16, 8), ("b", np.float16, 8), ("sums", np.float32, 4)])


def layout(shape, strides):
    """Returns the indices ``[lane, value]``. The first axes, which vary fastest, are the lane's."""
    coordinates = np.unravel_index(np.arange(np.prod(shape)), shape, order="F")
    return np.dot(strides, coordinates).reshape((32, -1), order="F")


# Into column-major matrices: A is M x K, B is N x K and C is M x N.
A_16_BY_16 = layout((4, 8, 2, 2, 2), (32, 1, 16, 8, 128))
B_8_BY_16 = layout((4, 8, 2, 2), (16, 1, 8, 64))
ROWS_16_BY_8 = layout((4, 8, 2, 2), (32, 1, 16, 8))
ROWS_8_BY_8 = layout((4, 8, 2), (16, 1, 8))
# Into the bits of the 32 rows that the lanes name. Every 16th bit starts a value.
LOADED = layout((32, 32, 4), (32, 1, 1024))[:, ::16] // 16
LOADED_TRANSPOSED = layout((4, 8, 16, 2, 4), (256, 16, 1, 128, 1024))[:, ::16] // 16


def run(instruction, **given):
    lanes = np.zeros(32, REGISTERS)
    for name, values in given.items():
        lanes[name][:, : values.shape[1]] = values
    ctypes.CDLL(emulator.load()).run_on_warp(instruction, ctypes.c_void_p(lanes.ctypes.data))
    return lanes


def spread(matrix, indices):
    return matrix.flatten(order="F")[indices]


def integers(*shape):
    return np.random.default_rng(shape).integers(-30, 30, shape)


@pytest.mark.parametrize(
    ("instruction", "depth", "a_layout", "b_layout"),
    [(MMA, 16, A_16_BY_16, B_8_BY_16), (MMA_OF_8, 8, ROWS_16_BY_8, ROWS_8_BY_8)],
    ids=["m16n8k16", "m16n8k8"],
)
def test_mma(instruction, depth, a_layout, b_layout):
    a = integers(16, depth)
    b = integers(8, depth)
    c = integers(8, 16).T
    lanes = run(
        instruction, a=spread(a, a_layout), b=spread(b, b_layout), sums=spread(c, ROWS_16_BY_8)
    )
    assert np.array_equal(lanes["sums"], spread(a @ b.T + c, ROWS_16_BY_8))


@pytest.mark.parametrize(
    ("instruction", "indices"),
    [(LOAD_MATRICES, LOADED), (LOAD_TRANSPOSED, LOADED_TRANSPOSED)],
    ids=["plain", "transposed"],
)
def test_ldmatrix(instruction, indices):
    assert np.array_equal(run(instruction, a=np.arange(256).reshape(32, 8))["a"], indices)


def test_movmatrix():
    matrix = np.arange(64).reshape(8, 8)
    lanes = run(TRANSPOSE, a=spread(matrix, ROWS_8_BY_8))
    assert np.array_equal(lanes["a"][:, :2], spread(matrix.T, ROWS_8_BY_8))

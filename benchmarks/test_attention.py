"""The rival is scaled_dot_product_attention, on the back end that torch picks."""

import pytest
import torch
from torch.nn import functional as F

import dp_kernels
from benchmarks.workloads import DEVICE, DTYPE, TOLERANCE, both_directions

GPU_ONLY = [
    (16, 4, 4096, 32),
    (16, 4, 16384, 32),
    (4096, 4, 256, 32),
    (16, 8, 1024, 64),
    (16, 4, 4096, 64),
]
WORKLOADS = [((16, 4, 1024, 32), None), ((4, 8, 1000, 32), [1000, 700, 350, 12])]
WORKLOADS += [pytest.param(shape, None, marks=pytest.mark.gpu) for shape in GPU_ONLY]


@both_directions
@pytest.mark.parametrize(("shape", "lengths"), WORKLOADS, ids=str)
def test_attention(shape, lengths, backward, race):
    lengths = torch.tensor(lengths, device=DEVICE) if lengths else None
    mask = None
    if lengths is not None:
        mask = (torch.arange(shape[2], device=DEVICE) < lengths[:, None])[:, None, None]
    race(
        f"attention {shape}" + ("" if mask is None else " ragged"),
        lambda q, k, v: dp_kernels.attention(q, k, v, key_lengths=lengths),
        {"SDPA": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, mask)},
        [torch.randn(shape, dtype=DTYPE, device=DEVICE) for _ in range(3)],
        backward=backward,
        tolerance=TOLERANCE,
    )

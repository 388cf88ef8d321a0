"""The rivals are scaled_dot_product_attention's fused back ends."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import dp_kernels
from benchmarks.stock import window_attention
from benchmarks.workloads import DEVICE, DTYPE, ON_GPU, TOLERANCE, both_directions
from tests import null_gpu

BACKENDS = {"flash": SDPBackend.FLASH_ATTENTION}
if ON_GPU:
    BACKENDS["efficient"] = SDPBackend.EFFICIENT_ATTENTION
if ON_GPU and not null_gpu.IS_ACTIVE:  # whose cuDNN has no attention
    BACKENDS["cuDNN"] = SDPBackend.CUDNN_ATTENTION
GPU_ONLY = [
    (16, 4, 4096, 32),
    (16, 4, 16384, 32),
    (4096, 4, 256, 32),
    (16, 8, 1024, 64),
    (16, 4, 4096, 64),
]
WORKLOADS = [((16, 4, 1024, 32), None), ((4, 8, 1000, 32), [1000, 700, 350, 12])]
WORKLOADS += [pytest.param(shape, None, marks=pytest.mark.gpu) for shape in GPU_ONLY]


def on_each_backend(function, inputs):
    """`function` by back end, or None for one that cannot take these inputs."""

    def on(backend, *given):
        with sdpa_kernel(backend):
            return function(*given)

    def if_able(rival):
        try:
            rival(*(t.detach().requires_grad_() for t in inputs)).sum().backward()
        except RuntimeError:
            return None
        return rival

    return {f"SDPA {name}": if_able(partial(on, backend)) for name, backend in BACKENDS.items()}


def products(scores, width, backward):
    return DTYPE, (7 if backward else 2) * 2 * scores * width


@pytest.mark.headline
@both_directions
@pytest.mark.parametrize(("shape", "lengths"), WORKLOADS, ids=str)
def test_attention(shape, lengths, backward, race):
    batch, heads, tokens, width = shape
    keys, mask = sum(lengths or [tokens] * batch), None
    if lengths:
        lengths = torch.tensor(lengths, device=DEVICE)
        mask = (torch.arange(tokens, device=DEVICE) < lengths[:, None])[:, None, None]
    inputs = [torch.randn(shape, dtype=DTYPE, device=DEVICE) for _ in range(3)]
    race(
        f"attention {shape}" + ("" if mask is None else " ragged"),
        partial(dp_kernels.attention, key_lengths=lengths),
        on_each_backend(partial(F.scaled_dot_product_attention, attn_mask=mask), inputs),
        inputs,
        backward=backward,
        tolerance=TOLERANCE,
        products=products(heads * tokens * keys, width, backward),
    )


@both_directions
def test_window_attention(backward, race):
    batch, heads, width, side, window = 16 if ON_GPU else 1, 4, 32, 256, 16
    qkv = torch.randn(batch, side, side, 3 * heads * width, dtype=DTYPE, device=DEVICE)
    inputs = [qkv.movedim(-1, 1)]
    race(
        f"window_attention {batch} × {side}², in 16²",
        partial(dp_kernels.window_attention, heads=heads, window=window),
        on_each_backend(partial(window_attention, heads=heads, window=window), inputs),
        inputs,
        backward=backward,
        tolerance=TOLERANCE,
        products=products(batch * heads * side**2 * window**2, width, backward),
    )

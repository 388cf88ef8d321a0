"""Inputs and comparisons that the kernel tests share."""

import cmath
import os
from functools import partial

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import dp_kernels
from dp_kernels.tuning import tables
from tests import null_gpu

GRID = dp_kernels.VoxelGrid((-4, -3, 0), (4, 3, 1.6), (11, 7, 3))
BINS = dp_kernels.DepthBins(5, 15, 6)


def choosing(kernel, plain_attention="ours"):
    """A context in which every op that has several GPU kernels runs this one."""
    entries = [entry for entry, choice in tables.defaults(90).items() if isinstance(choice, str)]
    return tables.overridden({x: plain_attention if "plain" in x else kernel for x in entries})


def random_boxes(*shape, spread=1.0):
    """Float64 boxes whose values float32 holds exactly."""
    parts = torch.randn(*shape, 3) * spread, torch.rand(*shape, 3) * 2 + 0.5, torch.randn(*shape, 1)
    return torch.cat(parts, dim=-1).double()


def footprint(x, y, z, dx, dy, dz, yaw):
    """A box seen from above, as a Shapely polygon."""
    shapely = pytest.importorskip("shapely")
    ring = [complex(i * dx, j * dy) / 2 for i, j in ((1, 1), (-1, 1), (-1, -1), (1, -1))]
    corners = [complex(x, y) + corner * cmath.exp(1j * yaw) for corner in ring]
    return shapely.Polygon([(corner.real, corner.imag) for corner in corners])


def greedy_nms(suppresses, scores):
    """The indices that the plain greedy loop keeps, given whether each box would suppress each."""
    kept, rows, suppressed = [], suppresses.numpy(), np.zeros(len(scores), dtype=bool)
    for i, _ in sorted(enumerate(scores.tolist()), key=lambda pair: -pair[1]):
        if not suppressed[i]:
            kept.append(i)
            suppressed |= rows[i]
    return kept


def with_gradients(function, inputs, dtype, device="cpu"):
    """The result and each input's gradient under a fixed weighting, as float64 on the CPU."""
    leaves = [t.detach().to(device, dtype).requires_grad_() for t in inputs]
    out = function(*leaves)
    weighting = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    grads = torch.autograd.grad(out, leaves, weighting.to(out))
    return [t.detach().double().cpu() for t in (out, *grads)]


def assert_as_accurate_as(function, rival, inputs, device, dtype):
    """In values and gradients, strays from float64 at most twice as far as PyTorch's `rival`."""
    inputs = [t.to(dtype) for t in inputs]
    ours = with_gradients(function, inputs, dtype, device)
    mode = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(False)  # on CUDA, grid_sample's backward would refuse
    plain, exact = (with_gradients(rival, inputs, x, device) for x in (dtype, torch.float64))
    torch.use_deterministic_algorithms(mode)
    for got, want, theirs in zip(ours, exact, plain, strict=True):
        assert (got - want).norm() <= 2 * (theirs - want).norm()


def assert_matches_reference(call, inputs, device="cpu", dtype=torch.float32):
    """Compares call(dp_kernels, ...) with call(reference, ...) in float64, gradients included.

    In half precision the op may stray twice as far as the reference does in that precision.
    """
    function, plain = partial(call, dp_kernels), partial(call, dp_kernels.reference)
    if dtype.itemsize == 2:
        assert_as_accurate_as(function, plain, inputs, device, dtype)
        return
    inputs = [t.to(dtype) for t in inputs]
    ours = with_gradients(function, inputs, dtype, device)
    exact = with_gradients(plain, inputs, torch.float64)
    for got, want in zip(ours, exact, strict=True):
        scale = float(want.abs().max()) if want.numel() else 0
        tolerance = 1e-11 if dtype == torch.float64 else 1e-5
        assert_close(got, want, rtol=0, atol=tolerance * max(scale, 1))


def require_memory(device, gibibytes):
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if (
        torch.cuda.mem_get_info()[1] if device == "cuda" and not null_gpu.IS_ACTIVE else host
    ) < gibibytes * 2**30:
        pytest.skip(f"needs {gibibytes} GiB")


def skip_interpreted_bfloat16(request, dtype):
    if dtype == torch.bfloat16 and request.node.callspec.params["backend"] == "interpreter":
        pytest.skip("Triton's interpreter has no bfloat16 arithmetic")

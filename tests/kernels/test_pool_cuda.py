"""The second CUDA kernel of `bev_pool`, in the emulator and on a GPU."""

import pytest
import torch
from torch.testing import assert_close

import dp_kernels
from dp_kernels import reference
from dp_kernels.cuda import availability
from dp_kernels.dispatch import CudaKernel
from dp_kernels.tuning.tables import overridden
from tests.kernels import emulator
from tests.kernels.helpers import GRID, assert_matches_reference
from tests.kernels.test_pool import CASES, problem

OWN = {
    "three units of channels": {"channels": 80},
    "several slabs and blocks of depths": {"batch": 1, "depths": 37, "size": (35, 6)},
}


@pytest.fixture(params=["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def slabs(request, monkeypatch):
    """A device on which the test must run that kernel."""
    planned = []

    def launcher(name, plain=availability.launcher):
        planned.append(name)
        if request.param == "cuda":
            return plain(name)
        return lambda *args: emulator.call(f"_cuda_{name}", *args)

    def plan(kernel, *args, plain=CudaKernel.plan):
        return kernel.plan_cuda(*args) or plain(kernel, *args)

    monkeypatch.setattr(availability, "launcher", launcher)
    if request.param == "emulator":
        emulator.load()
        monkeypatch.setattr(CudaKernel, "plan", plan)
    with overridden({"bev_pool 16-bit": "slabs", "bev_pool 32-bit": "slabs"}):
        yield "cpu" if request.param == "emulator" else "cuda"
    assert planned


@pytest.mark.parametrize("case", CASES | OWN)
def test_values_and_gradients(case, slabs):
    assert_matches_reference(*problem(**(CASES | OWN)[case]), slabs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_is_rounded_once(dtype, slabs):
    call, inputs = problem(channels=40)
    features, depth = (t.to(slabs, dtype) for t in inputs)
    got = call(dp_kernels, features, depth.mT.contiguous().mT)
    want = call(reference, features.double(), depth.double())
    assert_close(got.double(), want, rtol=torch.finfo(dtype).eps / 2, atol=1e-5)


def test_a_point_outside_the_grid_may_hold_anything(slabs):
    cells = torch.randint(0, 9, (1, 1, 6, 7, 5), dtype=torch.int32, device=slabs)
    features = torch.randn(1, 1, 8, 7, 5, device=slabs)
    depth = torch.rand(cells.shape, device=slabs)
    cells[:, :, :, 3, 2] = -1
    cells[:, :, 1] = 2**31 - 1
    want = reference.bev_pool(features, depth, cells, GRID)
    features[:, :, :, 3, 2] = float("nan")
    depth[:, :, 1] = float("inf")
    assert_close(dp_kernels.bev_pool(features, depth, cells, GRID), want)

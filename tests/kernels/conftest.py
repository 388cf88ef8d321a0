import os
from importlib import import_module

import numpy as np
import pytest
import torch
from packaging.version import Version

from dp_kernels.cpu.isa import Isa, set_limit
from dp_kernels.dispatch import TritonKernel
from dp_kernels.layouts import clear_layout_caches
from dp_kernels.triton import tile_tables
from tests.kernels import emulator
from tests.kernels.isa import skip_without


@pytest.fixture(scope="session")
def emulated():
    """Within this context, CPU tensors go to the CUDA kernels."""
    emulator.load()
    return emulator.Emulated()


@pytest.fixture(params=["cpu", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request):
    """A device for the ops that use CUDA. "emulator" runs their GPU kernels on the CPU."""
    if request.param != "emulator":
        yield request.param
        return
    with request.getfixturevalue("emulated"):
        yield "cpu"


@pytest.fixture(params=["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    """A device for the ops that use Triton. "interpreter" runs their GPU kernels on the CPU."""
    if request.param != "interpreter":
        return request.param
    request.getfixturevalue("interpreter")
    return "cpu"


@pytest.fixture(params=list(Isa), ids=lambda isa: isa.name.lower())
def isa(request):
    """Limits the CPU's SIMD kernels to each instruction set in turn."""
    skip_without(request.param)
    set_limit(request.param)
    yield request.param
    set_limit()


@pytest.fixture(params=[False, True], ids=["default", "deterministic"])
def either_mode(request):
    torch.use_deterministic_algorithms(request.param)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=[[], [8, 8, 64, 4, 1, 255]], ids=["by voxels", "by windows"])
def either_backward(request, backend, monkeypatch):
    """Each of the lift's two atomic backward kernels for 16 bits, whichever the table chooses."""
    if request.node.callspec.params["backend"] == "cpu" and request.param:
        pytest.skip("the CPU has one backward")
    tiles = tile_tables.table(tile_tables.architecture_of(torch.device(backend)))
    monkeypatch.setitem(tiles, "window_bwd 16-bit", request.param)


@pytest.fixture
def interpreter(monkeypatch):
    """Sends CPU tensors to every op's Triton kernel. It is the list of the kernels launched."""
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("the compiled kernels run instead")
    triton = pytest.importorskip("triton")
    if Version(triton.__version__) < Version("3.7") and Version(np.__version__) >= Version("2.4"):
        pytest.skip("this Triton's interpreter cannot run loops under NumPy 2.4")
    launched = import_module("tests.kernels.interpreter").speed_up(monkeypatch)
    monkeypatch.setattr(TritonKernel, "plan", TritonKernel.plan_triton)
    clear_layout_caches()
    return launched

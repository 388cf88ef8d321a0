import os
from functools import partial
from importlib import import_module

import numpy as np
import pytest
import torch
from packaging.version import Version

from dp_kernels._core.layouts import clear_layout_caches
from dp_kernels.cpu.isa import Isa, set_limit
from dp_kernels.cuda import availability
from dp_kernels.dispatch import TritonKernel
from tests.kernels import emulator
from tests.kernels.helpers import choosing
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


@pytest.fixture(params=["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def tensor_cores(request, monkeypatch):
    """A device on which the CUDA kernels of `dp_kernels.cuda` run, and Triton's may not."""
    device = "cpu" if request.param == "emulator" else "cuda"
    monkeypatch.setattr(TritonKernel, "plan_triton", lambda *_: pytest.fail("Triton would run"))
    if request.param == "emulator":
        request.getfixturevalue("emulated")
        monkeypatch.setattr(availability, "is_available", lambda like: True)
        monkeypatch.setattr(
            availability, "launcher", lambda x: partial(emulator.call, f"_cuda_{x}")
        )
        monkeypatch.setattr(
            TritonKernel, "plan", lambda self, *x: self.plan_cuda(*x) or self.plan_triton(*x)
        )
    with choosing("cuda"):
        yield device


@pytest.fixture
def only_triton():
    """Keeps a GPU from running another kernel in place of Triton's."""
    with choosing("triton"):
        yield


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

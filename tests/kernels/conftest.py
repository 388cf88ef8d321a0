from importlib import import_module

import pytest
import torch


@pytest.fixture(params=["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request, monkeypatch):
    """A device for the ops that use Triton. "interpreter" runs their GPU kernels on the CPU."""
    if request.param != "interpreter":
        return request.param
    if torch.cuda.is_available():
        pytest.skip("the compiled kernels run instead")
    pytest.importorskip("triton")
    for family in ("lift", "attend"):
        cpu, gpu = (import_module(f"dp_kernels.{kind}.{family}") for kind in ("cpu", "triton"))
        for name in vars(cpu):
            if name.startswith(("frustum_", "bev_", "attention")):
                monkeypatch.setattr(cpu, name, getattr(gpu, name))
    return "cpu"

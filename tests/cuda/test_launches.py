"""A repeated Triton launch goes straight to its variant, or else takes Triton's ordinary way."""

import warnings

import pytest
import torch

import dp_kernels
from tests.kernels.private_names import CHANGES, take_away

pytestmark = pytest.mark.gpu

OPS = "attention", "group_norm_silu"


@pytest.fixture
def ordinary_launches(monkeypatch):
    """The names of the kernels that Triton itself is asked to launch."""
    from triton import JITFunction

    names = []

    def run(kernel, *args, plain=JITFunction.run, **options):
        if not options["warmup"]:
            names.append(kernel.__name__)
        return plain(kernel, *args, **options)

    monkeypatch.setattr(JITFunction, "run", run)
    return names


def check_values_and_gradients():
    """This calls each op twice with one layout."""
    for check in dp_kernels.check_ops("cuda", OPS):
        assert check.status == "ok", check


def assert_falls_back(ordinary_launches):
    with pytest.warns(RuntimeWarning, match="does not know this version"):
        check_values_and_gradients()
    launches = len(ordinary_launches)
    check_values_and_gradients()
    assert len(ordinary_launches) == 2 * launches > 0


def test_this_triton_needs_no_fallback(ordinary_launches):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "dp_kernels")
        check_values_and_gradients()
    launches = len(ordinary_launches)
    check_values_and_gradients()
    assert len(ordinary_launches) == launches > 0


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["_cuda_getDevice", "_cuda_getCurrentRawStream"])
def test_without_a_name_of_torch(name, change, ordinary_launches, monkeypatch):
    take_away(monkeypatch, torch._C, name, change)
    assert_falls_back(ordinary_launches)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["run", "function", "packed_metadata"])
def test_without_a_name_of_triton(name, change, ordinary_launches, monkeypatch):
    from triton.compiler import CompiledKernel

    take_away(monkeypatch, CompiledKernel, name, change)
    assert_falls_back(ordinary_launches)

"""Every op's GPU kernel against its reference, in Triton's interpreter or the CUDA emulator."""

import pytest
import torch
from torch.testing import assert_close

import dp_kernels
from dp_kernels._core.examples import Examples
from dp_kernels._core.native import CUDA, TRITON
from dp_kernels.ops import OPS
from tests.kernels.calls import example, registered_calls


def served_by(backend):
    return pytest.mark.parametrize("op", [name for name in OPS if OPS[name].kernel.gpu is backend])


@served_by(TRITON)
def test_the_triton_kernels_run_in_the_interpreter_and_are_right(op, interpreter, monkeypatch):
    monkeypatch.setattr(Examples, "sizes", lambda self, small, large: small)
    check = next(dp_kernels.check_ops("cpu", [op]))  # the interpreter lacks the second's bfloat16
    assert check.status == "ok" and check.error < 1e-5, check
    assert {"fwd", "bwd"} <= {word for name in interpreter for word in name.split("_")}


@served_by(CUDA)
def test_the_cuda_kernels_run_in_the_emulator_and_agree_with_the_cpu(op, emulated):
    calls = registered_calls(getattr(dp_kernels, op), example(op))
    assert calls
    for registered, arguments in calls:
        with torch.no_grad():
            want = registered(*arguments)
            with emulated:
                got = registered(*arguments)
        assert_close(got, want)

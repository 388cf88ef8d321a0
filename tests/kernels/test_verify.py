"""`check_ops` passes the right kernels, and fails wrong ones."""

import pytest
import torch

import dp_kernels
from dp_kernels.ops import OPS


@pytest.mark.parametrize("op", OPS)
def test_each_cpu_kernel_agrees_with_its_reference(op):
    checks = list(dp_kernels.check_ops("cpu", [op]))
    assert checks and all(check.status == "ok" for check in checks), checks


def raising(*args, **options):
    raise RuntimeError("an illegal memory access")


def one_value_off(out):
    return out + 1e-3 * (torch.arange(out.numel()) == 77).view(out.shape)


@pytest.mark.parametrize(
    "spoil",
    [
        one_value_off,
        lambda out: out * torch.nan,
        lambda out: out[:1],
        lambda out: out.detach() + 1.01 * (out - out.detach()),  # only its gradient is wrong
        raising,
    ],
)
def test_a_wrong_op_fails_and_stops_no_other(spoil, monkeypatch):
    spoiled = OPS["box_giou_3d"]._replace(
        function=lambda **given: spoil(dp_kernels.box_giou_3d(**given))
    )
    spoiled.function.__name__ = "box_giou_3d"
    monkeypatch.setitem(OPS, "box_giou_3d", spoiled)
    wrong, right = dp_kernels.check_ops("cpu", ["box_giou_3d", "box_diou_3d"])
    assert (wrong.status, right.status) == ("FAILED", "ok")
    assert ("illegal memory" in wrong.detail) == (spoil is raising)

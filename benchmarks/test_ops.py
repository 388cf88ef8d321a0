"""Every declared op on its example call, beside its reference. No kernel was tuned on these."""

import pytest
from torch.utils._pytree import tree_leaves

from benchmarks.workloads import DEVICE, sized
from dp_kernels._core.examples import Examples
from dp_kernels.ops import OPS
from tests import null_gpu


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("times", ["device", pytest.param("host", marks=pytest.mark.host)])
def test_example(name, times, race):
    op = OPS[name]
    arguments = op.example(Examples(DEVICE, large=sized(True, False)))
    leaves = {k: x.detach() for k, x in arguments.items() if getattr(x, "requires_grad", False)}

    def bound(function):
        def call(*given):
            results = tree_leaves(function(**arguments | dict(zip(leaves, given, strict=True))))
            return results[0] if leaves else results

        return call

    race(
        f"{name}, its example",
        bound(op.function),
        # Some references loop on values, which the null GPU lacks.
        {} if null_gpu.IS_ACTIVE else {"reference": bound(op.reference)},
        list(leaves.values()),
        backward=bool(leaves),
        tolerance=0.1 if op.outlier_fraction else 1e-3,  # the reference runs in float32 too
    )

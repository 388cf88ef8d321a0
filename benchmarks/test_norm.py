"""Times our normalisation against torch's group_norm, modulation and SiLU, eager and compiled."""

import pytest
import torch

import dp_kernels
from benchmarks.workloads import DEVICE, DTYPE, ON_GPU, TOLERANCE, both_directions, compiled, sized
from dp_kernels import reference

LARGE, SMALL = sized((16, 64, 256, 256), (2, 64, 16, 16)), (1, 96, 8, 8)


@both_directions
@pytest.mark.parametrize(
    ("shape", "variant"),
    [(LARGE, "modulated"), (LARGE, "plain"), (LARGE, "contiguous"), (SMALL, "modulated")],
    ids=str,
)
def test_group_norm_silu(shape, variant, backward, race):
    layout = torch.contiguous_format if variant == "contiguous" else torch.channels_last
    sizes = [shape[1:2]] * 2 + [shape[:2]] * (2 if variant == "modulated" else 0)
    inputs = [torch.randn(shape).to(DEVICE, DTYPE, memory_format=layout)]
    inputs += [torch.randn(size).to(DEVICE, DTYPE) for size in sizes]

    def through(ops):
        return lambda x, weight, bias, scale=None, shift=None: ops.group_norm_silu(
            x, 8, weight, bias, scale=scale, shift=shift
        )

    race(
        f"group_norm_silu {shape} {variant}",
        through(dp_kernels),
        {"eager": through(reference), "compiled": compiled(through(reference))},
        inputs,
        backward=backward,
        tolerance=TOLERANCE,
    )


@pytest.mark.skipif(ON_GPU, reason="compares the CPU's kernels")
@both_directions
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("layout", ["channels-last", "contiguous"])
@pytest.mark.parametrize("shape", [SMALL, (5, 72, 23, 29), (8, 64, 64, 64)], ids=str)
def test_group_norm(shape, layout, dtype, backward, race):
    memory_format = torch.contiguous_format if layout == "contiguous" else torch.channels_last
    inputs = [torch.randn(shape).to(memory_format=memory_format), *torch.randn(2, shape[1])]
    race(
        f"group_norm {shape} {layout}, {dtype}",
        lambda x, weight, bias: dp_kernels.group_norm(x, 8, weight, bias),
        {"eager": lambda x, weight, bias: torch.nn.functional.group_norm(x, 8, weight, bias)},
        [t.to(getattr(torch, dtype)) for t in inputs],
        backward=backward,
        tolerance=2e-2 if dtype == "bfloat16" else TOLERANCE,
    )

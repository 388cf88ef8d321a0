"""What a call costs the host, on the null GPU. Each rival's own cost is one call or a few."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F

import dp_kernels
from benchmarks import stock
from benchmarks.test_lift import Problem, clevr, kitti
from benchmarks.workloads import both_directions

pytestmark = pytest.mark.host


def new(*shape, channels_last=False):
    x = torch.empty(shape, device="cuda", dtype=torch.bfloat16)
    return x.contiguous(memory_format=torch.channels_last) if channels_last else x


def norm_inputs(batch, channels, *size):
    x = new(batch, channels, *size, channels_last=True)
    return [x, new(channels), new(channels), new(batch, channels), new(batch, channels)]


def fused_norm(x, weight, bias, scale, shift):
    return dp_kernels.group_norm_silu(x, 8, weight, bias, scale=scale, shift=shift)


def eager_norm(x, weight, bias, scale, shift):
    normal = F.group_norm(x, 8, weight, bias)
    return F.silu(torch.addcmul(shift[..., None, None], normal, 1 + scale[..., None, None]))


@both_directions
@pytest.mark.parametrize("shape", [(16, 4, 1024, 32), (3, 5, 77, 64)], ids=str)
def test_attention(shape, backward, race):
    rivals = {"SDPA flash": F.scaled_dot_product_attention}
    race(
        f"attention {shape}",
        dp_kernels.attention,
        rivals,
        new(3, *shape).unbind(),
        backward=backward,
    )


@both_directions
def test_window_attention(backward, race):
    race(
        "window_attention 16 × 64², in 16²",
        partial(dp_kernels.window_attention, heads=4, window=16),
        {"SDPA flash": partial(stock.window_attention, heads=4, window=16)},
        [new(16, 384, 64, 64, channels_last=True)],
        backward=backward,
    )


@both_directions
@pytest.mark.parametrize("shape", [(16, 256, 32, 32), (3, 40, 57, 91)], ids=str)
def test_group_norm_silu(shape, backward, race):
    rivals, inputs = {"eager": eager_norm}, norm_inputs(*shape)
    race(f"group_norm_silu {shape}", fused_norm, rivals, inputs, backward=backward)


@both_directions
@pytest.mark.parametrize(
    ("workload", "variant"), [(clevr, "channels-last"), (kitti, "channels-last"), (clevr, "odd")]
)
def test_frustum_to_bev(workload, variant, backward, race):
    """The eager lift makes some forty calls. The eager norm's few are the stricter measure."""
    problem = Problem(workload, variant)
    race(
        f"frustum_to_bev {problem.title}",
        problem.bound(dp_kernels.frustum_to_bev),
        {"the eager norm": eager_norm},
        [*problem.images, problem.weight],
        backward=backward,
        rival_inputs=norm_inputs(16, 256, 32, 32),
    )

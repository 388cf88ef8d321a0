"""deform_conv2d with 3 × 3 taps, on contiguous tensors, which the rivals are written for.

The rival is torchvision. A GPU adds deformops, mmcv where there is a mask, and float16, since
torchvision and mmcv lack bfloat16.
"""

import pytest
import torch
import torchvision.ops

import dp_kernels
from benchmarks import mmcv_ops, rival_wheels
from benchmarks.measure import as_call, deterministically
from benchmarks.workloads import DEVICE, ON_GPU, both_directions, sized

WORKLOADS = {  # batch, channels, outputs, size, groups, and whether there is a mask
    "ResNet-101 stage 3": (6, 256, 256, (58, 100), 1, True),
    "ResNet-101 stage 4": (6, 512, 512, (29, 50), 1, True),
    "BEVDepth": (6, 512, 512, (16, 44), 4, False),
    "odd": (3, 75, 131, (37, 53), 1, True),
}
DTYPES = [torch.float32, torch.float16] if ON_GPU else [torch.float32]


def problem(name, dtype=torch.float32, times=1):
    """The input, the offset, the weight and any mask. A tap moves by about two pixels."""
    batch, channels, outputs, size, groups, has_mask = WORKLOADS[name]
    batch = sized(batch, 1) * times
    size = sized(size, (3, 5))
    tensors = [
        torch.randn(batch, channels, *size),
        # Half precision holds these exactly even on a wide map, so all contenders read one pixel.
        (2 * torch.randn(batch, 18, *size)).floor() + torch.randint(1, 8, (batch, 18, *size)) / 8,
        torch.randn(outputs, channels // groups, 3, 3) / channels**0.5,
    ]
    if has_mask:
        tensors.append(torch.rand(batch, 9, *size))
    return [t.to(DEVICE, dtype) for t in tensors]


def bound(op):
    return lambda input, offset, weight, mask=None: op(
        input, offset, weight, padding=(1, 1), mask=mask
    )


def gpu_rivals(has_mask):
    deformops = rival_wheels.deformops()
    rivals = {"deformops": deformops and bound(deformops.integrations.torchvision.deform_conv2d)}
    if has_mask:
        mmcv = mmcv_ops.load()
        rivals["mmcv"] = mmcv and mmcv.modulated_conv
    return rivals


@both_directions
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", WORKLOADS)
def test_deform_conv2d(name, dtype, backward, race):
    inputs = problem(name, dtype)
    pixels = inputs[1][:, 0].numel()
    rivals = {"torchvision": bound(torchvision.ops.deform_conv2d)}
    race(
        f"deform_conv2d {name}" + (", float16" if dtype == torch.float16 else ""),
        bound(dp_kernels.deform_conv2d),
        rivals | (gpu_rivals(len(inputs) == 4) if ON_GPU else {}),
        inputs,
        backward=backward,
        tolerance=2e-2 if dtype == torch.float16 else 1e-4,
        products=(dtype, (6 if backward else 2) * pixels * inputs[2].numel()),
    )


def test_what_more_images_and_determinism_cost(race):
    inputs = problem("odd")
    ours = bound(dp_kernels.deform_conv2d)
    besides = {"ten times the images": as_call(ours, problem("odd", times=10), True)}
    if ON_GPU:
        besides["deterministic"] = deterministically(as_call(ours, inputs, True))
    race("deform_conv2d odd, again", ours, {}, inputs, backward=True, besides=besides)

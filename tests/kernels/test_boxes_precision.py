"""The GPU's overlap kernels use float32 for ordinary pairs, and float64 where they must."""

import math
from functools import cache

import pytest
import torch
from torch.testing import assert_close

import dp_kernels
from tests.kernels.hard_pairs import KINDS, hard_pairs

OPS = ["box_iou_bev", "box_iou_3d"]
LOSSES = ["box_giou_3d", "box_diou_3d"]
FORMS = [(op, "aligned") for op in OPS + LOSSES] + [(op, "pairwise") for op in OPS]
ORDINARY = ["dense", "converged", "slender", "crossing"]
DELICATE = ["shallow", "grazing", "stacked", "grounded", "tied"]

on_the_gpu = pytest.mark.parametrize(
    "target", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


@cache
def pairs(kind, count=300):
    """Two ``[count, 7]`` float32 tensors."""
    if kind in KINDS:
        return hard_pairs(kind, 100)
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(count, *shape, generator=generator, dtype=torch.float64)

    def uniform(low, high):
        return low + (high - low) * torch.rand(count, generator=generator, dtype=torch.float64)

    def slight(low, high):
        return normal().sign() * 10 ** uniform(low, high)

    size = torch.tensor([3.9, 1.6, 1.56]) * (normal(3) / 20).exp()
    if kind in ("slender", "crossing"):
        size[:, 1] = size[:, 0] / uniform(10, 50)
    # The second box, in the frame of the first.
    other, shift, turn = size * (normal(3) / 20).exp(), size * normal(3) / 6, normal() * 2
    match kind:
        case "converged":
            other, shift, turn = size + normal(3) / 30, normal(3) / 30, normal() / 60
            shift[:, 2] = (other - size)[:, 2] / 2  # both stand on one plane
        case "slender":
            turn *= size[:, 1] / size[:, 0] / 4
        case "shallow":  # two long sides cross at a small angle
            turn = slight(-7, -1)
            shift[:, 1] = (size - other)[:, 1] / 2 + turn * normal()
        case "grazing":  # a corner is just inside or outside
            reach = size[:, 1] + other[:, 0] * turn.sin().abs() + other[:, 1] * turn.cos().abs()
            shift[:, 1] = reach / 2 + slight(-8, -3)
        case "stacked":
            shift[:, 2] = (size + other)[:, 2] / 2
        case "grounded":  # a low box stands almost on the plane of a tall one
            other[:, 2] /= uniform(5, 30)
            shift[:, 2] = (other - size)[:, 2] / 2 + slight(-9, -7)
        case "tied":  # a corner lies on the line of a side, or two diagonals are equally long
            reach = other[:, 0] * turn.sin().abs() + other[:, 1] * turn.cos().abs()
            shift[:, 1] = (size[:, 1] - reach) / 2
            shift[::2, :2], other[::2, :2] = 0, size[::2, :2] + 1e-7 * normal(2)[::2]

    center, yaw = normal(3) * (1 if kind in DELICATE else 20), uniform(-math.pi, math.pi)
    center[:, 2] = size[:, 2] / 2
    shift[:, :2] = torch.view_as_real(torch.complex(shift[:, 0], shift[:, 1]) * (1j * yaw).exp())
    a, b = ((center, size, yaw), (center + shift, other, yaw + turn))
    return torch.column_stack(a).float(), torch.column_stack(b).float()


def measured(op, form, a, b, device, dtype):
    """The values ``[N]`` and the gradients ``[2, N, 7]`` of matched boxes, on the CPU."""
    a, b = (t.to(device, dtype, copy=True).requires_grad_() for t in (a, b))
    function = getattr(dp_kernels, op)
    if form == "pairwise":
        value = function(a, b).diagonal()
    else:
        value = function(a, b) if op in LOSSES else function(a, b, aligned=True)
    return value.detach().cpu(), torch.stack(torch.autograd.grad(value.sum(), (a, b))).cpu()


def exactly(op, form, a, b):
    """The CPU kernels' float64 results, also while the emulator stands in for them."""
    with torch.utils._python_dispatch._disable_current_modes():
        return measured(op, form, a, b, "cpu", torch.float64)


def gradient_scale(a, b):
    """The scale of the gradient of `a`, as docs/boxes.md defines it."""
    a, b = a.double(), b.double()
    width = torch.maximum(a[..., 3:5].amin(-1), b[..., 3:5].amin(-1))
    height, length = torch.maximum(a[..., 5], b[..., 5]), a[..., 3:5].amax(-1)
    return 1 / torch.stack([width, width, height] * 2 + [width / length], dim=-1)


@on_the_gpu
@pytest.mark.parametrize("kind", ORDINARY + DELICATE + KINDS)
def test_values_and_gradients_against_float64(kind, target):
    a, b = pairs(kind)
    scale = torch.stack([gradient_scale(a, b), gradient_scale(b, a)])
    for op, form in FORMS:
        value, gradient = measured(op, form, a, b, target, torch.float32)
        want, want_gradient = exactly(op, "aligned", a, b)
        assert_close(value.double(), want, rtol=0, atol=1e-5)
        assert_close(gradient / scale, want_gradient / scale, rtol=0, atol=1e-5)
        if form == "aligned":
            assert torch.equal(value == 0, want.float() == 0)


@on_the_gpu
@pytest.mark.parametrize("kind", ORDINARY)
@pytest.mark.real_gpu
def test_ordinary_pairs_are_computed_in_float32(kind, target):
    """A pair that took the float64 path gives the CPU's result to the last bit.

    In float32, a value often does so by chance, but all seven values of a gradient hardly ever do.
    """
    a, b = pairs(kind)
    for op, form in FORMS:
        value, gradient = measured(op, form, a, b, target, torch.float32)
        want, want_gradient = exactly(op, "aligned", a, b)
        assert (value == want.float())[want != 0].float().mean() < 0.8
        same = (gradient == want_gradient.float()).all(-1)
        assert same[:, want != 0].float().mean() < 0.04


@on_the_gpu
def test_a_long_row_sums_float32_and_float64_gradients_repeatably(target):
    a, b = (t.clone() for t in pairs("dense", 4500))
    a, b[:, :2] = a[:3], b[:, :2] - a[:, :2]
    a[:, :2] = 0
    b[::7] = a[0] * torch.tensor([1, 1, 1, 0.5, 1, 1, 1])  # with sides that coincide
    weights = torch.rand(3, len(b), generator=torch.Generator().manual_seed(0))

    def gradient(device, dtype):
        leaf = a.to(device, dtype, copy=True).requires_grad_()
        iou = dp_kernels.box_iou_3d(leaf, b.to(leaf))
        return torch.autograd.grad(iou, leaf, weights.to(leaf))[0].cpu()

    got = gradient(target, torch.float32)
    with torch.utils._python_dispatch._disable_current_modes():
        want = gradient("cpu", torch.float64)
    scale = (gradient_scale(a[:, None], b) * weights[..., None]).sum(1)
    assert_close(got / scale, want / scale, rtol=0, atol=1e-6)
    assert torch.equal(gradient(target, torch.float32), got)


@on_the_gpu
@pytest.mark.parametrize("kind", ["slender", "crossing"])
def test_nms_of_slender_boxes_turns_on_the_last_bit_of_the_iou(kind, target):
    a, b = (t[:20] for t in pairs(kind))
    ious, scores = exactly("box_iou_3d", "aligned", a, b)[0].float(), torch.ones(2, device=target)
    for pair, iou in zip(torch.stack([a, b], dim=1).to(target), ious, strict=True):
        assert dp_kernels.nms_3d(pair, scores, float(iou)).tolist() == [0, 1]
        for lower in (iou.nextafter(torch.zeros(())), iou / 2) if iou > 0 else ():
            assert dp_kernels.nms_3d(pair, scores, float(lower)).tolist() == [0]

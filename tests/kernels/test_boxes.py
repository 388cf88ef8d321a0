import json
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import dp_kernels
from dp_kernels import batched_nms_3d, box_iou_3d, box_iou_bev, reference
from tests.kernels.helpers import assert_matches_reference, random_boxes

CASES = json.loads((Path(__file__).parents[1] / "data" / "box_iou.json").read_text())
OPS = ["box_iou_bev", "box_iou_3d"]


@pytest.mark.parametrize("op", OPS)
def test_hard_pairs_with_exact_answers(op, device):
    a, b = (torch.tensor([case[key] for case in CASES], device=device) for key in "ab")
    want = torch.tensor([case[op.removeprefix("box_")] for case in CASES], device=device)
    for first, second in ((a.requires_grad_(), b), (b, a)):
        iou = getattr(dp_kernels, op)(first, second, aligned=True)
        assert_close(iou, want, rtol=0, atol=1e-6)
        assert torch.autograd.grad(iou.sum(), a)[0].isfinite().all()
    exact = getattr(reference, op)(a.double(), b.double(), aligned=True)
    assert_close(exact.float(), want, rtol=0, atol=1e-6)


def footprint(x, y, z, dx, dy, dz, yaw):
    shapely, affinity = map(pytest.importorskip, ("shapely", "shapely.affinity"))
    centered = affinity.rotate(shapely.box(-dx / 2, -dy / 2, dx / 2, dy / 2), yaw, use_radians=True)
    return affinity.translate(centered, x, y)


def test_against_shapely(device):
    a, b = random_boxes(30), random_boxes(20)
    first, second = ([footprint(*row) for row in t.tolist()] for t in (a, b))
    want = a.new_tensor([[(p & q).area / (p | q).area for q in second] for p in first])
    got = box_iou_bev(a.to(device), b.to(device)).cpu()
    assert_close(got, want, rtol=0, atol=1e-12)
    assert torch.equal(got == 0, want == 0)


BOXES = st.tuples(*[st.floats(-2, 2)] * 3, *[st.floats(0.01, 4)] * 3, st.floats(-7, 7))


@given(BOXES, BOXES, st.sampled_from([1e-9, 1e9]))
def test_is_symmetric_bounded_and_free_of_units(a, b, unit):
    pair = torch.tensor([a, b], dtype=torch.float64)
    scaled = pair * pair.new_tensor([unit] * 6 + [1])
    iou = box_iou_3d(pair, pair)
    assert ((iou >= 0) & (iou <= 1)).all()
    assert_close(iou.diagonal(), pair.new_ones(2), rtol=0, atol=1e-15)
    for same in (iou.T, box_iou_3d(scaled, scaled), reference.box_iou_3d(pair, pair)):
        assert_close(same, iou, rtol=0, atol=1e-9)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("first", "second", "aligned"),
    [((9,), (40,), False), ((2, 1, 5), (3, 4), False), ((2, 50), (50,), True), ((0,), (3,), False)],
)
@pytest.mark.parametrize("op", OPS)
def test_values_and_gradients(op, first, second, aligned, dtype, device):
    inputs = [random_boxes(*first, spread=0.6), random_boxes(*second, spread=0.6)]
    assert_matches_reference(
        lambda ops, a, b: getattr(ops, op)(a, b, aligned=aligned), inputs, device, dtype
    )


@pytest.mark.parametrize("op", OPS)
def test_gradients_of_parallel_boxes_match_finite_differences(op):
    a, b = random_boxes(4, spread=0.4), random_boxes(3, spread=0.4)
    a[:, 6] = b[:, 6] = 0.7
    assert torch.autograd.gradcheck(
        getattr(dp_kernels, op), (a.requires_grad_(), b.requires_grad_())
    )


def test_equal_boxes_have_no_gradient(device):
    a = random_boxes(5).to(device).requires_grad_()
    box_iou_3d(a, a.detach(), aligned=True).sum().backward()
    assert_close(a.grad, torch.zeros_like(a))


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize("field", range(7))
def test_a_non_finite_box_is_empty(field, value, device):
    a = torch.ones(2, 7, device=device)
    a[0, field] = value
    iou = box_iou_3d(a.requires_grad_(), a)
    assert iou.tolist() == [[0, 0], [0, 1]]
    assert torch.autograd.grad(iou.sum(), a)[0].isfinite().all()


def test_half_precision_does_not_overflow(device):
    a = torch.tensor([[0, 0, 0, 900, 900, 900, 0.5]], dtype=torch.float16, device=device)
    assert_close(box_iou_3d(a, a).cpu(), torch.ones(1, 1))


@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize(
    ("count", "threshold", "max_keep"), [(300, 0.1, 400), (300, 0.3, 7), (0, 0.5, 3), (5, 0.5, 0)]
)
def test_nms_is_the_greedy_loop(count, threshold, max_keep, labelled, device):
    boxes, scores = random_boxes(2, count), torch.randint(20, (2, count)).float()
    labels = torch.randint(3, (2, count)) if labelled else None
    want = reference.batched_nms_3d(boxes, scores, threshold, max_keep, labels=labels)
    labels = labels.to(device) if labelled else None
    got = batched_nms_3d(boxes.to(device), scores.to(device), threshold, max_keep, labels=labels)
    assert_close(got, want, check_device=False)


@pytest.mark.parametrize(
    ("threshold", "kept"), [(0.5, [0, 1, 2]), (0.4999, [0, 2, -1]), (0, [0, 2, -1])]
)
def test_nms_suppresses_only_above_the_threshold(threshold, kept, device):
    half_of_it, on_top = [0, 0, 0, 1, 2, 2, 0], [0, 0, 2, 2, 2, 2, 0]
    boxes = torch.tensor([[[0.0, 0, 0, 2, 2, 2, 0], half_of_it, on_top]], device=device)
    assert batched_nms_3d(boxes, torch.ones(1, 3, device=device), threshold, 3)[0].tolist() == [
        kept
    ]

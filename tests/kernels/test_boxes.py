import json
import math
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import dp_kernels
from dp_kernels import box_diou_3d, box_giou_3d, box_iou_3d, box_iou_bev, reference
from tests.kernels.hard_pairs import KINDS, exact_ious, hard_pairs
from tests.kernels.helpers import assert_matches_reference, footprint, random_boxes

CASES = json.loads((Path(__file__).parents[1] / "data" / "box_iou.json").read_text())
OPS = ["box_iou_bev", "box_iou_3d"]
LOSSES = ["box_giou_3d", "box_diou_3d"]


def aligned(op, ops=dp_kernels):
    function = getattr(ops, op)
    return function if op in LOSSES else lambda a, b: function(a, b, aligned=True)


def every_form(op, a, b):
    """The IoUs of matched boxes from the aligned and the pairwise kernel, in both orders."""
    for first, second in ((a, b), (b, a)):
        yield aligned(op)(first, second)
        yield getattr(dp_kernels, op)(first, second).diagonal()


@pytest.mark.parametrize("op", OPS)
def test_hard_pairs_with_exact_answers(op, target):
    a, b = (torch.tensor([case[key] for case in CASES], device=target) for key in "ab")
    want = torch.tensor([case[op.removeprefix("box_")] for case in CASES], device=target)
    for iou in every_form(op, a.requires_grad_(), b):
        assert_close(iou, want, rtol=0, atol=1e-6)
        assert torch.autograd.grad(iou.sum(), a)[0].isfinite().all()
    assert_close(aligned(op, reference)(a.double(), b.double()).float(), want, rtol=0, atol=1e-6)


@cache
def solved(kind):
    a, b = hard_pairs(kind, 60)
    exact = [exact_ious(*pair) for pair in zip(a.tolist(), b.tolist(), strict=True)]
    return a, b, torch.tensor(exact, dtype=torch.float64).T


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.float64, 1e-9)])
@pytest.mark.parametrize("kind", KINDS)
def test_more_of_each_kind_against_rational_arithmetic(kind, dtype, tolerance, target):
    a, b, exact = solved(kind)
    for op, want in zip(OPS, exact, strict=True):
        for iou in every_form(op, a.to(target, dtype), b.to(target, dtype)):
            assert_close(iou.double().cpu(), want, rtol=0, atol=tolerance)
            assert ((iou >= 0) & (iou <= 1)).all()
            assert kind != "identical" or (iou == 1).all()


@pytest.mark.parametrize("op", LOSSES)
@pytest.mark.parametrize("kind", KINDS)
def test_losses_on_each_kind(kind, op, target):
    a, b, exact = solved(kind)
    a, b = a.to(target).requires_grad_(), b.to(target).requires_grad_()
    value = aligned(op)(a, b)
    assert ((value >= -1) & (value <= exact[1].float().to(target) + 1e-7)).all()
    assert_close(aligned(op)(b, a), value, rtol=0, atol=1e-6)
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(value.sum(), (a, b)))
    if kind != "large_yaw":  # where the reference's difference of yaws is not exact
        want = aligned(op, reference)(a.double(), b.double())
        assert_close(value.double(), want, rtol=0, atol=1e-6)


# Round numbers make edges and corners coincide, which arbitrary floats would seldom do.
PLACES = st.floats(-2, 2) | st.sampled_from([-1, -0.5, 0, 0.5, 1])
SIDES = st.floats(0.01, 4) | st.sampled_from([1, 2])
YAWS = st.floats(-7, 7) | st.integers(-8, 8).map(lambda eighths: eighths * math.pi / 4)
BOXES = st.tuples(*[PLACES] * 3, *[SIDES] * 3, YAWS)


def all_measures(a, b, device):
    a, b = (torch.tensor([box], dtype=torch.float64, device=device) for box in (a, b))
    pairwise = [getattr(dp_kernels, op)(a, b)[0] for op in OPS]
    return torch.cat(pairwise + [aligned(op)(a, b) for op in OPS + LOSSES]).tolist()


@given(a=BOXES, b=BOXES)
def test_against_shapely(a, b, target):
    p, q = footprint(*a), footprint(*b)
    area = p.intersection(q, grid_size=1e-13).area  # without a grid, Shapely fails on shared edges
    levels = sorted(box[2] + side * box[5] / 2 for box in (a, b) for side in (-1, 1))
    span = levels[3] - levels[0]
    volume = area * max(a[5] + b[5] - span, 0)
    united = p.area * a[5] + q.area * b[5] - volume
    corners = pytest.importorskip("shapely").MultiPoint([*p.exterior.coords, *q.exterior.coords])
    diameter = max(i.distance(j) for i in corners.geoms for j in corners.geoms)

    bev, iou = area / (p.area + q.area - area), volume / united
    giou = iou - 1 + united / (corners.convex_hull.area * span)
    diou = iou - math.dist(a[:3], b[:3]) ** 2 / (diameter**2 + span**2)
    assert all_measures(a, b, target) == pytest.approx([bev, iou, bev, iou, giou, diou], abs=1e-9)


@given(a=BOXES, b=BOXES, shift=st.tuples(*[st.floats(-99, 99)] * 3), turn=YAWS)
def test_is_symmetric_and_invariant_under_rigid_motion(a, b, shift, turn, target):
    def moved(x, y, z, dx, dy, dz, yaw):
        c, s = math.cos(turn), math.sin(turn)
        center = c * x - s * y + shift[0], s * x + c * y + shift[1], z + shift[2]
        return *center, dx, dy, dz, yaw + turn

    want = pytest.approx(all_measures(a, b, target), abs=1e-9)
    assert all_measures(b, a, target) == want
    assert all_measures(moved(*a), moved(*b), target) == want


@given(a=BOXES, b=BOXES, exponent=st.floats(-90, 90))
def test_is_free_of_units(a, b, exponent, target):
    scaled = ([value * 10**exponent for value in box[:6]] + [box[6]] for box in (a, b))
    want = pytest.approx(all_measures(a, b, target), abs=1e-9)
    assert all_measures(*scaled, target) == want


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_boxes_that_are_apart_or_touch_score_exactly_zero(dtype, target):
    a, b = random_boxes(30), random_boxes(20)
    first, second = ([footprint(*row) for row in t.tolist()] for t in (a, b))
    apart = torch.tensor([[p.disjoint(q) for q in second] for p in first])
    assert torch.equal(box_iou_bev(a.to(target, dtype), b.to(target, dtype)).cpu() == 0, apart)

    lattice = torch.cartesian_prod(*[torch.arange(3.0)] * 3)
    cubes = torch.cat([lattice, torch.tensor([1.0, 1, 1, 0]).expand(27, 4)], dim=1)
    assert torch.equal(box_iou_3d(*[cubes.to(target, dtype)] * 2).cpu(), torch.eye(27, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("first", "second", "is_aligned"),
    [
        ((9,), (40,), False),
        ((70,), (530,), False),
        ((2, 1, 5), (3, 4), False),
        ((2, 150), (150,), True),
        ((0,), (3,), False),
        ((3,), (0,), False),
        ((0, 3), (1, 4), False),
        ((0,), (0,), True),
    ],
)
@pytest.mark.parametrize("op", OPS)
def test_values_and_gradients(op, first, second, is_aligned, dtype, target):
    spread = 3 if second == (530,) else 0.6
    inputs = [random_boxes(*first, spread=spread), random_boxes(*second, spread=spread)]
    assert_matches_reference(
        lambda ops, a, b: getattr(ops, op)(a, b, aligned=is_aligned), inputs, target, dtype
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("first", "second"), [((300,), (300,)), ((2, 9), (9,)), ((0,), (0,))])
@pytest.mark.parametrize("op", LOSSES)
def test_loss_values_and_gradients(op, first, second, dtype, target):
    inputs = [random_boxes(*first), random_boxes(*second)]
    assert_matches_reference(lambda ops, a, b: getattr(ops, op)(a, b), inputs, target, dtype)


@pytest.mark.parametrize("turn", [None, 0, math.pi / 2, math.pi])
@pytest.mark.parametrize("op", OPS + LOSSES)
def test_gradients_match_finite_differences(op, turn):
    a, b = random_boxes(8, spread=0.5), random_boxes(8, spread=0.5)
    if turn is not None:
        a[:4, 6] = 0
        b[:, 6] = a[:, 6] + turn
    assert torch.autograd.gradcheck(
        getattr(dp_kernels, op), (a.requires_grad_(), b.requires_grad_())
    )


@pytest.mark.parametrize("op", OPS + LOSSES)
def test_equal_boxes_score_one_and_have_no_gradient(op, target):
    a = random_boxes(50).float().to(target).requires_grad_()
    value = aligned(op)(a, a.detach())
    assert (value == 1).all()
    assert_close(torch.autograd.grad(value.sum(), a)[0], torch.zeros_like(a), rtol=0, atol=1e-12)


@pytest.mark.parametrize("loss", [box_giou_3d, box_diou_3d])
def test_a_loss_brings_distant_boxes_together(loss):
    goal = torch.tensor([[3.0, 1, 0, 3.9, 1.6, 1.5, 0.4]])
    box = torch.tensor([[-2.0, -2, 2, 3, 2, 1, 0]], requires_grad=True)
    optimiser = torch.optim.Adam([box], lr=0.03)
    assert box_iou_bev(box, goal) == 0
    for _ in range(500):
        optimiser.zero_grad()
        (1 - loss(box, goal)).backward()
        optimiser.step()
    assert box_iou_3d(box, goal) > 0.9


@pytest.mark.parametrize(
    ("field", "value"),
    [(field, value) for field in range(7) for value in (math.nan, math.inf, -math.inf)]
    + [(field, value) for field in (3, 4, 5) for value in (0, -1)],
)
def test_an_empty_box_touches_no_other_pair(field, value, target):
    a = torch.ones(2, 7, device=target)
    a[0, field] = value
    iou = box_iou_3d(a.requires_grad_(), a)
    assert iou.tolist() == [[0, 0], [0, 1]]
    assert not torch.autograd.grad(iou.sum(), a)[0].any()
    flat = float(field in (2, 5))
    assert box_iou_bev(a, a).tolist() == [[flat, flat], [flat, 1]]
    for op, lowest in (("box_iou_3d", 0), ("box_giou_3d", -1), ("box_diou_3d", -1)):
        value = aligned(op)(a[[0, 0, 1, 1]], a[[0, 1, 0, 1]])
        assert value.tolist() == [lowest, lowest, lowest, 1]
        assert not torch.autograd.grad(value.sum(), a)[0].any()


def test_no_overlap_has_no_gradient_under_an_infinite_slope(target):
    a = torch.tensor([0.0, 0, 0, 1, 1, 1, 0], device=target).repeat(3, 1).requires_grad_()
    b = a.new_tensor([[1.1, 0, 0, 1, 1, 1, 0], [9, 0, 0, 1, 1, 1, 0], [0, 0, 0, 0, 1, 1, 0]])
    for iou in every_form("box_iou_3d", a, b):
        assert not torch.autograd.grad(iou.sqrt().sum(), a)[0].any()


@pytest.mark.parametrize("loss", [box_giou_3d, box_diou_3d])
def test_losses_approach_minus_one_at_any_distance(loss, target):
    a, b = random_boxes(2, 300).float().to(target)
    b[:, :2] = torch.tensor([1, 0.7]) * torch.logspace(9, 38, 300)[:, None]
    for value in (loss(a, b), loss(b, a)):
        assert_close(value, -torch.ones_like(value))


def test_two_negative_sides_do_not_make_an_area(target):
    a = torch.tensor([[0.0, 0, 0, -2, -2, 1, 0], [0, 0, 0, 2, 2, 1, 0]], device=target)
    assert box_iou_bev(a, a).tolist() == [[0, 0], [0, 1]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("op", OPS + LOSSES)
def test_half_precision_is_widened(op, dtype, target):
    a, b = (random_boxes(2, 9) * torch.tensor([600] * 6 + [1])).to(target, dtype)
    got = getattr(dp_kernels, op)(a.requires_grad_(), b)
    assert_close(got, getattr(reference, op)(a.double(), b.double()).float(), rtol=0, atol=1e-6)
    (grad,) = torch.autograd.grad(got.sum(), a)
    assert grad.dtype == dtype and grad.isfinite().all()


def test_on_the_cpu_every_form_rounds_the_same_float64_value():
    a, b = random_boxes(200), random_boxes(200)
    exact = box_iou_3d(a, b)
    assert torch.equal(box_iou_3d(a.float(), b.float()), exact.float())
    assert torch.equal(box_iou_3d(a, b, aligned=True), exact.diagonal())

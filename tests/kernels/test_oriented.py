import json
import math
from functools import cache, partial
from itertools import product
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation
from torch.testing import assert_close

import dp_kernels
from dp_kernels import box_iou_3d, convert, oriented_box_iou, reference
from tests.kernels.helpers import assert_matches_reference, random_boxes, with_gradients
from tests.kernels.isa import on_threads
from tests.kernels.oriented_pairs import KINDS, exact_iou, hard_pairs

CASES = json.loads((Path(__file__).parents[1] / "data/oriented_iou.json").read_text())
aligned_iou = partial(oriented_box_iou, aligned=True)


def random_oriented(*shape, spread=0.7):
    """Float64 boxes whose values float32 holds exactly."""
    return torch.cat([random_boxes(*shape, spread=spread)[..., :6], torch.randn(*shape, 4)], dim=-1)


def assert_exact(a, b, want, device):
    """In both orders and both forms. Only the rounding of the result is allowed."""
    a, b = a.to(device), b.to(device)
    for pair in (a, b), (b, a):
        for got in aligned_iou(*pair), oriented_box_iou(*(x[:, None] for x in pair)).flatten():
            assert_close(got.cpu().double(), want, rtol=0, atol=1e-7)
        for gradient in with_gradients(aligned_iou, pair, torch.float64, device)[1:]:
            assert gradient.isfinite().all()


def test_pairs_with_known_answers(target):
    a, b = (torch.tensor([case[key] for case in CASES]) for key in "ab")
    want = torch.tensor([case["iou"] for case in CASES], dtype=torch.float64)
    assert len(want) == 96
    assert_exact(a, b, want, target)
    assert_close(
        reference.oriented_box_iou(a.double(), b.double(), aligned=True), want, rtol=0, atol=1e-9
    )


@cache
def solved(kind):
    a, b = hard_pairs(kind, 8)
    return a, b, torch.tensor([*map(exact_iou, a.tolist(), b.tolist())], dtype=torch.float64)


@pytest.mark.parametrize("kind", KINDS)
def test_hard_pairs_against_rational_arithmetic(kind, target):
    a, b, want = solved(kind)
    assert kind == "touching" or want.any()
    assert_exact(a, b, want, target)


@pytest.mark.parametrize("kind", KINDS)
def test_many_more_hard_pairs_against_the_reference(kind):
    a, b = hard_pairs(kind, 200)
    assert_exact(a, b, reference.oriented_box_iou(a.double(), b.double(), aligned=True), "cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("first", "second", "aligned"),
    [
        ((2, 7), (2, 9), False),
        ((3, 1, 4), (2, 5), False),
        ((2, 40), (40,), True),
        ((67,), (2,), False),
        ((1,), (2100,), False),
    ],
)
def test_values_and_gradients(first, second, aligned, dtype, target):
    boxes = [random_oriented(*first), random_oriented(*second)]
    assert_matches_reference(
        lambda ops, *x: ops.oriented_box_iou(*x, aligned=aligned), boxes, target, dtype
    )


@pytest.mark.parametrize("shapes", [((0,), (3,)), ((3,), (0,)), ((0, 2), (0, 3))])
def test_no_boxes(shapes, target):
    out, *grads = with_gradients(
        oriented_box_iou, [random_oriented(*x) for x in shapes], torch.float32, target
    )
    assert out.shape == (*shapes[0], shapes[1][-1]) and not any(grad.any() for grad in grads)


def test_gradients_match_finite_differences():
    a, b = (random_oriented(4, spread=0.2).requires_grad_() for _ in range(2))
    assert oriented_box_iou(a, b).all()
    torch.autograd.gradcheck(oriented_box_iou, (a, b), atol=1e-8, rtol=1e-6)


def test_upright_boxes_agree_with_box_iou_3d(target):
    a, b = random_boxes(30), random_boxes(40)
    b[:20, 2::3] = a[:20, 2::3]  # these share their tops and bottoms, where the gradient has a kink

    def oriented(*boxes):
        return oriented_box_iou(*map(convert.to_oriented, boxes))

    got, want = (with_gradients(f, [a, b], torch.float64, target) for f in (oriented, box_iou_3d))
    assert_close(got, want, rtol=0, atol=1e-12)


def test_a_box_matches_itself_exactly_and_then_has_no_gradient():
    boxes = random_oriented(200)
    iou, *grads = with_gradients(aligned_iou, [boxes, boxes], torch.float64)
    assert (iou == 1).all() and max(grad.abs().max() for grad in grads) < 1e-14


@pytest.mark.parametrize(
    ("fields", "value"),
    [(0, math.nan), (2, math.inf), (3, 0), (5, -1), (8, math.inf), (slice(6, 10), 0)],
)
def test_an_empty_box_overlaps_nothing_and_spares_the_others(fields, value, target):
    a, b = random_oriented(3, spread=0.1), random_oriented(2, spread=0.1)
    a[1, fields] = value
    iou, grad, _ = with_gradients(oriented_box_iou, [a, b], torch.float32, target)
    assert not iou[1].any() and not grad[1].any() and iou[::2].all()
    assert_matches_reference(lambda ops, *x: ops.oriented_box_iou(*x), [b, a], target)


def test_boxes_that_are_apart_score_exactly_zero_even_under_a_logarithm(target):
    a, b = random_oriented(2, 3000, spread=1.2).to(target).requires_grad_()
    iou, want = aligned_iou(a, b), reference.oriented_box_iou(a, b, aligned=True)
    assert torch.equal(iou > 0, want > 1e-14) and 0.2 < (iou == 0).double().mean() < 0.9
    assert torch.autograd.grad(iou.log().sum(), a)[0].isfinite().all()


def test_boxes_on_a_lattice_that_only_touch_score_zero_and_have_no_gradient(target):
    turns = (
        torch.tensor(Rotation.create_group("O").as_quat(scalar_first=True)).round(decimals=9).sign()
    )
    parts = torch.randint(4, (2, 2000, 3)) / 2, torch.randint(1, 4, (2, 2000, 3))
    a, b = torch.cat([*parts, turns[torch.randint(24, (2, 2000))]], dim=-1)
    lows, highs = zip(*(convert.oriented_to_corners(x).aminmax(dim=1) for x in (a, b)), strict=True)
    touch = (torch.minimum(*highs) - torch.maximum(*lows)).amin(dim=1).abs() < 1e-9
    results = with_gradients(aligned_iou, [a[touch], b[touch]], torch.float64, target)
    assert touch.sum() > 200 and not any(result.any() for result in results)


@given(seed=st.integers(0, 2**31), scale=st.floats(1e-20, 1e20), length=st.floats(1e-200, 1e200))
def test_symmetry_rigid_motion_and_scale(seed, scale, length):
    torch.manual_seed(seed)
    a, b = random_oriented(2, 8)
    turn, shift = torch.tensor(Rotation.random(random_state=seed).as_matrix()), 50 * torch.randn(3)

    def moved(boxes):
        center, size, axes = convert.oriented_to_matrix(boxes)
        result = convert.oriented_from_matrix(
            (center @ turn.T + shift) * scale, size * scale, turn @ axes
        )
        result[:, 6:] *= -length
        return result

    iou = oriented_box_iou(a, b)
    assert_close(oriented_box_iou(b, a).T, iou, rtol=0, atol=1e-14)
    assert_close(oriented_box_iou(moved(a), moved(b)), iou, rtol=0, atol=1e-12)
    assert ((iou >= 0) & (iou <= 1)).all()


def test_the_same_bits_on_any_number_of_threads():
    run = partial(
        with_gradients, oriented_box_iou, [random_oriented(90), random_oriented(70)], torch.float32
    )
    assert_close(on_threads(1, run), on_threads(3, run), rtol=0, atol=0)


def test_descent_recovers_a_full_rotation():
    truth = torch.cat(
        [torch.tensor([5.0, -3, 1, 4, 2, 1]).expand(16, 6), torch.randn(16, 4)], dim=1
    )
    center, size, axes = convert.oriented_to_matrix(truth)
    errors = Rotation.from_rotvec(0.6 * torch.nn.functional.normalize(torch.randn(16, 3)))
    start = center + 0.3, size * 1.2, axes @ torch.tensor(errors.as_matrix()).float()
    boxes = convert.oriented_from_matrix(*start).requires_grad_()
    assert aligned_iou(boxes, truth).max() < 0.55
    optimizer = torch.optim.Adam([boxes], lr=0.03)
    for _ in range(400):
        optimizer.zero_grad()
        (-aligned_iou(boxes, truth)).sum().backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.985
    assert aligned_iou(boxes, truth).min() > 0.995
    assert_close(convert.oriented_to_matrix(boxes)[2], axes, rtol=0, atol=3e-3)


def as_rotation(boxes):
    return Rotation.from_quat(boxes[:, 6:], scalar_first=True)


def awkward_boxes():
    """Random ones, and those that are turned by right angles, which include gimbal locks."""
    boxes = random_oriented(64)
    boxes[:24, 6:] = torch.tensor(Rotation.create_group("O").as_quat(scalar_first=True))
    return boxes


def assert_same_boxes(got, want):
    assert_close(
        convert.oriented_to_matrix(got), convert.oriented_to_matrix(want), rtol=0, atol=1e-12
    )


def test_matrices_are_scipys():
    boxes = awkward_boxes()
    center, size, matrix = convert.oriented_to_matrix(boxes)
    assert_close(matrix, torch.tensor(as_rotation(boxes).as_matrix()))
    assert_same_boxes(convert.oriented_from_matrix(center, size, matrix), boxes)
    mirrored = convert.oriented_from_matrix(center, size, matrix * torch.tensor([1, -1, 1]))
    assert (aligned_iou(mirrored, boxes) > 1 - 1e-12).all()


ORDERS = [
    "".join(x) for axes in ("xyz", "XYZ") for x in product(axes, repeat=3) if x[0] != x[1] != x[2]
]


@pytest.mark.parametrize("order", ORDERS)
def test_euler_angles_are_scipys(order):
    boxes = awkward_boxes()
    nine = convert.oriented_to_euler(boxes, order)
    assert_close(nine[24:, 6:], torch.tensor(as_rotation(boxes[24:]).as_euler(order)))
    assert_same_boxes(convert.oriented_from_euler(nine, order), boxes)
    boxes[:24, 6:] = boxes[:24, 6:].round(decimals=6)  # which makes the locks exact
    convert.oriented_to_euler(boxes.requires_grad_(), order).sum().backward()
    assert boxes.grad.isfinite().all()


@pytest.mark.parametrize("order", ["xy", "xxy", "xYz", "rpy", None])
def test_a_wrong_order_is_refused(order):
    with pytest.raises(ValueError, match="order must be three axes"):
        convert.oriented_from_euler(torch.zeros(9), order)


def test_corners_are_in_pytorch3ds_order():
    unit = [[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0], [0, 0, 1], [1, 0, 1], [1, 1, 1], [0, 1, 1]]
    box = torch.tensor([0.5, 1, 1.5, 1, 2, 3, 1, 0, 0, 0])
    assert_close(convert.oriented_to_corners(box), torch.tensor(unit) * box[3:6])
    boxes = awkward_boxes()
    corners = convert.oriented_to_corners(boxes)
    assert_same_boxes(convert.oriented_from_corners(corners), boxes)
    assert (aligned_iou(convert.oriented_from_corners(corners.roll(4, 1)), boxes) > 1 - 1e-12).all()


def test_the_rounded_corners_of_a_thin_plate_keep_its_plane():
    boxes = random_oriented(50)
    boxes[:, 3] = 1e-4
    rounded = convert.oriented_to_corners(boxes).float().double()
    assert aligned_iou(convert.oriented_from_corners(rounded), boxes).min() > 0.99


def test_corners_that_coincide_give_an_empty_box():
    boxes = convert.oriented_from_corners(torch.ones(1, 8, 3).half())
    assert boxes.isfinite().all() and not boxes[:, 3:6].any()


def test_upright_boxes_convert_both_ways():
    boxes = random_boxes(20)
    boxes[:, 6].clamp_(-3, 3)
    oriented = convert.to_oriented(boxes)
    corners = convert.oriented_to_corners(oriented)[:, [2, 3, 0, 1, 6, 7, 4, 5]]
    assert_close([corners, convert.from_oriented(oriented)], [convert.to_corners(boxes), boxes])
    tilted = convert.oriented_from_euler(torch.cat([boxes, torch.rand(20, 2)], dim=1), "ZYX")
    assert_close(convert.from_oriented(tilted), boxes)


def test_upright_ops_refuse_these_boxes():
    with pytest.raises(ValueError, match=r"got \[2, 10\]"):
        dp_kernels.box_iou_3d(*random_oriented(2, 2))

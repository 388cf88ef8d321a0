import math

import pytest
import torch
from torch.testing import assert_close

import dp_kernels
from dp_kernels import box_intersection_3d, box_intersection_bev
from tests.kernels.hard_pairs import KINDS, exact_ious, hard_pairs
from tests.kernels.helpers import assert_matches_reference, footprint, random_boxes

each_op = pytest.mark.parametrize("op", ["box_intersection_bev", "box_intersection_3d"])


def test_against_shapely(target):
    a, b = random_boxes(20), random_boxes(30)
    areas = [[(footprint(*p) & footprint(*q)).area for q in b.tolist()] for p in a.tolist()]
    tops = torch.minimum((a[:, 2] + a[:, 5] / 2)[:, None], b[:, 2] + b[:, 5] / 2)
    bottoms = torch.maximum((a[:, 2] - a[:, 5] / 2)[:, None], b[:, 2] - b[:, 5] / 2)
    want = a.new_tensor(areas), a.new_tensor(areas) * (tops - bottoms).clamp(min=0)
    got = [
        op(a.to(target), b.to(target)).cpu() for op in (box_intersection_bev, box_intersection_3d)
    ]
    assert_close(got, want, rtol=0, atol=1e-12)
    assert want[1].max() > 1  # so no limit of a ratio has been applied


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "any_unit"])
def test_the_error_is_a_small_share_of_the_smaller_box(kind, target):
    a, b = hard_pairs(kind, 40)
    ious = torch.tensor([*map(exact_ious, a.tolist(), b.tolist())], dtype=torch.float64).T
    for op, iou, end in zip((box_intersection_bev, box_intersection_3d), ious, (5, 6), strict=True):
        sizes = torch.stack([a, b])[..., 3:end].double().prod(dim=-1)
        want, given = iou / (1 + iou) * sizes.sum(dim=0), (a.to(target), b.to(target))
        for got in op(*given, aligned=True), op(*given).diagonal(), op(*given[::-1]).diagonal():
            assert ((got.cpu() - want).abs() <= 1e-5 * sizes.amin(dim=0)).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("aligned", [False, True])
@each_op
def test_values_and_gradients_with_empty_boxes(op, aligned, dtype, target):
    a, b = random_boxes(2, 70), random_boxes(70)
    a[0, 1, 3], a[1, 2, 6], b[3, 5] = 0, math.nan, -1
    assert_matches_reference(
        lambda ops, *x: getattr(ops, op)(*x, aligned=aligned), [a, b], target, dtype
    )


@each_op
def test_gradients_match_finite_differences(op):
    boxes = [random_boxes(4, spread=0.4).requires_grad_() for _ in range(2)]
    torch.autograd.gradcheck(getattr(dp_kernels, op), boxes, atol=1e-8, rtol=1e-6)

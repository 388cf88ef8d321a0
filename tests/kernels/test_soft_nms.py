import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import dp_kernels
from dp_kernels import batched_soft_nms_3d, reference, soft_nms_3d, soft_nms_bev
from tests.kernels.helpers import footprint, random_boxes
from tests.kernels.isa import on_threads
from tests.kernels.nms_layouts import LAYOUTS

THREE = torch.tensor([[0, 0, 0, 4, 2, 1.5, 0], [1, 0, 0, 4, 2, 1.5, 0], [9, 0, 0, 4, 2, 1.5, 0.5]])


def run_on(device, op, *arguments, labels=None, **options):
    moved = [x.to(device) if isinstance(x, torch.Tensor) else x for x in arguments]
    labels = None if labels is None else labels.to(device)
    return tuple(x.cpu() for x in op(*moved, labels=labels, **options))


def plain_loop(ious, scores, threshold, method="linear", sigma=0.5, min_score=0.001):
    """The paper's algorithm on Python numbers, given the IoU of every pair."""
    waiting = dict(enumerate(scores.tolist()))
    kept = {}
    while waiting := {i: score for i, score in waiting.items() if score > min_score}:
        best = max(waiting, key=waiting.get)
        kept[best] = waiting.pop(best)
        for i in waiting:
            if (iou := ious[best][i]) > threshold:
                waiting[i] *= math.exp(-(iou**2) / sigma) if method == "gaussian" else 1 - iou
    return torch.tensor([*kept], dtype=torch.int64), scores.new_tensor([*kept.values()])


@pytest.mark.parametrize(
    ("method", "lowered"), [("linear", 0.8 * 0.4), ("gaussian", 0.8 * math.exp(-0.36 / 0.5))]
)
def test_a_pair_with_an_iou_of_six_tenths(method, lowered, target):
    got = run_on(target, soft_nms_bev, THREE, torch.tensor([0.9, 0.8, 0.5]), 0.3, method=method)
    assert_close(got, (torch.tensor([0, 2, 1]), torch.tensor([0.9, 0.5, lowered])))


def test_an_iou_at_the_threshold_lowers_nothing_and_a_score_at_the_least_is_dropped(target):
    scores = torch.tensor([0.9, 0.8, 0.1])
    got = run_on(target, soft_nms_bev, THREE, scores, 0.6, min_score=0.1)
    assert_close(got, (torch.tensor([0, 1]), scores[:2]), rtol=0, atol=0)


@pytest.mark.parametrize("op", [soft_nms_bev, soft_nms_3d])
@pytest.mark.parametrize(("method", "threshold"), [("linear", 0.2), ("gaussian", 0)])
def test_against_shapely(op, method, threshold, target):
    boxes, scores = random_boxes(50), torch.rand(50).double()
    polygons = [footprint(*box) for box in boxes.tolist()]
    shared = boxes.new_tensor([[a.intersection(b).area for b in polygons] for a in polygons])
    sizes = boxes[:, 3] * boxes[:, 4]
    if op is soft_nms_3d:
        top, bottom = boxes[:, 2] + boxes[:, 5] / 2, boxes[:, 2] - boxes[:, 5] / 2
        shared *= (top.minimum(top[:, None]) - bottom.maximum(bottom[:, None])).clamp(min=0)
        sizes *= boxes[:, 5]
    ious = shared / (sizes + sizes[:, None] - shared)
    rule = {"method": method, "sigma": 0.3, "min_score": 0.1}
    want = plain_loop(ious.tolist(), scores, threshold, **rule)
    assert_close(run_on(target, op, boxes, scores, threshold, **rule), want, rtol=1e-12, atol=0)
    assert 10 < len(want[0]) < (scores > 0.1).sum()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_layout_hides_a_neighbour(layout):
    boxes, scores = layout(500).double(), torch.rand(500).double()
    want = plain_loop(dp_kernels.box_iou_3d(boxes, boxes).tolist(), scores, 0, "gaussian")
    assert_close(soft_nms_3d(boxes, scores, 0, method="gaussian"), want, rtol=1e-12, atol=0)


@given(
    seed=st.integers(0, 2**31),
    count=st.integers(0, 150),
    spread=st.floats(0.1, 10),
    threshold=st.sampled_from([0, 0.1, 0.5, 1]),
    classes=st.sampled_from([1, 3, 99]),
    max_keep=st.integers(0, 160),
)
def test_labels_ties_and_max_keep(seed, count, spread, threshold, classes, max_keep):
    torch.manual_seed(seed)
    boxes, scores = random_boxes(count, spread=spread), torch.randint(9, (count,)).double() / 8
    labels = torch.randint(classes, (count,)) * 2**40 - 7
    ious = dp_kernels.box_iou_3d(boxes, boxes) * (labels == labels[:, None])
    indices, lowered = (x[:max_keep] for x in plain_loop(ious.tolist(), scores, threshold))
    got = batched_soft_nms_3d(boxes[None], scores[None], threshold, max_keep, labels=labels[None])
    padding = 0, max_keep - len(indices)
    assert_close(got[0][0], torch.nn.functional.pad(indices, padding, value=-1))
    assert_close(got[1][0], torch.nn.functional.pad(lowered, padding), rtol=1e-12, atol=0)
    assert got[2].tolist() == [len(indices)]


@pytest.mark.parametrize(
    ("batch", "count", "max_keep"),
    [(5, 300, 9), (1, 9001, 4), (2, 7, 9), (2, 0, 3), (0, 5, 3), (2, 5, 0)],
)
def test_batches(batch, count, max_keep, target):
    boxes, scores = random_boxes(batch, count).float(), torch.randint(1, 6, (batch, count)) / 5
    scores[:, :-800] /= 2  # the best are a thread's last
    options = {"labels": torch.randint(3, (batch, count), dtype=torch.int8), "method": "gaussian"}
    got = run_on(target, batched_soft_nms_3d, boxes, scores, 0, max_keep, **options)
    assert_close(got, reference.batched_soft_nms_3d(boxes, scores, 0, max_keep, **options))


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 0, -1])
def test_odd_boxes_and_scores(value, target):
    boxes, scores = random_boxes(24), torch.rand(24)
    boxes[:7].fill_diagonal_(value)
    scores[7:9] = value
    got = run_on(target, soft_nms_3d, boxes, scores, 0.05, min_score=0)
    assert_close(got, reference.soft_nms_3d(boxes, scores, 0.05, min_score=0))
    kept = dict(zip(*(x.tolist() for x in got), strict=True))
    assert kept[3] == scores[3] and (7 in kept) == (value > 0)


def test_threads_change_nothing():
    boxes, scores = random_boxes(2, 900, spread=5), torch.rand(2, 900)
    labels = torch.randint(5, (2, 900))

    def run():
        one = soft_nms_3d(boxes[0], scores[0], 0.1, labels=labels[0])
        return one, batched_soft_nms_3d(boxes, scores, 0.1, 900, labels=labels)

    assert_close(on_threads(1, run), on_threads(3, run), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("iou_threshold", 50),
        ("iou_threshold", [0.1, 0.2]),
        ("method", "hard"),
        ("sigma", 0),
        ("sigma", math.nan),
        ("min_score", -1),
        ("scores", torch.ones(4)),
        ("scores", torch.ones(3, requires_grad=True)),
    ],
)
def test_a_bad_argument_is_named(name, value):
    arguments = {"boxes": THREE, "scores": torch.ones(3), "iou_threshold": 0.3}
    with pytest.raises((TypeError, ValueError), match=f"^soft_nms_bev: .*{name}"):
        soft_nms_bev(**arguments | {name: value})

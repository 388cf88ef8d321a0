import math
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import dp_kernels
from dp_kernels import box_iou_bev, nms_3d, nms_bev, nms_center, nms_circle, reference
from tests.kernels.hard_pairs import KINDS, hard_pairs
from tests.kernels.helpers import footprint, greedy_nms, random_boxes

RULES = ["bev", "3d", "center", "circle"]
WINDOW = (2.0, 1.5)


def arguments(rule, boxes, scores, threshold):
    limit = {"center": WINDOW, "circle": 1.25}.get(rule)
    return (boxes[..., :2], scores, limit) if limit else (boxes, scores, threshold)


@cache
def batched_case(rule, batch, count, threshold, max_keep, labelled):
    """Inputs and the reference's result, which is slow to compute and so shared by all targets."""
    boxes, scores = random_boxes(batch, count), torch.randint(20, (batch, count)).float()
    labels = torch.randint(3, (batch, count)) if labelled else None
    with torch.utils._python_dispatch._disable_current_modes():
        want = getattr(reference, f"batched_nms_{rule}")(
            *arguments(rule, boxes, scores, threshold), max_keep, labels=labels
        )
    return boxes, scores, labels, want


@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize(
    ("batch", "count", "threshold", "max_keep"),
    [(2, 300, 0.1, 400), (4, 300, 0.3, 7), (2, 0, 0.5, 3), (0, 5, 0.5, 3), (2, 5, 0.5, 0)],
)
@pytest.mark.parametrize("rule", RULES)
def test_batched_is_the_reference(rule, batch, count, threshold, max_keep, labelled, target):
    boxes, scores, labels, want = batched_case(rule, batch, count, threshold, max_keep, labelled)
    for dtype in (torch.float32, torch.float64):
        got = getattr(dp_kernels, f"batched_nms_{rule}")(
            *arguments(rule, boxes.to(target, dtype), scores.to(target), threshold),
            max_keep,
            labels=labels.to(target) if labelled else None,
        )
        assert_close(got, want, check_device=False)


@pytest.mark.parametrize("count", [0, 1, 33, 257])
@pytest.mark.parametrize("rule", RULES)
def test_single_is_the_reference(rule, count, target):
    boxes, scores = random_boxes(count, spread=2), torch.rand(count)
    want = getattr(reference, f"nms_{rule}")(*arguments(rule, boxes, scores, 0.2))
    given = arguments(rule, boxes.float().to(target), scores.to(target), 0.2)
    assert_close(getattr(dp_kernels, f"nms_{rule}")(*given), want, check_device=False)


def test_against_shapely(target):
    boxes, scores = random_boxes(120, spread=2), torch.randint(9, (120,)).float()
    shapes = [footprint(*box) for box in boxes.tolist()]
    suppresses = torch.tensor(
        [[(p & q).area > 0.25 * (p | q).area for q in shapes] for p in shapes]
    )
    kept = nms_bev(boxes.float().to(target), scores.to(target), 0.25)
    assert kept.tolist() == greedy_nms(suppresses, scores)


@pytest.mark.parametrize(("spread", "max_keep"), [(6, 5000), (60, 5000), (60, 2500), (60, 100)])
def test_thousands_of_boxes_of_all_sizes(spread, max_keep, target):
    boxes, scores = random_boxes(4500, spread=spread).float(), torch.randint(999, (4500,)).float()
    boxes[::50, 3] *= 30
    boxes[7, 0], boxes[8, 3:5], boxes[9, 4] = 1e30, 1e30, math.nan
    labels = torch.randint(2, (4500,))
    suppresses = (reference_iou(boxes) > 0.05) & (labels[:, None] == labels)
    want = greedy_nms(suppresses, scores)[:max_keep]
    boxes, scores, labels = (t[None].to(target) for t in (boxes, scores, labels))
    kept, count = dp_kernels.batched_nms_bev(boxes, scores, 0.05, max_keep, labels=labels)
    assert kept[0].tolist() == want + [-1] * (max_keep - len(want)) and count == len(want)


def reference_iou(boxes):
    """The CPU kernel's matrix, also while the emulator stands in for it."""
    with torch.utils._python_dispatch._disable_current_modes():
        return box_iou_bev(boxes, boxes)


def test_a_suppressed_box_suppresses_nothing_along_a_chain(target):
    boxes = torch.tensor([0.0, 0, 0, 2, 2, 2, 0]).repeat(2100, 1)
    boxes[:, 0] = torch.arange(2100)
    kept = nms_3d(boxes.to(target), torch.ones(2100, device=target), 0.3)
    assert kept.tolist() == list(range(0, 2100, 2))


@pytest.mark.parametrize(("threshold", "kept"), [(0.5, [0, 1, 2]), (0.4999, [0, 2]), (0, [0, 2])])
def test_only_an_iou_above_the_threshold_suppresses(threshold, kept, target):
    half_of_it, on_top = [0, 0, 0, 1, 2, 2, 0], [0, 0, 2, 2, 2, 2, 0]
    boxes = torch.tensor([[0.0, 0, 0, 2, 2, 2, 0], half_of_it, on_top], device=target)
    scores = torch.ones(3, device=target)
    assert nms_3d(boxes, scores, threshold).tolist() == kept
    assert nms_bev(boxes, scores, threshold).tolist() == kept[:-1]


@pytest.mark.parametrize("kind", KINDS)
def test_the_decision_turns_on_the_last_bit_of_the_iou(kind, target):
    scores = torch.ones(2, device=target)
    for pair in torch.stack(hard_pairs(kind, 12), dim=1):
        iou = reference_iou(pair)[0, 1]
        assert nms_bev(pair.to(target), scores, float(iou)).tolist() == [0, 1]
        if iou > 1e-6:
            just_below = float(iou.nextafter(torch.zeros(())))
            assert nms_bev(pair.to(target), scores, just_below).tolist() == [0]


@given(
    cells=st.lists(st.tuples(*[st.integers(0, 4)] * 4), max_size=40),
    threshold=st.sampled_from([0, 0.2, 0.25, 1 / 3, 0.5, 1]),
)
def test_ties_of_score_and_overlap_on_a_lattice(cells, threshold, target):
    x, y, extra, scores = torch.tensor(cells).reshape(-1, 4).double().T
    across = torch.minimum((x + extra + 1)[:, None], x + extra + 1) - torch.maximum(x[:, None], x)
    shared = across.clamp(min=0) * (2 - (y[:, None] - y).abs()).clamp(min=0)
    suppresses = shared / (2 * (extra[:, None] + extra + 2) - shared) > threshold
    boxes = torch.stack([x + (extra + 1) / 2, y, x, extra + 1, x * 0 + 2, x + 1, x * 0], dim=1)
    kept = nms_bev(boxes.float().to(target), scores.to(target), threshold)
    assert kept.tolist() == greedy_nms(suppresses, scores)


def test_the_window_is_a_strict_rectangle(target):
    centers = [[0, 0], [2, 0], [0, -1.5], [-1.99, 1.49], [math.nan, 0], [math.inf, 0]]
    centers = torch.tensor(centers + centers[-2:], device=target)
    scores = torch.ones(8, device=target)
    assert nms_center(centers, scores, WINDOW).tolist() == [0, 1, 2, 4, 5, 6, 7]
    assert nms_center(centers, scores, (math.inf, 1)).tolist() == [0, 2, 3, 4, 5, 6, 7]


def test_the_circle_includes_its_edge(target):
    centers = [[0, 0], [3, 4], [-5, 0], [4, -3.001], [math.nan, 0], [math.inf, 0], [0, 0]]
    centers = torch.tensor(centers + centers[-3:-1], device=target)
    scores = torch.ones(9, device=target)
    assert nms_circle(centers, scores, 5).tolist() == [0, 3, 4, 5, 7, 8]
    assert nms_circle(centers, scores, 0).tolist() == [0, 1, 2, 3, 4, 5, 7, 8]
    assert nms_circle(centers, scores, math.inf).tolist() == [0, 4, 5, 7, 8]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_circles_decision_turns_on_the_last_bit_of_the_distance(dtype, target):
    for pair in torch.randn(20, 2, 2, dtype=dtype):
        distance, scores = np.sqrt((pair[0] - pair[1]).square().sum().numpy()), pair.new_ones(2)
        given = pair.to(target), scores.to(target)
        assert nms_circle(*given, float(distance)).tolist() == [0]
        assert nms_circle(*given, float(np.nextafter(distance, -distance))).tolist() == [0, 1]


@pytest.mark.parametrize("outlier", [0, 1e9], ids=["grid", "hierarchy"])
@pytest.mark.parametrize("rule", ["center", "circle"])
def test_more_centres_are_kept_than_a_scan_takes(rule, outlier):
    centers, scores = torch.randint(400, (7000, 2)).double(), torch.randint(99, (7000,)).float()
    centers[0] += outlier
    limit, norm = {"center": ((3, 3), math.inf), "circle": (2, 2)}[rule]  # both meet exact ties
    want = greedy_nms(
        torch.cdist(centers, centers, norm, "donot_use_mm_for_euclid_dist") <= 2, scores
    )
    nms = getattr(dp_kernels, f"nms_{rule}")
    assert len(want) > 4200 and nms(centers, scores, limit).tolist() == want
    assert nms(centers.float(), scores, limit).tolist() == want


LIMITS = {"center": [(2.0, 1.5), (0, 0), (0.3, 4)], "circle": [1.5, 0, 0.4]}


@pytest.mark.parametrize("unused", [0, 300])
@pytest.mark.parametrize("rule", RULES)
def test_a_limit_for_each_label_is_a_loop_over_the_labels(rule, unused, target):
    boxes, scores = random_boxes(2, 150).float(), torch.rand(2, 150)
    boxes, labels = arguments(rule, boxes, scores, 0)[0], torch.randint(3, (2, 150))
    limits = LIMITS.get(rule, [0.1, 1, 0.45])
    given = [t.to(target) for t in (boxes, scores, labels + unused)]
    all_limits = limits[:1] * unused + limits
    kept, counts = getattr(dp_kernels, f"batched_nms_{rule}")(
        *given[:2], all_limits, 150, labels=given[2]
    )
    for b in range(2):
        want = []
        for label, limit in enumerate(limits):
            (own,) = (labels[b] == label).nonzero().T
            want += own[
                getattr(reference, f"nms_{rule}")(boxes[b, own], scores[b, own], limit)
            ].tolist()
        want.sort(key=lambda i: -scores[b, i])
        assert kept[b, : counts[b]].tolist() == want
        for form in (tuple, np.array, torch.tensor):
            single = given[0][b], given[1][b], form(all_limits)
            assert getattr(dp_kernels, f"nms_{rule}")(*single, labels=given[2][b]).tolist() == want


@pytest.mark.parametrize("label", [-1, 2, 2**40])
@pytest.mark.real_gpu
def test_a_label_without_a_limit_is_an_error(label, target, request):
    boxes, labels = torch.rand(2, 3, 7, device=target), torch.tensor([[0, 1, 1], [0, 1, label]])
    with pytest.raises(RuntimeError, match="a limit for each label"):
        nms_bev(boxes[1], boxes[1, :, 0], [0.1, 0.2], labels=labels[1].to(target))
    if request.node.callspec.params["target"] != "cpu":
        _, counts = dp_kernels.batched_nms_bev(
            boxes, boxes[..., 0], [1, 1], 3, labels=labels.to(target)
        )
        assert counts.tolist() == [3, -1]
    with pytest.raises(TypeError, match="with labels, a sequence"):
        nms_bev(boxes[0], boxes[0, :, 0], [0.1, 0.2])


@pytest.mark.parametrize("count", [90, 3000, 20_000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
def test_the_order_is_that_of_a_stable_sort(dtype, count):
    odd = torch.tensor(
        [0.0, -0.0, math.nan, -math.nan, math.inf, -math.inf, 1e-42, -1e-42], dtype=dtype
    )
    scores = torch.cat([torch.randn(count, dtype=dtype), odd.repeat(3)])[torch.randperm(count + 24)]
    kept = nms_center(torch.zeros(len(scores), 2), scores, (0, 0))
    assert torch.equal(kept, scores.argsort(descending=True, stable=True))


def test_labels_are_compared_whole(target):
    boxes = torch.tensor([[5e6, 5e6, 0, 0.1, 0.1, 0.1, 1]], device=target).repeat(5, 1)
    labels = torch.tensor([2**62, 2**62 + 1, 0, -(2**32), 2**62], device=target)
    assert nms_3d(boxes, boxes[:, 0], 0.9, labels=labels).tolist() == [0, 1, 2, 3]


def test_empty_boxes_and_odd_scores(target):
    boxes = torch.ones(6, 7, device=target)
    boxes[3, 4], boxes[4, 6], boxes[5, 0] = 0, math.nan, 9
    scores = torch.tensor([math.inf, math.nan, 1, 2, 2, -math.inf], device=target)
    assert nms_bev(boxes, scores, 0).tolist() == [1, 3, 4, 5]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_leaves_no_duplicates(dtype, target):
    boxes = torch.tensor([[0, 0, 0, 900, 900, 900, 0.5]] * 2, dtype=dtype, device=target)
    assert nms_3d(boxes, boxes[:, 0], 0.99).tolist() == [0]


MEMORY_SCRIPT = """
import re, sys, torch, dp_kernels
places = torch.cartesian_prod(torch.arange(400.0), torch.arange(250.0), torch.zeros(1)) * 5
boxes = torch.cat([places, torch.ones(100_000, 3) * 3, torch.rand(100_000, 1)], 1).repeat(2, 1)
boxes, scores = boxes.to(sys.argv[1]), torch.rand(200_000).to(sys.argv[1])
def peak():
    host = int(re.findall("VmHWM:(.*)kB", open("/proc/self/status").read())[0]) * 1024
    return torch.cuda.max_memory_allocated() if boxes.is_cuda else host
before = peak()
kept = dp_kernels.nms_3d(boxes, scores, 0.5)
print(peak() - before)
best = torch.arange(100_000, device=kept.device) + 100_000 * scores.view(2, -1).argmax(0)
assert torch.equal(kept.sort().values, best.sort().values) and (scores[kept].diff() <= 0).all()
"""


def test_200_000_boxes_take_little_memory(device):
    assert 0 < int(subprocess.check_output([sys.executable, "-c", MEMORY_SCRIPT, device])) < 2**28

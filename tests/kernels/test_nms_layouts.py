"""The CPU's NMS gives exactly the greedy result where it searches a grid or a hierarchy.

It uses the grid for 700 or more boxes that are evenly spread. It uses the hierarchy once a linear
scan has become slow: for thousands of boxes, or after a few dozen whose bounding circles all
intersect. The oracle compares every pair.
"""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dp_kernels
from dp_kernels import reference
from tests.kernels.hard_pairs import KINDS, hard_pairs
from tests.kernels.helpers import greedy_nms
from tests.kernels.nms_layouts import LAYOUTS, crossing, spread

each_layout = pytest.mark.parametrize("layout", LAYOUTS)


def assert_greedy(rule, boxes, scores, thresholds, labels=None):
    iou = getattr(dp_kernels, f"box_iou_{rule}")(boxes, boxes)
    if labels is not None:
        iou *= labels[:, None] == labels
    for threshold in thresholds:
        kept = getattr(dp_kernels, f"nms_{rule}")(boxes, scores, threshold, labels=labels)
        assert kept.tolist() == greedy_nms(iou > threshold, scores), threshold


def with_near_copies(boxes):
    """Adds a slightly changed copy of each box, so that IoUs of every size occur."""
    noise = torch.randn(boxes.shape, dtype=boxes.dtype) * torch.rand(len(boxes), 1) * 0.3
    length, width = boxes[:, 3:5].amax(1), boxes[:, 3:5].amin(1)
    scales = torch.stack([width, width, boxes[:, 5], *boxes[:, 3:6].T, width / length], dim=1)
    return torch.cat([boxes, boxes + noise * scales])


def after_crossing_boxes(boxes, scores):
    """Puts first 200 boxes on which the linear scan gives up."""
    return torch.cat([crossing(200).to(boxes), boxes]), torch.cat([torch.full((200,), 9), scores])


@each_layout
@pytest.mark.parametrize("rule", ["bev", "3d"])
def test_thousands_of_boxes(rule, layout):
    boxes, scores = after_crossing_boxes(with_near_copies(layout(1000)), torch.rand(2000))
    assert_greedy(rule, boxes, scores, [0, 1e-4, 0.1, 0.7, 1])


@pytest.mark.parametrize("rule", ["bev", "3d"])
@pytest.mark.parametrize("stretch", [(1, 1), (50, 50), (100, 0), (0, 100), (1e30, 1e30)])
@pytest.mark.parametrize("offset", [0, -5e6])
def test_evenly_spread_boxes(rule, stretch, offset):
    """The boxes are squares, whose corners reach their bounding circles along the grid's axes."""
    boxes = spread(750).double()
    boxes[:, :2] = boxes[:, :2] * torch.tensor(stretch) + offset
    boxes[:, 3:5], boxes[:, 6] = 3, math.pi / 4
    neighbours = boxes.clone()
    neighbours[::2, 0] += 4.24 * torch.rand(375) ** 0.1
    neighbours[1::2, 1] += 4.24 * torch.rand(375) ** 4
    boxes[:3, 3] = torch.tensor([0, math.nan, math.inf])
    assert_greedy(rule, torch.cat([boxes, neighbours]), torch.rand(1500), [0, 0.1, 0.7, 1])


@pytest.mark.parametrize("offset", [5e7, 1e12, 1e39])
def test_the_scan_finds_neighbours_that_float32_would_round_apart(offset):
    boxes = with_near_copies(spread(100).double())
    boxes[:, :6] *= offset / 5e7
    boxes[:, :2] += offset * 3
    assert_greedy("3d", boxes, torch.rand(200), [0, 0.3])


@each_layout
def test_against_the_polygon_clipping_reference(layout):
    boxes, scores = after_crossing_boxes(with_near_copies(layout(60).double()), torch.rand(120))
    want = greedy_nms(reference.box_iou_3d(boxes, boxes) > 0.2, scores)
    assert dp_kernels.nms_3d(boxes, scores, 0.2).tolist() == want


@pytest.mark.parametrize("window", [(4, 3), (3000, 0.1), (0.1, 3000), (math.inf, 0.1), (0, 9)])
@pytest.mark.parametrize(("offset", "farthest"), [(0, 0), (5e6, 5e6), (0, 3e38)])
def test_centres(window, offset, farthest):
    centers, scores = spread(4000)[:, :2] + offset, torch.rand(4000)
    centers[:3, 0] = torch.tensor([math.nan, math.inf, farthest])
    x, y = centers.T
    suppresses = ((x[:, None] - x).abs() < window[0]) & ((y[:, None] - y).abs() < window[1])
    assert dp_kernels.nms_center(centers, scores, window).tolist() == greedy_nms(suppresses, scores)


@pytest.mark.parametrize("side", [math.inf, 1e30, 5000, 4999])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_window_that_spans_the_centres_along_one_axis_or_just_fails_to(side, axis):
    """Over 2,048 float64 centres are kept, so the scan gives up."""
    along, across = 4999.0 * torch.randint(2, (3000,)), 9000 * torch.rand(3000)
    along[:2] = torch.tensor([math.nan, math.inf])
    centers, scores = torch.stack([along, across], dim=1).double(), torch.rand(3000)
    x, y = centers.T
    want = greedy_nms(((x[:, None] - x).abs() < side) & ((y[:, None] - y).abs() < 1), scores)
    window = (1, side) if axis else (side, 1)
    assert dp_kernels.nms_center(centers.roll(axis, 1), scores, window).tolist() == want
    assert len(want) > 2100


@pytest.mark.parametrize("window", [(1, math.inf), (1e30, 1)])
def test_a_million_centres_with_an_endless_window(window):
    """To compare every pair would take an hour."""
    places = torch.arange(1_000_000)
    centers = torch.stack([0.75 * places, 1e6 * torch.rand(1_000_000)], dim=1)
    kept = dp_kernels.nms_center(centers.roll(window.index(1), 1), -places.float(), window)
    assert torch.equal(kept, places[::2])


@pytest.mark.parametrize("kind", KINDS)
def test_the_bounds_never_hide_an_iou_just_above_the_threshold(kind):
    """A hundred copies of each box fill whole leaves, whose bounds are then as tight as can be."""
    for pair in torch.stack(hard_pairs(kind, 6), dim=1).double():
        iou = dp_kernels.box_iou_3d(pair, pair)[0, 1]
        just_below = float(iou.nextafter(iou * 0))
        boxes, scores = after_crossing_boxes(pair.repeat_interleave(100, 0), torch.ones(200))
        assert_greedy("3d", boxes, scores, [just_below, float(iou)])


ODD_VALUES = [math.nan, math.inf, -math.inf, 0, -1, 1e-300, 1e-95, 1e-40, 1e30, 1e95, -1e308, 1e308]


@settings(max_examples=60)
@given(
    layout=st.sampled_from(LAYOUTS),
    seed=st.integers(0, 2**31),
    rule=st.sampled_from(["bev", "3d"]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    scale=st.sampled_from([1, 1e-25, 1e25, 1e-90, 1e85]),
    offset=st.sampled_from([0, 5e6, 1e15]),
    odd_values=st.lists(st.sampled_from(ODD_VALUES), max_size=30),
    threshold=st.sampled_from([0, 1e-9, 0.01, 0.3, 0.9]),
    order=st.sampled_from(["random", "tied", "along x"]),
)
def test_any_scale_with_degenerate_boxes(
    layout, seed, rule, dtype, scale, offset, odd_values, threshold, order
):
    torch.manual_seed(seed)
    boxes = with_near_copies(layout(200).double())
    scores = {"random": torch.rand(400), "tied": torch.zeros(400), "along x": -boxes[:, 0].abs()}
    boxes, scores = after_crossing_boxes(boxes, scores[order])
    boxes[:, :3] += offset
    boxes[:, :6] *= scale
    for value in odd_values:  # each goes to two equal boxes, which may then suppress each other
        row = int(torch.randint(200, 599, ()))
        boxes[row, torch.randint(7, ())] = value
        boxes[row + 1] = boxes[row]
    assert_greedy(rule, boxes.to(dtype), scores, [threshold])


@pytest.mark.parametrize(
    "values", [[0, 1], range(300), [-(2**63), -1, 0, 2**11, 2**40, 2**63 - 1]], ids=len
)
@pytest.mark.parametrize("max_keep", [1, 40, 1500, 3000])
def test_labels_and_max_keep(values, max_keep):
    """The best boxes of the second sample are copies, so its first few do not fill `max_keep`."""
    boxes = torch.stack([with_near_copies(crossing(1500)) for _ in range(2)])
    scores = torch.rand(2, 3000)
    labels = torch.tensor(values)[torch.randint(len(values), (2, 1500))].repeat(1, 2)
    best = scores[1] > 0.7
    boxes[1, best], labels[1, best] = boxes[1, 0].clone(), 0
    kept, counts = dp_kernels.batched_nms_bev(boxes, scores, 0.3, max_keep, labels=labels)
    suppresses = (dp_kernels.box_iou_bev(boxes, boxes) > 0.3) & (
        labels[..., None] == labels[:, None]
    )
    for b in range(2):
        want = greedy_nms(suppresses[b], scores[b])[:max_keep]
        assert kept[b].tolist() == want + [-1] * (max_keep - len(want)) and counts[b] == len(want)


def test_a_long_chain_in_which_each_box_waits_for_the_next():
    chain = torch.tensor([0.0, 5000, 0, 2, 2, 2, 0]).repeat(100_001, 1)
    chain[:, 0] = torch.arange(100_001)
    kept = dp_kernels.nms_3d(chain, chain[:, 0], 0.3)
    assert kept.tolist() == list(range(100_000, -1, -2))


@pytest.mark.parametrize("threads", [2, 5])
def test_the_result_is_the_same_with_any_number_of_threads(threads):
    boxes, scores, labels = spread(30_000), torch.rand(30_000), torch.randint(4, (30_000,))
    want, before = dp_kernels.nms_bev(boxes, scores, 0.1, labels=labels), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert torch.equal(dp_kernels.nms_bev(boxes, scores, 0.1, labels=labels), want)
    finally:
        torch.set_num_threads(before)

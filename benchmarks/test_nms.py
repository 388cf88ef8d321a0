"""How the CPU's NMS scales with the number of boxes, and with the number of labels."""

from functools import partial

import pytest
import torch

import dp_kernels
from benchmarks.workloads import ON_GPU, sized
from tests.kernels.nms_layouts import LAYOUTS, spread

pytestmark = pytest.mark.skipif(ON_GPU, reason="the GPU's NMS compares all pairs")

RULES = {
    "nms_3d": partial(dp_kernels.nms_3d, iou_threshold=0.1),
    "nms_bev": partial(dp_kernels.nms_bev, iou_threshold=0.1),
    "nms_center": partial(dp_kernels.nms_center, window=(2.0, 1.5)),
}


def scene(op, layout, count, labels=0):
    """The arguments of one call: the boxes or centres, their scores, and labels if any."""
    count = sized(count, count // 100)
    boxes = layout(count)
    detections = boxes[:, :2].contiguous() if op == "nms_center" else boxes
    arguments = [detections, torch.rand(count)]
    return [*arguments, torch.randint(labels, (count,))] if labels else arguments


def run(op, detections, scores, labels=None):
    return RULES[op](detections, scores, labels=labels)


@pytest.mark.parametrize(
    ("op", "layout", "labels"),
    [("nms_3d", layout, 0) for layout in LAYOUTS]
    + [("nms_bev", spread, 1000), ("nms_center", spread, 0)],
)
def test_ten_times_the_boxes(op, layout, labels, race):
    """Beside a million boxes, it times the same layout with a tenth and a hundredth as many."""
    smaller = {count: scene(op, layout, count, labels) for count in (100_000, 10_000)}
    race(
        f"{op} {layout.__name__} 1,000,000" + (f", {labels:,} labels" if labels else ""),
        partial(run, op),
        {},
        scene(op, layout, 1_000_000, labels),
        besides={f"{count:,} boxes": partial(run, op, *given) for count, given in smaller.items()},
    )


def loop_over_labels(op, detections, scores, labels):
    """Groups the boxes with one sort, which is quicker than a mask for each label."""
    groups = labels.argsort(stable=True).split(labels.bincount().tolist())
    kept = torch.cat([group[run(op, detections[group], scores[group])] for group in groups])
    return kept[scores[kept].argsort(descending=True, stable=True)]


@pytest.mark.parametrize("op", RULES)
@pytest.mark.parametrize("count", [10_000, 100_000])
def test_a_thousand_labels(count, op, race):
    detections, _, labels = scene(op, spread, count, 1000)
    scores = torch.randperm(len(labels)).float()  # distinct, as the loop breaks ties otherwise
    race(
        f"{op} {count:,}, 1,000 labels",
        partial(run, op),
        {"a loop over the labels": partial(loop_over_labels, op)},
        [detections, scores, labels],
        tolerance=0,
    )

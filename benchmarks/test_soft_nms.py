"""Soft NMS, against the plain loop in PyTorch over our IoU and over that of torchvision."""

from functools import partial

import pytest
import torch

from benchmarks.test_boxes import clustered, given_torchvision, torchvision_bev
from benchmarks.workloads import DEVICE, ON_GPU, sized
from dp_kernels import box_iou_bev, soft_nms_3d, soft_nms_bev
from tests.kernels.nms_layouts import clusters, spread, stacked

SIGMA = 0.5
MIN_SCORE = 0.001


def loop(boxes, scores, threshold, method, overlap):
    """Compares each kept box with those that are left, and returns each box's last score."""
    final, waiting = torch.zeros_like(scores), torch.arange(len(scores), device=scores.device)
    while len(waiting):
        score, best = scores.max(0, keepdim=True)
        final[waiting[best]] = score
        iou = overlap(boxes[best], boxes)[0]
        factor = torch.exp(iou.square() / -SIGMA) if method == "gaussian" else 1 - iou
        scores = (scores * factor.where(iou > threshold, 1)).index_fill_(0, best, 0)
        left = (scores > MIN_SCORE).nonzero()[:, 0]
        boxes, scores, waiting = (x.index_select(0, left) for x in (boxes, scores, waiting))
    return final


@pytest.mark.parametrize(
    ("count", "method", "threshold"),
    [(4096, "linear", 0.3), (4096, "gaussian", 0), (320, "linear", 0.3)],
)
def test_soft_nms(count, method, threshold, race):
    boxes = clustered(sized(count, 128))
    scores = 0.01 + 0.99 * torch.rand(len(boxes)).to(DEVICE)
    plain = partial(loop, threshold=threshold, method=method)
    rivals = {"a loop over box_iou_bev": partial(plain, overlap=box_iou_bev)}
    if not ON_GPU:
        rivals["torchvision"] = given_torchvision(partial(plain, overlap=torchvision_bev))
    race(
        f"soft_nms_bev {count:,}, {method}",
        partial(soft_nms_bev, iou_threshold=threshold, method=method),
        rivals,
        [boxes, scores],
        tolerance=1e-2,  # in float32, the rivals may keep two near-equal scores in the other order
        decode={"ours": lambda kept: torch.zeros_like(scores).scatter(0, *kept)},
    )


@pytest.mark.skipif(ON_GPU, reason="the GPU's soft NMS compares each kept box with all others")
@pytest.mark.parametrize("layout", [spread, clusters, stacked])
def test_ten_times_the_boxes(layout, race):
    def scene(count):
        boxes = layout(sized(count, count // 100))
        return boxes, torch.rand(len(boxes))

    run = partial(soft_nms_3d, iou_threshold=0.1)
    race(
        f"soft_nms_3d {layout.__name__} 100,000",
        run,
        {},
        scene(100_000),
        besides={f"{count:,} boxes": partial(run, *scene(count)) for count in (10_000, 1000)},
    )

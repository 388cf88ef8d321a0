"""The rival is torchvision's rotated IoU, with heights and a greedy sweep added where needed."""

import numpy as np
import pytest
import torch
import torchvision
from packaging.version import Version

import dp_kernels
from benchmarks.workloads import DEVICE, ON_GPU

HAS_RIVAL = Version(torchvision.__version__) >= Version("0.29")
CAR = torch.tensor([3.9, 1.6, 1.56])
NOISE = torch.tensor([0.5, 0.5, 0.1, 0.2, 0.1, 0.1, 0.2])


def clustered(count):
    places = torch.rand(64, 3) * torch.tensor([70, 80, 0])
    cars = torch.cat([places, CAR.expand(64, 3), torch.rand(64, 1) * 2 * torch.pi], dim=1)
    return (cars.repeat(count // 64, 1) + torch.randn(count, 7) * NOISE).to(DEVICE)


def dense(count):
    noise = torch.randn(count, 7) * torch.cat([NOISE[:6], torch.tensor([2])])
    return (torch.cat([torch.zeros(3), CAR, torch.zeros(1)]) + noise).to(DEVICE)


def rival_iou_bev(a, b):
    a, b = (torch.cat([t[:, :2], t[:, 3:5], -t[:, 6:].rad2deg()], dim=1) for t in (a, b))
    return torchvision.ops.box_iou(a, b, fmt="cxcywhr")


def rival_iou_3d(a, b):
    iou, a = rival_iou_bev(a, b), a[:, None]
    area = iou / (1 + iou) * (a[..., 3:5].prod(-1) + b[..., 3:5].prod(-1))
    top = torch.minimum(a[..., 2] + a[..., 5] / 2, b[..., 2] + b[..., 5] / 2)
    bottom = torch.maximum(a[..., 2] - a[..., 5] / 2, b[..., 2] - b[..., 5] / 2)
    shared = area * (top - bottom).clamp(min=0)
    return shared / (a[..., 3:6].prod(-1) + b[..., 3:6].prod(-1) - shared)


def rival_nms(boxes, scores):
    kept = np.full(scores.shape, -1)
    for row, sample, order in zip(kept, boxes, scores.argsort(descending=True), strict=True):
        clashes = (rival_iou_3d(sample[order], sample[order]) > 0.1).cpu().numpy()
        struck, count = np.zeros(len(order), dtype=bool), 0
        for rank, index in enumerate(order.tolist()):
            if not struck[rank]:
                struck |= clashes[rank]
                row[count], count = index, count + 1
    return torch.from_numpy(kept).to(boxes.device)


@pytest.mark.parametrize("workload", [clustered, dense])
@pytest.mark.parametrize(
    ("op", "rival"), [("box_iou_bev", rival_iou_bev), ("box_iou_3d", rival_iou_3d)]
)
def test_pairwise_iou(op, rival, workload, race):
    count = 4096 if ON_GPU else 1024
    title = f"{op} {workload.__name__} {count} x {count}"
    race(
        title,
        getattr(dp_kernels, op),
        HAS_RIVAL and rival,
        workload(2 * count).chunk(2),
        tolerance=1e-2,
    )


@pytest.mark.parametrize(("batch", "count"), [(1, 4096), (16, 1024)])
def test_nms(batch, count, race):
    boxes = torch.stack([clustered(count) for _ in range(batch)])
    race(
        f"batched_nms_3d {batch} x {count}",
        lambda boxes, scores: dp_kernels.batched_nms_3d(boxes, scores, 0.1, count)[0],
        HAS_RIVAL and rival_nms,
        [boxes, torch.rand(batch, count, device=DEVICE)],
        tolerance=0,
    )

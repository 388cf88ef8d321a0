"""The rival is torchvision on the CPU, and mmcv on a GPU. That of circle NMS is a loop in numba."""

from functools import partial
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import pytest
import torch
import torchvision
from packaging.version import Version

import dp_kernels
from benchmarks import mmcv_ops
from benchmarks.absent import not_installed
from benchmarks.workloads import DEVICE, ON_GPU, sized
from dp_kernels import reference
from dp_kernels.convert import to_torchvision

CAR = torch.tensor([3.9, 1.6, 1.56])
NOISE = torch.tensor([0.5, 0.5, 0.1, 0.2, 0.1, 0.1, 0.2])
THRESHOLD = 0.1


def clustered(count):
    places = torch.rand(64, 3) * torch.tensor([70, 80, 0])
    cars = torch.cat([places, CAR.expand(64, 3), torch.rand(64, 1) * 2 * torch.pi], dim=1)
    return (cars.repeat(count // 64, 1) + torch.randn(count, 7) * NOISE).to(DEVICE)


def dense(count):
    noise = torch.randn(count, 7) * torch.cat([NOISE[:6], torch.tensor([2])])
    return (torch.cat([torch.zeros(3), CAR, torch.zeros(1)]) + noise).to(DEVICE)


def given_torchvision(rival):
    if Version(torchvision.__version__) < Version("0.29"):
        return not_installed("rotated boxes need `pip install 'torchvision>=0.29'`")
    return rival


def torchvision_bev(a, b):
    return torchvision.ops.box_iou(to_torchvision(a), to_torchvision(b), fmt="cxcywhr")


def torchvision_3d(a, b):
    iou, a = torchvision_bev(a, b), a[:, None]
    area = iou / (1 + iou) * (a[..., 3:5].prod(-1) + b[..., 3:5].prod(-1))
    top = torch.minimum(a[..., 2] + a[..., 5] / 2, b[..., 2] + b[..., 5] / 2)
    bottom = torch.maximum(a[..., 2] - a[..., 5] / 2, b[..., 2] - b[..., 5] / 2)
    shared = area * (top - bottom).clamp(min=0)
    return shared / (a[..., 3:6].prod(-1) + b[..., 3:6].prod(-1) - shared)


def torchvision_nms(boxes, scores, threshold):
    """The greedy loop, which compares each kept box with those that are left."""
    kept, waiting = [], scores.argsort(descending=True)
    planar = to_torchvision(boxes)
    while len(waiting):
        kept.append(int(waiting[0]))
        iou = torchvision.ops.box_iou(planar[waiting[:1]], planar[waiting[1:]], fmt="cxcywhr")
        waiting = waiting[1:][iou[0] <= threshold]
    return torch.tensor(kept)


@pytest.mark.headline_where(op="box_iou_3d")
@pytest.mark.parametrize("workload", [clustered, dense])
@pytest.mark.parametrize("op", ["box_iou_bev", "box_iou_3d"])
def test_pairwise_iou(op, workload, race):
    count, in_3d = sized(4096 if ON_GPU else 1024, 64), op == "box_iou_3d"
    a, b = workload(2 * count).chunk(2)
    decode = {}
    if not ON_GPU:
        rivals = {"torchvision": given_torchvision(torchvision_3d if in_3d else torchvision_bev)}
    else:
        mmcv = mmcv_ops.load()
        rivals = {"mmcv": mmcv and (mmcv.boxes_iou3d if in_3d else mmcv.boxes_overlap_bev)}
        if not in_3d:  # mmcv gives the shared area, and is not charged for the division
            areas = a[:, None, 3:5].prod(-1) + b[:, 3:5].prod(-1)
            decode["mmcv"] = lambda shared: shared / (areas - shared)
    race(
        f"{op} {workload.__name__} {count} × {count}",
        getattr(dp_kernels, op),
        rivals,
        [a, b],
        tolerance=1e-2,
        decode=decode,
        besides={"writing the output": a.new_empty(count, count).zero_},
    )


@pytest.mark.parametrize("op", ["box_iou_3d", "box_giou_3d", "box_diou_3d"])
def test_aligned(op, race):
    options = {"aligned": True} if op == "box_iou_3d" else {}
    if ON_GPU and op == "box_iou_3d":
        mmcv = mmcv_ops.load()
        rivals = {"mmcv": mmcv and mmcv.diff_iou_rotated_3d}
    else:
        rivals = {"reference": lambda a, b: getattr(reference, op)(a, b, **options)}
    side = sized(256, 8)
    race(
        f"{op} aligned {side**2}",
        lambda a, b: getattr(dp_kernels, op)(a, b, **options),
        rivals,
        dense(2 * side**2).view(2, side, side, 7).unbind(),  # mmcv gives each sample one block
        backward=True,
        tolerance=1e-2,
    )


@pytest.mark.headline_where(count=4096)
@pytest.mark.parametrize(("batch", "count"), [(1, 4096), (16, 1024), (1, 32768)])
def test_nms(batch, count, race):
    count = sized(count, 128)

    def ours(boxes, scores):
        if batch == 1:
            return [dp_kernels.nms_bev(boxes[0], scores[0], THRESHOLD)]
        return dp_kernels.batched_nms_bev(boxes, scores, THRESHOLD, count)[0]

    def as_flags(rows):
        flags = np.array([np.isin(range(count), row.cpu()) for row in rows])
        return torch.from_numpy(flags)

    if ON_GPU:
        name, nms = "mmcv", (mmcv := mmcv_ops.load()) and mmcv.nms3d
    else:
        name, nms = "torchvision", given_torchvision(torchvision_nms)
    race(
        f"nms_bev {batch} × {count}",
        ours,
        {name: nms and (lambda *given: [nms(*x, THRESHOLD) for x in zip(*given, strict=True)])},
        [
            torch.stack([clustered(count) for _ in range(batch)]),
            torch.rand(batch, count).to(DEVICE),
        ],
        # mmcv takes a corner within a centimetre of a box to be inside, so a choice may differ.
        tolerance=0.2 if ON_GPU else 0,
        decode={"ours": as_flags, name: as_flags},
    )


def greedy_circles(centers, scores, radius):
    order, kept = np.argsort(-scores), []
    x, y, is_alive = centers[order, 0], centers[order, 1], np.ones(len(order), np.bool_)
    for i in range(len(order)):
        if is_alive[i]:
            kept.append(order[i])
            for j in range(i + 1, len(order)):
                if is_alive[j] and (x[i] - x[j]) ** 2 + (y[i] - y[j]) ** 2 <= radius**2:
                    is_alive[j] = False
    return np.array(kept)


def numba_circles():
    if not find_spec("numba"):
        return not_installed("run `pip install numba`")
    loop = import_module("numba").njit(greedy_circles)

    def rival(centers, scores, radius):
        return torch.from_numpy(loop(centers.numpy(), scores.numpy(), np.float32(radius)))

    return rival


@pytest.mark.skipif(ON_GPU, reason="its rival runs on the CPU")
@pytest.mark.parametrize(("count", "radius"), [(4096, 2.0), (4096, 0.4), (512, 1.0), (50_048, 0.1)])
def test_nms_circle(count, radius, race):
    count = sized(count, 128)
    rival = numba_circles()
    race(
        f"nms_circle 1 × {count}, radius {radius}",
        lambda centers, scores: dp_kernels.nms_circle(centers, scores, radius),
        {"numba": rival and partial(rival, radius=radius)},
        [clustered(count)[:, :2].contiguous(), torch.randperm(count) / count],
        tolerance=0,
    )

"""What a call of dp_kernels.compat costs beside the op that it wraps, on 1,024 boxes.

The op gets its inputs already in its own form, so it is spared every conversion.
"""

import pytest
import torch

import dp_kernels as dp
from benchmarks.test_boxes import clustered
from benchmarks.test_oriented import tilted
from benchmarks.test_points import lidar_scene
from benchmarks.workloads import DEVICE, ON_GPU, sized
from dp_kernels import convert
from dp_kernels.compat import mmcv, mmdet3d, pcdet, pytorch3d
from tests import null_gpu


def calls():
    """For each name, the wrapper's call and the op's."""
    count = sized(1024, 64)
    (a, b), scores = clustered(2 * count).chunk(2), torch.rand(count, device=DEVICE)
    (flat_a, flat_b), free = map(convert.to_mmcv, (a, b)), (tilted(a), tilted(b))
    corners, level = [convert.oriented_to_corners(x) for x in free], a * (torch.arange(7) < 6).to(a)
    points, cars = (x[None] for x in lidar_scene(sized(120_000, 1280), count))
    standing = cars.double()
    standing[..., 2] -= standing[..., 5] / 2
    rows, centers = (
        torch.cat([a[:, :2], scores[:, None]], dim=1).cpu().numpy(),
        a[None, :, :2].contiguous(),
    )
    return {
        "mmcv.boxes_iou3d": (lambda: mmcv.boxes_iou3d(a, b), lambda: dp.box_iou_3d(a, b)),
        "mmcv.box_iou_rotated": (
            lambda: mmcv.box_iou_rotated(flat_a, flat_b),
            lambda: dp.box_iou_bev(a, b),
        ),
        "mmcv.diff_iou_rotated_3d": (
            lambda: mmcv.diff_iou_rotated_3d(a, b),
            lambda: dp.box_iou_3d(a, b, aligned=True),
        ),
        "mmcv.nms3d": (lambda: mmcv.nms3d(a, scores, 0.1), lambda: dp.nms_bev(a, scores, 0.1)),
        "mmcv.nms3d_normal": (
            lambda: mmcv.nms3d_normal(a, scores, 0.1),
            lambda: dp.nms_bev(level, scores, 0.1),
        ),
        "mmcv.nms_rotated": (
            lambda: mmcv.nms_rotated(flat_a, scores, 0.1)[1],
            lambda: dp.nms_bev(a, scores, 0.1),
        ),
        "mmcv.points_in_boxes_part": (
            lambda: mmcv.points_in_boxes_part(points, standing),
            lambda: dp.points_to_boxes(points, cars),
        ),
        "pcdet.nms_gpu": (
            lambda: pcdet.nms_gpu(a, scores, 0.1)[0],
            lambda: dp.nms_bev(a, scores, 0.1),
        ),
        "mmdet3d.circle_nms": (
            lambda: mmdet3d.circle_nms(rows, 4, count),
            lambda: dp.nms_circle(centers[0], scores, 2),
        ),
        "pytorch3d.box3d_overlap": (
            lambda: pytorch3d.box3d_overlap(*corners)[1],
            lambda: dp.oriented_box_iou(*free),
        ),
    }


NAMES = [
    f"mmcv.{x}"
    for x in [
        "boxes_iou3d",
        "box_iou_rotated",
        "diff_iou_rotated_3d",
        "nms3d",
        "nms3d_normal",
        "nms_rotated",
        "points_in_boxes_part",
    ]
]
NAMES.append("pcdet.nms_gpu")
NAMES.append(pytest.param("pytorch3d.box3d_overlap", marks=pytest.mark.real_gpu))  # it reads values
if not ON_GPU:
    NAMES.append("mmdet3d.circle_nms")


@pytest.mark.parametrize("name", NAMES)
def test_compat(name, race):
    def repeated(call):
        """One call is too short to time."""

        def run():
            for _ in range(sized(19, 0)):
                call()
            return torch.as_tensor(call())

        return run

    wrapper, op = map(repeated, calls()[name])
    race(f"compat.{name}, 20 calls", wrapper, {}, besides={"the op alone": op})
    if not null_gpu.IS_ACTIVE:
        torch.testing.assert_close(wrapper(), op(), check_dtype=False, rtol=0, atol=1e-3)

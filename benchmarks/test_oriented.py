"""The rival for freely rotated boxes is vision3d, which packages PyTorch3D's kernels."""

import pytest
import torch

import dp_kernels
from benchmarks import rival_wheels
from benchmarks.test_boxes import clustered, dense
from benchmarks.workloads import ON_GPU, sized
from dp_kernels import convert


def tilted(boxes):
    """Gives upright boxes a pitch and a roll of σ = 0.1 rad."""
    angles = 0.1 * torch.randn(len(boxes), 2).to(boxes)
    return convert.oriented_from_euler(torch.cat([boxes, angles], dim=1), "ZYX")


@pytest.mark.real_gpu  # vision3d's wheel cannot launch its kernel on the null GPU
@pytest.mark.parametrize("workload", [clustered, dense])
def test_against_vision3d(workload, race):
    count, rival = sized(1024 if ON_GPU else 256, 64), rival_wheels.vision3d()
    boxes = tilted(workload(2 * count)).chunk(2)
    race(
        f"oriented_box_iou {workload.__name__} {count} × {count}",
        dp_kernels.oriented_box_iou,
        {"vision3d": rival and (lambda a, b: rival(a, b)[1])},
        boxes,
        rival_inputs=[convert.oriented_to_corners(x) for x in boxes],
        tolerance=5e-2,  # vision3d is far off on a few pairs
    )


@pytest.mark.parametrize(
    ("workload", "count", "aligned"),
    [(clustered, 1024, False), (dense, 1024, False), (dense, 65536, True)],
)
def test_what_the_backward_costs(workload, count, aligned, race):
    count = sized(count, 64)
    boxes = [x.requires_grad_() for x in tilted(workload(2 * count)).chunk(2)]
    iou = dp_kernels.oriented_box_iou(*boxes, aligned=aligned)
    upstream = torch.randn_like(iou)
    race(
        f"oriented_box_iou {workload.__name__} "
        + (f"aligned {count}" if aligned else f"{count} × {count}, again"),
        lambda a, b: dp_kernels.oriented_box_iou(a.detach(), b.detach(), aligned=aligned),
        {},
        boxes,
        besides={
            "its backward alone": lambda: torch.autograd.grad(
                iou, boxes, upstream, retain_graph=True
            )
        },
    )

"""Finds the boxes that hold each point of a cloud."""

from typing import Any

import torch
from torch import Tensor

from dp_kernels._core.examples import Examples
from dp_kernels.calls import Call, checked
from dp_kernels.checks import Arguments, as_real
from dp_kernels.dispatch import CudaKernel
from dp_kernels.ops import declare


@CudaKernel
def _locate_points(points: Tensor, boxes: Tensor, all: bool) -> Tensor:
    if all:
        return points.new_empty(*points.shape[:-1], boxes.shape[-2], dtype=torch.bool)
    return points.new_empty(points.shape[:-1], dtype=torch.int64)


def _example(make: Examples) -> dict[str, Any]:
    points, boxes = make.sizes((50, 5), (1500, 150))
    return {"points": 6 * make.constant(2, points, 3) - 3, "boxes": make.boxes(2, boxes)}


def _oriented_example(make: Examples) -> dict[str, Any]:
    arguments = _example(make)
    boxes = arguments["boxes"]
    quaternions = make.constant(*boxes.shape[:-1], 4) - 0.5
    return arguments | {"boxes": torch.cat([boxes[..., :6], quaternions], dim=-1)}


@declare(_locate_points, _example)
def points_in_boxes(points: Tensor, boxes: Tensor) -> Tensor:
    """Returns whether each box holds each point, as bool ``[..., P, N]``.

    A point on a face is inside. An empty box holds no point, so zeros serve as padding, and a point
    that is not finite lies in no box. The test is made in float64.

    Args:
        points: ``[..., P, 3]``.
        boxes: ``[..., N, 7]``, as ``[x, y, z, dx, dy, dz, yaw]`` with z at the centre. The leading
            axes broadcast with those of `points`.
    """
    return _locate("points_in_boxes", points, boxes)


@declare(_locate_points, _example)
def points_to_boxes(points: Tensor, boxes: Tensor) -> Tensor:
    """Returns the lowest index of a box that holds each point, or -1, as int64 ``[..., P]``.

    `points_in_boxes` describes the arguments. This never stores that function's result.
    """
    return _locate("points_to_boxes", points, boxes)


@declare(_locate_points, _oriented_example)
def points_in_oriented_boxes(points: Tensor, boxes: Tensor) -> Tensor:
    """`points_in_boxes` for boxes ``[..., N, 10]`` that may pitch and roll.

    A box is ``[x, y, z, dx, dy, dz, qw, qx, qy, qz]``, as `oriented_box_iou` describes.
    """
    return _locate("points_in_oriented_boxes", points, boxes)


@declare(_locate_points, _oriented_example)
def points_to_oriented_boxes(points: Tensor, boxes: Tensor) -> Tensor:
    """`points_to_boxes` for the boxes ``[..., N, 10]`` of `points_in_oriented_boxes`."""
    return _locate("points_to_oriented_boxes", points, boxes)


def _locate(op: str, points: Tensor, boxes: Tensor) -> Tensor:
    call = _check(op, points, boxes)
    if call.derived is None:
        return _run(call, points, boxes)

    # The samples that share their boxes become one cloud, so that no box is indexed twice.
    # The axes along which they do move to `first`:`last`, and then merge with the points' axis.
    last = len(call.derived)
    boxes = boxes[(None,) * (last + 2 - boxes.dim())]
    shared = [axis for axis in range(last) if boxes.shape[axis] == 1]
    first = last - len(shared)
    moved = list(range(first, last))
    points = points.expand(*call.derived, -1, 3).movedim(shared, moved)
    boxes = boxes.movedim(shared, moved).flatten(first, last)
    result = _run(call, points.flatten(first, last), boxes)
    return result.unflatten(first, points.shape[first:-1]).movedim(moved, shared).contiguous()


def _run(call: Call, points: Tensor, boxes: Tensor) -> Tensor:
    given = as_real(points.detach()), as_real(boxes.detach())
    return call.run(_locate_points, *given, call.op.startswith("points_in"))


@checked
def _check(check: Arguments, points: Tensor, boxes: Tensor) -> torch.Size | None:
    check.tensor("points", points, "... P 3")
    check.tensor("boxes", boxes, "... N 10" if "oriented" in check.op else "... N 7")
    return check.broadcast(points=points, boxes=boxes)

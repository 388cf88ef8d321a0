"""Converts boxes ``[..., 7]`` to and from other conventions, in differentiable PyTorch code."""

import math

import torch
from torch import Tensor

from dp_kernels.checks import Arguments

# KITTI's camera has x right, y down and z forward. Without a calibration, boxes are in the frame
# at the same origin with x forward, y left and z up.
_AXES_TO_CAMERA = ((0, -1, 0, 0), (0, 0, -1, 0), (1, 0, 0, 0))


def from_kitti_camera(boxes: Tensor, lidar_to_camera: Tensor | None = None) -> Tensor:
    """Converts KITTI's ``[h, w, l, x, y, z, rotation_y]``, columns 9 to 15 of a label, to boxes.

    (x, y, z) is the centre of the bottom face in the rectified camera frame.

    Args:
        boxes: ``[..., 7]``.
        lidar_to_camera: ``R0_rect @ Tr_velo_to_cam``, 3 × 4 or 4 × 4. The bottom centre and the
            heading are both moved to the LiDAR's frame, and the box stands upright there. The
            LiDAR may face any way, but its z axis must be within 45° of the camera's vertical.
            Without it, the result has x forward, y left and z up from the camera, its yaw is
            -rotation_y - π/2, and overlaps are exactly those in the camera frame.

    Returns:
        ``[..., 7]``, with yaws in [-π, π].
    """
    matrix = _calibration("from_kitti_camera", boxes, lidar_to_camera)
    to_lidar = torch.linalg.inv(matrix[:, :3])
    x, y, z = _transform(to_lidar, boxes[..., 3:6] - matrix[:, 3]).to(boxes.dtype).unbind(-1)
    height, width, length, *_, rotation = boxes.unbind(-1)
    yaw = _transform_angle(_heading_matrix(to_lidar), -rotation)
    return torch.stack(
        [x, y, z + _signed_rise(matrix, height / 2), length, width, height, yaw], dim=-1
    )


def to_kitti_camera(boxes: Tensor, lidar_to_camera: Tensor | None = None) -> Tensor:
    """Converts boxes ``[..., 7]`` to KITTI's ``[h, w, l, x, y, z, rotation_y]``.

    This is the inverse of `from_kitti_camera`, which describes `lidar_to_camera`.
    """
    matrix = _calibration("to_kitti_camera", boxes, lidar_to_camera)
    x, y, z, length, width, height, yaw = boxes.unbind(-1)
    bottom = torch.stack([x, y, z - _signed_rise(matrix, height / 2)], dim=-1)
    x, y, z = (_transform(matrix[:, :3], bottom) + matrix[:, 3]).to(boxes.dtype).unbind(-1)
    to_camera = torch.linalg.inv(_heading_matrix(torch.linalg.inv(matrix[:, :3])))
    return torch.stack([height, width, length, x, y, z, -_transform_angle(to_camera, yaw)], dim=-1)


def to_corners(boxes: Tensor) -> Tensor:
    """Returns the corners ``[..., 8, 3]`` of boxes ``[..., 7]``.

    The bottom face comes first and then the top, each counter-clockwise as seen from above.

    ::

        1, 5 ┌───────────┐ 0, 4      y
             │     ──►   │           │
        2, 6 └───────────┘ 3, 7      └── x
    """
    _check("to_corners", boxes, "... 7")
    signs = [[x, y, z] for z in (-1, 1) for x, y in ((1, 1), (-1, 1), (-1, -1), (1, -1))]
    x, y, z = (boxes.new_tensor(signs) * boxes[..., None, 3:6] / 2).unbind(-1)
    cos, sin = boxes[..., 6:].cos(), boxes[..., 6:].sin()
    return boxes[..., None, :3] + torch.stack([cos * x - sin * y, sin * x + cos * y, z], dim=-1)


def from_corners(corners: Tensor) -> Tensor:
    """Returns the boxes ``[..., 7]`` that have these corners ``[..., 8, 3]``.

    This is the inverse of `to_corners`, and the boxes must be upright. Corners 0 to 3 go round the
    bottom or the top face in either direction, and 4 to 7 follow them on the other face. The
    heading points from corner 1 to corner 0. Parallel edges are averaged.
    """
    _check("from_corners", corners, "... 8 3", "corners")
    ring = (corners[..., :4, :2] + corners[..., 4:, :2]) / 2
    front_left, back_left, back_right, front_right = ring.unbind(-2)
    forward = ((front_left - back_left) + (front_right - back_right)) / 2
    left = ((front_left - front_right) + (back_left - back_right)) / 2
    height = (corners[..., 4:, 2] - corners[..., :4, 2]).mean(-1).abs()
    yaw = torch.atan2(forward[..., 1], forward[..., 0])
    rest = torch.stack([forward.norm(dim=-1), left.norm(dim=-1), height, yaw], dim=-1)
    return torch.cat([corners.mean(-2), rest], dim=-1)


def from_torchvision(boxes: Tensor) -> Tensor:
    """Converts torchvision's ``cxcywhr`` rectangles ``[..., 5]`` to boxes ``[..., 7]``.

    detectron2's rotated boxes have the same format. The angle is in degrees, counter-clockwise in
    an image whose y points down. x and y keep their values, and each box is one unit high at z = 0.
    """
    _check("from_torchvision", boxes, "... 5")
    return _from_plane(boxes, -math.pi / 180)


def to_torchvision(boxes: Tensor) -> Tensor:
    """Returns the footprints of boxes ``[..., 7]`` as torchvision's ``cxcywhr``, ``[..., 5]``."""
    _check("to_torchvision", boxes, "... 7")
    return _to_plane(boxes, -180 / math.pi)


def from_mmcv(boxes: Tensor, *, clockwise: bool = True) -> Tensor:
    """Converts mmcv's rotated rectangles ``[cx, cy, w, h, radians]`` to boxes ``[..., 7]``.

    Each box is one unit high at z = 0. `clockwise` is the argument of mmcv's `box_iou_rotated` and
    `nms_rotated`. mmcv's 3D ops already use our convention, and need no conversion.
    """
    _check("from_mmcv", boxes, "... 5")
    return _from_plane(boxes, 1 if clockwise else -1)


def to_mmcv(boxes: Tensor, *, clockwise: bool = True) -> Tensor:
    """Returns the footprints of boxes ``[..., 7]`` as mmcv's ``[cx, cy, w, h, radians]``."""
    _check("to_mmcv", boxes, "... 7")
    return _to_plane(boxes, 1 if clockwise else -1)


def _check(function: str, value: Tensor, layout: str, name: str = "boxes") -> Arguments:
    check = Arguments(f"convert.{function}")
    check.tensor(name, value, layout)
    return check


def _calibration(function: str, boxes: Tensor, lidar_to_camera: Tensor | None) -> Tensor:
    check = _check(function, boxes, "... 7")
    if lidar_to_camera is None:
        return boxes.new_tensor(_AXES_TO_CAMERA, dtype=torch.float64)
    is_square = getattr(lidar_to_camera, "shape", None) == (4, 4)
    check.tensor("lidar_to_camera", lidar_to_camera, "4 4" if is_square else "3 4")
    z_axis = lidar_to_camera[:3, 2]
    if not torch.compiler.is_compiling() and z_axis[1].abs() <= z_axis[::2].norm():
        raise ValueError(
            f"convert.{function}: lidar_to_camera must take the LiDAR's z axis to within 45° of "
            f"the camera's vertical, since boxes are upright in both, got {z_axis.tolist()}"
        )
    return lidar_to_camera[:3].double()


def _transform(matrix: Tensor, points: Tensor) -> Tensor:
    """Multiplies the points by the matrix in float64, which neither autocast nor TF32 affects."""
    return points.double() @ matrix.T


def _signed_rise(lidar_to_camera: Tensor, length: Tensor) -> Tensor:
    """Returns a rise of `length` as a change in the LiDAR's z: negative if that points down."""
    return length.where(lidar_to_camera[1, 2] < 0, -length)


def _heading_matrix(camera_to_lidar: Tensor) -> Tensor:
    """Returns the ``[2, 2]`` matrix from the camera's (x, z) directions to the LiDAR's (x, y)."""
    return camera_to_lidar[:2, ::2]


def _transform_angle(matrix: Tensor, angle: Tensor) -> Tensor:
    """Returns the angle of the direction (cos, sin) after multiplying it by the 2 × 2 matrix."""
    direction = torch.stack([angle.double().cos(), angle.double().sin()], dim=-1)
    x, y = _transform(matrix, direction).unbind(-1)
    return torch.atan2(y, x).to(angle.dtype)


def _from_plane(boxes: Tensor, to_yaw: float) -> Tensor:
    x, y, width, height, angle = boxes.unbind(-1)
    zero = torch.zeros_like(x)
    return torch.stack([x, y, zero, width, height, zero + 1, angle * to_yaw], dim=-1)


def _to_plane(boxes: Tensor, from_yaw: float) -> Tensor:
    x, y, _, dx, dy, _, yaw = boxes.unbind(-1)
    return torch.stack([x, y, dx, dy, yaw * from_yaw], dim=-1)

"""Converts boxes to and from other conventions, in differentiable PyTorch code.

They are ``[..., 7]``, or ``[..., 10]`` for the freely rotated boxes of `oriented_box_iou`.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from dp_kernels._core import corner_order, internals, polyhedra, rotations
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

        1, 5 ┌───────────┐ 0, 4      y
             │     ──►   │           │
        2, 6 └───────────┘ 3, 7      └── x
    """
    _check("to_corners", boxes, "... 7")
    signs = [[x, y, z] for z in (-1, 1) for x, y in ((1, 1), (-1, 1), (-1, -1), (1, -1))]
    x, y, z = (boxes.new_tensor(signs) * boxes[..., None, 3:6] / 2).unbind(-1)
    cos = boxes[..., 6:].cos()
    sin = boxes[..., 6:].sin()
    return boxes[..., None, :3] + torch.stack([cos * x - sin * y, sin * x + cos * y, z], dim=-1)


def from_corners(corners: Tensor) -> Tensor:
    """Returns the boxes ``[..., 7]`` that have these corners ``[..., 8, 3]``.

    This is the inverse of `to_corners`, and the boxes must be upright. Corners 0 to 3 go round the
    bottom or the top face in either direction, and 4 to 7 follow them on the other face. The
    heading points from corner 1 to corner 0. Parallel edges are averaged.

    A box whose corners are in any other order raises a ValueError, or in a graph becomes NaN.
    """
    _check("from_corners", corners, "... 8 3", "corners")
    is_misordered = corner_order.is_misordered(corners, upright=True)
    order = "corners 0 to 3 must go round the bottom or the top, with z up, and 4 to 7 follow them"
    corners = _without_misordered("from_corners", corners, is_misordered, order)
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


def to_oriented(boxes: Tensor) -> Tensor:
    """Returns boxes ``[..., 7]`` as ``[..., 10]``, with a quaternion in place of the yaw."""
    _check("to_oriented", boxes, "... 7")
    half = boxes[..., 6:] / 2
    return torch.cat([boxes[..., :6], half.cos(), F.pad(half.sin(), (2, 0))], dim=-1)


def from_oriented(boxes: Tensor) -> Tensor:
    """Returns oriented boxes ``[..., 10]`` stood upright, as ``[..., 7]``. Pitch and roll are lost.

    The yaw is the heading of the box's own x axis, seen from above.
    """
    _check("from_oriented", boxes, "... 10")
    forward = rotations.quaternion_to_matrix(boxes[..., 6:])[..., 0]
    return torch.cat([boxes[..., :6], torch.atan2(forward[..., 1:2], forward[..., :1])], dim=-1)


def oriented_from_matrix(center: Tensor, size: Tensor, rotation: Tensor) -> Tensor:
    """Returns oriented boxes ``[..., 10]``. The leading axes of the arguments broadcast.

    Args:
        center: ``[..., 3]``.
        size: ``[..., 3]``, along the box's own axes.
        rotation: ``[..., 3, 3]``, whose columns are those axes in the world. They may be
            left-handed, as a box is its own mirror image.
    """
    check = _check("oriented_from_matrix", center, "... 3", "center")
    check.tensor("size", size, "... 3")
    check.tensor("rotation", rotation, "... 3 3")
    x, y, z = rotation.unbind(-1)
    handedness = (torch.linalg.cross(x, y) * z).sum(-1).sign()[..., None, None]
    parts = center, size, rotations.matrix_to_quaternion(rotation * handedness)
    batch = torch.broadcast_shapes(*(part.shape[:-1] for part in parts))
    return torch.cat([part.expand(*batch, -1) for part in parts], dim=-1)


def oriented_to_matrix(boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the centres, sizes and rotation matrices that `oriented_from_matrix` takes."""
    _check("oriented_to_matrix", boxes, "... 10")
    return boxes[..., :3], boxes[..., 3:6], rotations.quaternion_to_matrix(boxes[..., 6:])


def oriented_from_euler(boxes: Tensor, order: str) -> Tensor:
    """Converts boxes ``[..., 9]``, a centre, a size and three angles in radians, to ``[..., 10]``.

    `order` names the axis of each angle. As in SciPy, upper case turns about the box's moving axes,
    and lower case about the fixed ones. Yaw, pitch and roll are "ZYX".
    """
    _check("oriented_from_euler", boxes, "... 9")
    return torch.cat([boxes[..., :6], rotations.euler_to_quaternion(boxes[..., 6:], order)], dim=-1)


def oriented_to_euler(boxes: Tensor, order: str) -> Tensor:
    """The inverse of `oriented_from_euler`, with angles in [-π, π]."""
    _check("oriented_to_euler", boxes, "... 10")
    return torch.cat([boxes[..., :6], rotations.quaternion_to_euler(boxes[..., 6:], order)], dim=-1)


def oriented_to_corners(boxes: Tensor) -> Tensor:
    """Returns the corners ``[..., 8, 3]`` of oriented boxes ``[..., 10]``, in PyTorch3D's order.

    In the box's own axes, corners 0 to 3 are (−, −), (+, −), (+, +) and (−, +) in x and y at the
    lower z. Corners 4 to 7 follow them at the upper z.
    """
    _check("oriented_to_corners", boxes, "... 10")
    center, size, axes = oriented_to_matrix(boxes)
    x, y, z = (axes * size[..., None, :] / 2).unbind(-1)
    ring = torch.stack([-x - y, x - y, x + y, y - x], dim=-2)
    return center[..., None, :] + torch.cat(
        [ring - z[..., None, :], ring + z[..., None, :]], dim=-2
    )


def oriented_from_corners(corners: Tensor) -> Tensor:
    """The inverse of `oriented_to_corners`. The corners may also be in a mirror image of its order.

    Parallel edges are averaged. The longest gives its direction first, as it is the least rounded.
    A box whose corners are in any other order raises a ValueError, or in a graph becomes NaN.
    """
    _check("oriented_from_corners", corners, "... 8 3", "corners")
    is_misordered = corner_order.is_misordered(corners)
    order = "corners 0 to 3 must go round one face, and 4 to 7 follow them on the opposite one"
    corners = _without_misordered("oriented_from_corners", corners, is_misordered, order)
    return oriented_from_matrix(*polyhedra.fitted_box(corners))


def _without_misordered(function: str, corners: Tensor, is_wrong: Tensor, order: str) -> Tensor:
    """Raises if any box is wrong. A graph or a transform cannot, so there its corners are NaN."""
    is_traced = torch.compiler.is_compiling() or internals.is_transformed() or corners.is_meta
    if is_traced or (corners.is_cuda and torch.cuda.is_current_stream_capturing()):
        return corners.masked_fill(is_wrong[..., None, None], math.nan)
    if is_wrong.any():
        raise ValueError(
            f"convert.{function}: {order}, but got a box in another order: "
            f"{corners[is_wrong][0].tolist()}"
        )
    return corners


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
    center, size, angle = boxes.split_with_sizes([2, 2, 1], dim=-1)
    z = torch.zeros_like(angle)
    dz = torch.ones_like(angle)
    yaw = angle if to_yaw == 1 else angle * to_yaw
    return torch.cat([center, z, size, dz, yaw], dim=-1)


def _to_plane(boxes: Tensor, from_yaw: float) -> Tensor:
    x, y, _, dx, dy, _, yaw = boxes.unbind(-1)
    return torch.stack([x, y, dx, dy, yaw * from_yaw], dim=-1)

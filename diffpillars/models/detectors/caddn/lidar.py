"""The LiDAR's frame, in which the published CaDDN keeps its grid and its boxes."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from diffpillars.structures import Camera, Prediction, Sample
from diffpillars.structures.camera import FORWARD_X
from diffpillars.structures.geometry import wrapped

KITTI_MOUNTING = np.column_stack([FORWARD_X, (0.06, -0.08, -0.27)])  # from the LiDAR to the camera
MAX_TILT = 0.1
MAX_SHIFT = 0.5  # radians and metres, of a LiDAR that is mounted as KITTI's is


def _is_kitti_like(to_camera: np.ndarray) -> bool:
    """Whether this ``[3, 4]`` is a rigid motion near `KITTI_MOUNTING`."""
    gaps = abs(to_camera - KITTI_MOUNTING)
    axes = to_camera[:, :3]
    is_rigid = np.allclose(axes @ axes.T, np.eye(3), atol=5e-4)
    return bool(is_rigid and gaps[:, :3].max() < MAX_TILT and gaps[:, 3].max() < MAX_SHIFT)


def lidar_camera(camera: Camera) -> Camera:
    """The camera in the frame of its LiDAR, or of KITTI's if it has none that is mounted alike."""
    own = KITTI_MOUNTING if camera.lidar is None else np.array(camera.lidar)
    axes, origin = np.split(own if _is_kitti_like(own) else KITTI_MOUNTING, [3], axis=1)
    return replace(camera, rotation=axes, position=-np.linalg.solve(axes, origin[:, 0]))  # type: ignore[arg-type]


def is_in_kittis_world(camera: Camera) -> bool:
    """Whether the camera stands near the world's origin, and looks along x."""
    axes = np.array(camera.rotation)
    return _is_kitti_like(np.column_stack([axes, -axes @ camera.position]))


def from_world(boxes: Tensor, camera: Camera) -> Tensor:
    """Boxes ``[N, 7]`` of the camera's world, in its LiDAR's frame."""
    return _moved(boxes, camera, lidar_camera(camera), -camera.heading)


def in_lidar_frame(sample: Sample) -> Sample:
    objects = replace(sample.instances, boxes=from_world(sample.instances.boxes, sample.camera))
    return replace(sample, camera=lidar_camera(sample.camera), instances=objects)


def in_world(found: Prediction) -> Prediction:
    """A prediction whose boxes are in the LiDAR's frame, in the world of its scene's camera."""
    camera = found.scene.camera
    return found.with_boxes(
        _moved(found.instances.boxes, lidar_camera(camera), camera, camera.heading)
    )


def _moved(boxes: Tensor, old: Camera, new: Camera, yaw: float) -> Tensor:
    """Boxes ``[N, 7]`` of the frame in which a camera is `old`, in that in which it is `new`.

    As in OpenPCDet, a box is carried by its bottom and stays upright. It turns only by `yaw`, which
    leaves out the slight angle between the LiDAR and the camera.
    """
    turn = torch.from_numpy(np.linalg.solve(new.rotation, old.rotation))
    centers, sizes, yaws = boxes.double().split(3, dim=1)
    rise = sizes * sizes.new_tensor([0, 0, 0.5])
    bottoms = (centers - rise - turn.new_tensor(old.position)) @ turn.T
    centers = bottoms + turn.new_tensor(new.position) + rise
    return torch.cat([centers, sizes, wrapped(yaws + yaw)], dim=1).to(boxes.dtype)

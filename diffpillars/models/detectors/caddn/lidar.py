"""The LiDAR's frame, in which the published CaDDN keeps its grid and its boxes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from diffpillars.structures import Batch, Camera, Prediction, Sample, Size
from diffpillars.structures.batch import require_samples
from diffpillars.structures.camera import FORWARD_X
from diffpillars.structures.geometry import wrapped
from diffpillars.transforms import Transform

KITTI_MOUNTING = np.column_stack([FORWARD_X, (0.06, -0.08, -0.27)])  # from the LiDAR to the camera
# A LiDAR counts as mounted like KITTI's within these.
MAX_TILT = 0.1  # radians
MAX_SHIFT = 0.5  # metres


def _is_kitti_like(to_camera: np.ndarray) -> bool:
    """Whether this ``[3, 4]`` is a rigid motion near `KITTI_MOUNTING`."""
    gaps = abs(to_camera - KITTI_MOUNTING)
    axes = to_camera[:, :3]
    is_rigid = np.allclose(axes @ axes.T, np.eye(3), atol=5e-4)
    return bool(is_rigid and gaps[:, :3].max() < MAX_TILT and gaps[:, 3].max() < MAX_SHIFT)


def lidar_camera(camera: Camera) -> Camera:
    """The camera in the frame of its LiDAR, or of KITTI's if it has none that is mounted alike."""
    mounting = KITTI_MOUNTING
    if camera.lidar is not None and _is_kitti_like(np.array(camera.lidar)):
        mounting = np.array(camera.lidar)
    axes, origin = np.split(mounting, [3], axis=1)
    return replace(camera, rotation=axes, position=-np.linalg.solve(axes, origin[:, 0]))  # type: ignore[arg-type]


def is_in_kittis_world(camera: Camera) -> bool:
    """Whether the camera stands near the world's origin, and looks along x."""
    axes = np.array(camera.rotation)
    return _is_kitti_like(np.column_stack([axes, -axes @ camera.position]))


def from_world(boxes: Tensor, camera: Camera) -> Tensor:
    """Boxes ``[N, 7]`` of the camera's world, in its LiDAR's frame."""
    return _moved(boxes, camera, lidar_camera(camera), -camera.heading)


class InLidarFrame(Transform):
    """Another transform, for a network whose boxes and projections are in the LiDAR's frame."""

    def __init__(self, inner: Transform) -> None:
        self.inner = inner
        self.any_size = inner.any_size

    def size(self, camera: Camera) -> Size:
        return self.inner.size(camera)

    def collate(self, samples: Sequence[Sample], classes: Sequence[str]) -> Batch:
        require_samples(samples)
        return self.inner.collate([in_lidar_frame(sample) for sample in samples], classes)

    def fit(self, image: Tensor, camera: Camera) -> tuple[Tensor, Camera]:
        return self.inner.fit(image, lidar_camera(camera))

    def exported_fit(self) -> nn.Module | None:
        return self.inner.exported_fit()

    def restore(self, prediction: Prediction, camera: Camera) -> Prediction:
        boxes = _moved(prediction.instances.boxes, lidar_camera(camera), camera, camera.heading)
        return self.inner.restore(prediction, camera).with_boxes(boxes)


def in_lidar_frame(sample: Sample) -> Sample:
    """The sample with its camera and its boxes in its LiDAR's frame."""
    objects = replace(sample.instances, boxes=from_world(sample.instances.boxes, sample.camera))
    return replace(sample, camera=lidar_camera(sample.camera), instances=objects)


def _moved(boxes: Tensor, old: Camera, new: Camera, yaw: float) -> Tensor:
    """Moves boxes ``[N, 7]`` between two frames, in which one camera is `old` and `new`.

    As in OpenPCDet, a box is carried by its bottom and stays upright. It turns only by `yaw`, which
    leaves out the slight angle between the LiDAR and the camera.
    """
    rotation = torch.from_numpy(np.linalg.solve(new.rotation, old.rotation))
    centers, sizes, yaws = boxes.double().split(3, dim=1)
    rise = sizes * sizes.new_tensor([0, 0, 0.5])
    bottoms = (centers - rise - rotation.new_tensor(old.position)) @ rotation.T
    centers = bottoms + rotation.new_tensor(new.position) + rise
    return torch.cat([centers, sizes, wrapped(yaws + yaw)], dim=1).to(boxes.dtype)

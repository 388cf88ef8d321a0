"""A3DP's shape similarity: the mean IoU of two meshes' silhouettes over a ring of views."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

import dp_kernels
from diffpillars.errors import InputError
from diffpillars.structures import Instances
from diffpillars.structures.meshes import Mesh, rotation_matrices


@dataclass(frozen=True)
class Ring:
    """Cameras on a level arc around a mesh, with one at each end. Their images are square."""

    distance: float  # metres
    focal: float  # in image widths
    arc: tuple[float, float]
    margin: float  # the silhouettes grow by this share of the image's width

    def projections(self, views: int, side: int) -> Tensor:
        angles = F.pad(torch.linspace(*self.arc, views, dtype=torch.float64)[:, None], (1, 1))
        extrinsics = F.pad(rotation_matrices(angles), (0, 1))
        extrinsics[:, 2, 3] = self.distance
        focal = self.focal * side
        middle = (side - 1) / 2
        return angles.new_tensor([[-focal, 0, middle], [0, -focal, middle], [0, 0, 1]]) @ extrinsics


# BAAM's cameras stand 3 units from meshes that are 2.85 times too small. Its soft rasteriser
# widens each silhouette by about 2 pixels in 128.
BAAM_VIEWS = Ring(3 * 2.85, 0.5 / math.tan(math.pi / 6), (-math.pi, math.pi), 2 / 128)
TOOLKIT_VIEWS = Ring(5.5, 2304.5 / 3384, (0, math.pi), 0)


@dataclass
class Silhouettes:
    """Compares a detection's own mesh, or else its id's, with the true id's."""

    meshes: Mapping[int, Mesh]
    ring: Ring = BAAM_VIEWS
    views: int = 10
    side: int = 128
    faces: Tensor | None = None  # of the detections' own meshes, which are ignored without them
    _drawn: dict[int, np.ndarray] = field(default_factory=dict, init=False)

    def __call__(self, found: Instances, index: int, true_id: int) -> float:
        if self.faces is None:
            own = self._of(int(found.ids[index]))
        else:
            own = self._masks(Mesh(found.vertices[index], self.faces))
        true = self._of(true_id)
        shared = np.unpackbits(own & true, axis=1).sum(axis=1)
        either = np.unpackbits(own | true, axis=1).sum(axis=1)
        return float(np.mean(shared / either.clip(min=1)))

    def _of(self, car_id: int) -> np.ndarray:
        if car_id not in self._drawn:
            if car_id not in self.meshes:
                raise InputError(f"there is no mesh for the car_id {car_id}")
            self._drawn[car_id] = self._masks(self.meshes[car_id])
        return self._drawn[car_id]

    def _masks(self, mesh: Mesh) -> np.ndarray:
        """The mesh's silhouette in each view, as a row of packed bits."""
        rows = []
        reach = self.ring.margin * self.side
        for some in self.ring.projections(self.views, self.side).split(10):
            masks = dp_kernels.rasterize_meshes(*mesh, some, (self.side,) * 2).silhouette.numpy()
            rows += [np.packbits(_dilated(mask, reach) if reach else mask) for mask in masks]
        return np.stack(rows)


def _dilated(mask: np.ndarray, reach: float) -> np.ndarray:
    from scipy.ndimage import distance_transform_edt, find_objects  # slow to import

    for sides in find_objects(mask.view(np.uint8)):
        near = tuple(slice(max(x.start - int(reach), 0), x.stop + int(reach)) for x in sides)
        mask[near] = distance_transform_edt(~mask[near]) <= reach
    return mask

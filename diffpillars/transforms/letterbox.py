"""The transform of the releases of GUPNet, DEVIANT and DID-M3D.

They scale an image about its centre until its width fits. Yet their geometry treats it as
stretched to the input's height too, which on KITTI is wrong by under 1%. Trained weights have
learned that error, so it is kept. An image of another shape gets black borders and true geometry.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from diffpillars.runtime.constants import constant
from diffpillars.structures import Batch, Camera, Sample, Size, collate, geometry
from diffpillars.structures.batch import require_samples
from diffpillars.structures.geometry import KITTI_FOCAL, KITTI_FOCALS
from diffpillars.transforms.base import Framed, Transform
from diffpillars.transforms.resampling import moved_projections, sides_of

SAME_SHAPE = 0.02  # two aspect ratios within this share of each other count as equal
IGNORED_OFFSET = 0.01  # metres. The releases ignore P2[2, 3], which is 3 to 5 mm
MAX_SHRINKAGE = 1.5  # beyond this, the releases' bilinear samples would skip pixels


@dataclass(frozen=True, kw_only=True)
class Letterbox(Transform):
    """Scales an image about its centre until it fits an input of one size.

    Its extra "zooms", ``[B]``, is how much larger things look in the input than in a KITTI frame.
    """

    width: int
    height: int
    any_size = True

    def size(self, camera: Camera) -> Size:
        """The image's own size, or a smaller one if it is too large for `frame` to sample well."""
        down = MAX_SHRINKAGE * self.height / camera.height
        across = MAX_SHRINKAGE * self.width / camera.width
        return camera.size.scaled(min(1, down, across))

    def collate(self, samples: Sequence[Sample], classes: Sequence[str]) -> Batch:
        require_samples(samples)
        samples = [sample.resized(self.size(sample.camera)) for sample in samples]
        frames = [self.frame(each.image[None], each.camera.projection()[None]) for each in samples]
        batch = collate([*map(self._framed_sample, samples, frames)], classes, self.size)
        projections = torch.cat([framed.projections for framed in frames])
        zooms = torch.cat([framed.extras["zooms"] for framed in frames])
        return batch._replace(projections=projections, extras={**batch.extras, "zooms": zooms})

    def frame(self, images: Tensor, projections: Tensor) -> Framed:
        """The batch, scaled about its centre to the input's size.

        It computes with float64 (u, v) tensors, so that one exported graph serves any size.
        """
        given = sides_of(images)
        wanted = constant((self.width, self.height), images.device, torch.float64)
        steps = given / wanted
        is_alike = (steps[1] / steps[0] - 1).abs() < SAME_SHAPE
        step = steps[0].where(is_alike, steps.amax(dim=0))  # image pixels in each of the input's
        scale = 1 / steps.where(is_alike, step)
        shift = (wanted - scale * given) / 2

        levels = (images.float() * 255).round().double()  # the releases resample 8-bit pixels
        levels = _resampled(levels, -1, given[0], self.width, step)
        levels = _resampled(levels, -2, given[1], self.height, step)
        framed = levels.floor().float() / 255  # as Pillow's affine transform rounds

        # DID-M3D's release does not tell KITTI's cameras apart, so they all count as one.
        focal = geometry.intrinsics(projections)[0][:, 0, 1]
        is_kitti = (focal > KITTI_FOCALS[0]) & (focal < KITTI_FOCALS[1])
        zooms = scale[1].float() * (focal / KITTI_FOCAL).masked_fill(is_kitti, 1)
        projections = moved_projections(_without_small_offset(projections), scale, shift)
        return Framed(framed, projections, {"zooms": zooms}, scale, shift)

    def _framed_sample(self, sample: Sample, framed: Framed) -> Sample:
        """The sample with the framed image, and its camera, depth and 2D labels moved to match."""
        camera = sample.camera
        scale = torch.as_tensor(framed.scale)
        shift = torch.as_tensor(framed.shift)
        focal = scale * scale.new_tensor(camera.focal)
        principal = scale * (scale.new_tensor(camera.principal) - 0.5) + shift + 0.5
        depth = sample.depth
        if depth is not None:
            columns = ((torch.arange(self.width) - shift[0]) / scale[0]).round().long()
            rows = ((torch.arange(self.height) - shift[1]) / scale[1]).round().long()
            depth = F.pad(depth, (0, 1, 0, 1))  # both ends of each axis then index a zero
            depth = depth[rows.clamp(-1, camera.height)][:, columns.clamp(-1, camera.width)]
        return replace(
            sample,
            image=framed.images[0],
            camera=replace(
                camera,
                width=self.width,
                height=self.height,
                focal=tuple(focal.tolist()),
                principal=tuple(principal.tolist()),
            ),
            instances=sample.instances.warped(scale.tolist(), shift.tolist()),
            depth=depth,
            edit=None,
        )


def _resampled(levels: Tensor, dim: int, side: Tensor, count: int, step: Tensor) -> Tensor:
    """Resamples the axis `dim`, of length `side`, linearly at `count` points that are `step` apart.

    The points are centred on the axis's middle. Those outside the image are black.
    """
    centers = (torch.arange(count, device=levels.device) + 0.5).double()
    positions = centers * step + (side - step * count) / 2
    first = (positions - 0.5).floor()
    low = levels.index_select(dim, first.clamp(min=0).minimum(side - 1).long())
    high = levels.index_select(dim, (first + 1).clamp(min=0).minimum(side - 1).long())
    shape = (-1,) if dim == -1 else (-1, 1)
    levels = low + (high - low) * (positions - 0.5 - first).view(shape)
    is_inside = (positions >= 0) & (positions < side)
    return levels.where(is_inside.view(shape), 0)


def _without_small_offset(projections: Tensor) -> Tensor:
    """Float64 projections ``[B, 3, 4]``, in which a depth offset up to `IGNORED_OFFSET` is 0."""
    rows, depth = projections.double().split([2, 1], dim=1)
    offset = depth[..., 3:].where(depth[..., 3:].abs() > IGNORED_OFFSET, 0)
    depth = torch.cat([depth[..., :3], offset], dim=-1)
    return torch.cat([rows, depth], dim=1)

"""How the published RoI detectors fit an image and its camera to the network's input.

They scale an image about its centre until its width fits. Yet their geometry treats it as
stretched to the input's height too, which on KITTI is wrong by under 1%. Trained weights have
learned that error, so it is kept. An image of another shape gets black borders and true geometry.
"""

from dataclasses import replace
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from diffpillars.runtime.devices import constant
from diffpillars.structures import Sample, geometry
from diffpillars.structures.geometry import KITTI_FOCAL, KITTI_FOCALS

SAME_SHAPE = 0.02  # two aspect ratios within this share of each other count as equal
IGNORED_OFFSET = 0.01  # metres. The releases ignore P2[2, 3], which is 3 to 5 mm


class Framing(NamedTuple):
    """Its tensors are float64 (u, v). They let one exported graph serve images of any size."""

    given: Tensor  # the image's size
    step: Tensor  # the image's pixels in each of the input's, along both axes
    scale: Tensor  # the geometry takes a pixel p of the image to scale·p + shift
    shift: Tensor
    size: tuple[int, int]  # the input's width and height

    @classmethod
    def of(cls, images: Tensor, size: tuple[int, int]) -> Self:
        """For images ``[B, 3, H, W]`` and an input of (width, height)."""
        sides = images.shape[3], images.shape[2]
        given = torch.stack([images.new_full((), n, dtype=torch.float64) for n in sides])
        wanted = constant(size, images.device, torch.float64)
        steps = given / wanted
        is_alike = (steps[1] / steps[0] - 1).abs() < SAME_SHAPE
        step = steps[0].where(is_alike, steps.amax(dim=0))
        scale = 1 / steps.where(is_alike, step)
        return cls(given, step, scale, (wanted - scale * given) / 2, size)

    def images(self, images: Tensor) -> Tensor:
        """Bilinear samples, rounded down to 8 bits, as Pillow's affine transform gives them."""
        levels = (images.float() * 255).round().double()
        for axis, count in enumerate(self.size):
            side = self.given[axis]
            cells = torch.arange(count, device=images.device) + 0.5
            at = cells.double() * self.step + (side - self.step * count) / 2
            first = (at - 0.5).floor()
            shape = (-1, 1)[: axis + 1]
            low, high = (
                levels.index_select(3 - axis, i.clamp(min=0).minimum(side - 1).long())
                for i in (first, first + 1)
            )
            levels = low + (high - low) * (at - 0.5 - first).view(shape)
            levels = levels * ((at >= 0) & (at < side)).view(shape)
        return levels.floor().float() / 255

    def projections(self, projections: Tensor) -> Tensor:
        rows, depth = projections.double().split([2, 1], dim=1)
        offset = depth[..., 3:].where(depth[..., 3:].abs() > IGNORED_OFFSET, 0)
        depth = torch.cat([depth[..., :3], offset], dim=-1)
        return torch.cat([self.scale[:, None] * rows + self.shift[:, None] * depth, depth], dim=1)

    def zooms(self, projections: Tensor) -> Tensor:
        """``[B]``: how much larger than in a KITTI frame things look in the input.

        DID-M3D's release does not tell KITTI's cameras apart, so they all count as one.
        """
        focal = geometry.intrinsics(projections)[0][:, 0, 1]
        is_kitti = (focal > KITTI_FOCALS[0]) & (focal < KITTI_FOCALS[1])
        return self.scale[1].float() * (focal / KITTI_FOCAL).masked_fill(is_kitti, 1)

    def restored(self, boxes_2d: Tensor) -> Tensor:
        """2D boxes ``[..., 4]`` of the input, in the image's pixels."""
        return ((boxes_2d - self.shift.repeat(2)) / self.scale.repeat(2)).float()

    def sample(self, sample: Sample) -> Sample:
        """The sample at the input's size, with its camera, depth and 2D labels."""
        camera = sample.camera
        depth = sample.depth
        width, height = self.size
        focal, principal = torch.tensor([camera.focal, camera.principal], dtype=torch.float64)
        focal = self.scale * focal
        principal = self.scale * (principal - 0.5) + self.shift + 0.5
        if depth is not None:
            u, v = (
                ((torch.arange(count) - self.shift[i]) / self.scale[i]).round().long()
                for i, count in enumerate(self.size)
            )
            depth = F.pad(depth, (0, 1, 0, 1))  # both ends of each axis then index a zero
            depth = depth[v.clamp(-1, camera.height)][:, u.clamp(-1, camera.width)]
        return replace(
            sample,
            image=self.images(sample.image[None])[0],
            camera=replace(
                camera,
                width=width,
                height=height,
                focal=focal.tolist(),
                principal=principal.tolist(),
            ),
            instances=sample.instances.warped(self.scale.tolist(), self.shift.tolist()),
            depth=depth,
            edit=None,
        )

"""GIRAFFE's generator: rays through the objects' and the background's fields, and then to RGB."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diffpillars.datasets.clevr.records import NOMINAL_EYE, camera_at
from diffpillars.images import Size
from diffpillars.models.gans.giraffe.config import GiraffeConfig
from diffpillars.models.gans.giraffe.networks import FeatureField, NeuralRenderer
from diffpillars.models.gans.giraffe.volume import box_crossings, compose, ray_weights, strata
from diffpillars.nn.stylegan import halved
from diffpillars.runtime.constants import cached_tensors, constant
from diffpillars.runtime.devices import upload
from diffpillars.structures.geometry import pixel_rays
from diffpillars.structures.latents import Latents

SCALE = 0.2379  # the fields' units in one of CLEVR's
BOUND = 1.1  # an object has no density beyond this many half sizes
NEAR = 0.5
FAR = 6.0
EYE = tuple(SCALE * x for x in NOMINAL_EYE)


@cached_tensors
def camera_rays(size: Size, device: torch.device) -> Tensor:
    """The unit direction ``[H·W, 3]`` through each pixel's centre. Do not modify it in place."""
    projection = camera_at(NOMINAL_EYE, size.width, size.height).projection()
    _, rays = pixel_rays(projection[None], size)
    return upload(F.normalize(rays.flatten(0, 2), dim=-1), device)


def rays_in_boxes(latents: Latents, rays: Tensor) -> tuple[Tensor, Tensor]:
    """The eye ``[B, N, 1, 3]`` and the rays ``[B, N, R, 3]``, in each box's frame."""
    half = SCALE * latents.objects[..., None, :1]
    centers = torch.cat([SCALE * latents.positions[:, :, None], half], dim=-1)
    return (constant(EYE, rays.device) - centers) / half, rays / half


class Generator(nn.Module):
    """The network that draws GIRAFFE's scenes.

    A row of `Latents.objects` is the box's half size, the shape code and the appearance code.
    """

    def __init__(self, config: GiraffeConfig) -> None:
        super().__init__()
        self.config = config
        features = config.renderer_widths[0]
        self.objects = FeatureField(config.objects, features)
        self.background = FeatureField(config.background, features)
        self.renderer = NeuralRenderer(config.renderer_widths)
        if config.density_gain > 1:
            nn.init.constant_(self.objects.density.bias, 0.5)
        if config.box_rays:  # the background is then opaque, whatever its density
            self.background.density.requires_grad_(False)

    def forward(self, latents: Latents) -> Tensor:
        return self.renderer(self.feature_map(latents))

    def feature_map(self, latents: Latents) -> Tensor:
        """The volume-rendered features ``[B, C, h, w]``."""
        config = self.config
        size = halved(config.size, len(config.renderer_widths) - 1)
        rays = camera_rays(size, latents.positions.device)
        march = self._march_boxes if config.box_rays else self._march_rays
        return march(latents, rays).unflatten(1, size).permute(0, 3, 1, 2)

    def _density(self, raw: Tensor) -> Tensor:
        return F.relu(raw + torch.randn_like(raw) if self.training else raw)

    def _march_rays(self, latents: Latents, rays: Tensor) -> Tensor:
        """Integrates as published, with every field evaluated at the same depths along each ray."""
        shape = len(latents.present), len(rays), self.config.samples
        depths = NEAR + (FAR - NEAR) * strata(shape, self.training, rays.device)
        origins, directions = rays_in_boxes(latents, rays)
        origins = origins[..., None, :]
        directions = directions[..., None, :]
        points = origins + depths[:, None, ..., None] * directions  # [B, N, R, S, 3]
        raw, features = self.objects(points, directions, latents.objects[:, :, None, None, 1:])
        inside = (points.abs().amax(dim=-1) <= BOUND) & latents.present[..., None, None]
        densities = self._density(self.config.density_gain * raw) * inside

        points = constant(EYE, rays.device) + depths[..., None] * rays[:, None]
        raw, behind = self.background(points, rays[:, None], latents.background[:, None, None])
        density, features = compose(
            torch.cat([densities, self._density(raw)[:, None]], dim=1),
            torch.cat([features, behind[:, None]], dim=1),
        )
        steps = F.pad(depths.diff(dim=-1), (0, 1), value=1e10)
        return (ray_weights(density * steps)[..., None] * features).sum(dim=2)

    def _march_boxes(self, latents: Latents, rays: Tensor) -> Tensor:
        """Integrates each crossing of a box alone, and layers the crossings by their depths.

        For boxes that do not overlap, that is the same integral.
        """
        origins, directions = rays_in_boxes(latents, rays)
        near, lengths = box_crossings(origins, directions, BOUND)  # [B, N, R]
        lengths = (lengths * latents.present[..., None]).flatten(1)
        count = self.config.box_rays if self.training else int((lengths > 0).sum(dim=1).max())
        length, chosen = lengths.topk(min(count, lengths.shape[1]), sorted=False)  # [B, M]
        slot = chosen // len(rays)
        ray = chosen % len(rays)
        image = torch.arange(len(chosen), device=rays.device)[:, None]
        entry = near[image, slot, ray]
        direction = directions[image, slot, ray][:, :, None]

        shares = strata((*chosen.shape, self.config.samples), self.training, rays.device)
        depths = entry[..., None] + length[..., None] * shares
        points = origins[image, slot] + depths[..., None] * direction
        raw, features = self.objects(points, direction, latents.objects[image, slot, None, 1:])
        step = length[..., None] / self.config.samples
        thickness = self._density(self.config.density_gain * raw) * step
        features = (ray_weights(thickness)[..., None] * features).sum(dim=2)

        totals = torch.zeros_like(lengths).scatter(1, chosen, thickness.sum(dim=-1)).view_as(near)
        on_ray = ray[:, None].expand(-1, near.shape[1], -1)
        is_nearer = near.gather(2, on_ray) < entry[:, None]
        in_front = totals.gather(2, on_ray).where(is_nearer, 0).sum(dim=1)

        ground = (-EYE[2] / rays[:, 2:].clamp(max=-1e-6)).clamp(max=FAR)
        points = constant(EYE, rays.device) + ground * rays
        _, behind = self.background(points, rays, latents.background[:, None])
        behind = behind * torch.exp(-totals.sum(dim=1))[..., None]
        features = features * torch.exp(-in_front)[..., None]
        return behind.scatter_add(1, ray[..., None].expand_as(features), features)

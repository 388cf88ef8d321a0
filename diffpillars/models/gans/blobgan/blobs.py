"""Blobs as `Latents`, and their splatting.

A row of `Latents.objects` is the size, the two sigmoids that give the aspect, the angle's cosine
and sine, the structure vector and the style vector. The background has only the two vectors.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from diffpillars.images import Size
from diffpillars.models.gans.blobgan.config import BlobGanConfig
from diffpillars.nn.layers import valid_mask
from diffpillars.nn.stylegan import unit_rms
from diffpillars.runtime.constants import constant
from diffpillars.structures.latents import Latents

GEOMETRY = 5  # the columns of a row before its vectors


def raw_width(config: BlobGanConfig) -> int:
    """The number of outputs of the layout network, and of the encoder."""
    vectors = config.structure + config.style
    return vectors + config.slots * (2 + GEOMETRY + vectors)


def decode(raw: Tensor, counts: Tensor, config: BlobGanConfig) -> Latents:
    """The blobs of outputs ``[B, raw_width]``. An image keeps the first of them, by `counts`."""
    raw = raw.float()
    background, slots = raw.tensor_split([config.structure + config.style], dim=1)
    center, rows = slots.unflatten(1, (config.slots, -1)).tensor_split([2], dim=-1)
    present = valid_mask(counts, config.slots)
    return assemble(center.sigmoid(), rows, present, background, config)


def assemble(
    positions: Tensor, rows: Tensor, present: Tensor, background: Tensor, config: BlobGanConfig
) -> Latents:
    """The blobs at these positions, from the raw values of their rows and of the background."""

    def normalized(vectors: Tensor) -> Tensor:
        return torch.cat([unit_rms(x) for x in vectors.split(widths, dim=-1)], dim=-1)

    widths = [config.structure, config.style]
    size, aspect, direction, vectors = rows.split([1, 2, 2, sum(widths)], dim=-1)
    if config.size_reach is not None:
        size = config.size_reach * size.tanh()
    aspect = config.aspect_floor + (1 - config.aspect_floor) * aspect.sigmoid()
    geometry = size + config.size_offset, aspect, F.normalize(direction, dim=-1)
    objects = torch.cat([*geometry, normalized(vectors)], dim=-1)
    return Latents(positions, objects, present, normalized(background))


def jittered(blobs: Latents, reach: tuple[float, float, float]) -> Latents:
    """The blobs with uniform noise of up to `reach` on each centre, size and angle."""
    noise = 2 * torch.rand_like(blobs.objects[..., :4]) - 1
    noise = noise * constant((reach[0], *reach), noise.device)
    shift, growth, angle = noise.split([2, 1, 1], dim=-1)
    size, aspect, cos, sin, vectors = blobs.objects.tensor_split([1, 3, 4, GEOMETRY], dim=-1)
    new_cos = cos * angle.cos() - sin * angle.sin()
    new_sin = sin * angle.cos() + cos * angle.sin()
    objects = torch.cat([size + growth, aspect, new_cos, new_sin, vectors], dim=-1)
    return blobs._replace(positions=blobs.positions + shift, objects=objects)


def _axes(blobs: Latents, variance: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The variances along each blob's two axes, and the first axis's x and y. Each is [B, N]."""
    a, b, cos, sin = blobs.objects[..., 1:GEOMETRY].unbind(-1)
    stretch = (a.clamp(min=1e-6) / b.clamp(min=1e-6)).sqrt()
    return variance * stretch + 1e-5, variance / stretch + 1e-5, cos, sin


def covariances(blobs: Latents, variance: float) -> Tensor:
    """Each blob's 2 × 2 covariance, flattened to ``[B, N, 4]``."""
    along, across, cos, sin = _axes(blobs, variance)
    xx = along * cos**2 + across * sin**2
    yy = along * sin**2 + across * cos**2
    xy = (along - across) * cos * sin
    return torch.stack([xx, xy, xy, yy], dim=-1)


def _offsets(blobs: Latents, size: Size) -> tuple[Tensor, Tensor]:
    """From each centre to each column ``[B, N, 1, W]`` and row ``[B, N, H, 1]``, in widths."""
    height, width = size
    device = blobs.positions.device
    x, y = blobs.positions[..., None, None].unbind(2)
    dx = torch.arange(width, device=device) / width - x
    dy = (torch.arange(height, device=device)[:, None] - y * height) / width
    return dx, dy


def opacities(blobs: Latents, variance: float, image_size: Size) -> Tensor:
    """The opacities ``[B, N, H, W]``: the sigmoid of size less squared Mahalanobis distance."""
    along, across, cos, sin = (x[..., None, None] for x in _axes(blobs, variance))
    dx, dy = _offsets(blobs, image_size)
    xx = cos**2 / along + sin**2 / across
    yy = sin**2 / along + cos**2 / across
    size = blobs.objects[..., 0].masked_fill(~blobs.present, -torch.inf)[..., None, None]
    mixed = 2 * cos * sin * (1 / along - 1 / across) * dx
    # The floor keeps far pixels clear of denormal numbers, which are slow on a CPU.
    logits = (size - xx * dx**2 - yy * dy**2 - mixed * dy).clamp(min=-30)
    return logits.sigmoid() * blobs.present[..., None, None]


def composite(opacity: Tensor) -> Tensor:
    """The weights ``[B, 1 + N, H, W]`` of the background and the blobs. The last is in front."""
    clear = opacity.new_ones(len(opacity), *opacity.shape[2:])
    weights = []
    for layer in reversed(opacity.unbind(1)):  # the gradient of `cumprod` would wait for a GPU
        weights.append(layer * clear)
        clear = clear - weights[-1]
    return torch.stack([clear, *reversed(weights)], dim=1)


def coordinates(blobs: Latents, variance: float, weights: Tensor) -> Tensor:
    """Each cell's offset ``[B, 2, H, W]`` from the blobs' centres, in half radii.

    The offsets are blended by the blobs' `weights` ``[B, N, H, W]``.
    """
    dx, dy = _offsets(blobs, Size.of(weights))
    radius = (variance * F.softplus(blobs.objects[..., 0])).sqrt()
    shares = 2 * weights / radius[..., None, None]
    return torch.stack([(shares * dx).sum(dim=1), (shares * dy).sum(dim=1)], dim=1)


def splat(vectors: Tensor, weights: Tensor) -> Tensor:
    """Blends vectors ``[B, K, C]`` by weights ``[B, K, H, W]`` into a map ``[B, C, H, W]``."""
    blended = weights.flatten(2).transpose(1, 2) @ vectors
    return blended.unflatten(1, weights.shape[2:]).permute(0, 3, 1, 2)

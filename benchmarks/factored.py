"""Our factored formula for the lift in plain PyTorch, which is a rival under torch.compile."""

from itertools import product

import torch

from dp_kernels.reference.lift import frustum_coordinates

# Where torch 2.11 pads this formula's strides, it reads them wrongly.
COMPILER_OPTIONS = {"comprehensive_padding": False}


def _taps(x, size):
    """The index of each of the two samples beside x, and its share."""
    taps = []
    for index in (x.floor(), x.floor() + 1):
        exists = (index >= 0) & (index < size)
        taps.append((index.clamp(0, size - 1).long(), (1 - (x - index).abs()) * exists))
    return taps


def frustum_to_bev(features, depth, projection, grid, bins, weight, spreads=False):
    """For one camera, or for several, whose voxels are summed.

    An unseen voxel reads a border's pixel with a weight of zero. In a GPU's backward, their atomic
    additions would queue at those few pixels, so `spreads` sends such voxels all over the image.
    """
    images = features.flatten(0, -4).float()  # so that gradients sum in float32, as ours do
    depth = depth.flatten(0, -4).float()
    count, channels, height, width = images.shape
    where = frustum_coordinates(projection.flatten(0, -3).float(), grid, bins)
    x, y, level = where.permute(4, 0, 2, 3, 1)  # each is [images, Y, X, Z]
    if spreads:
        is_seen = (x > -1) & (x < width) & (y > -1) & (y < height)
        serial = torch.arange(x.numel(), device=x.device).view(x.shape)
        x = torch.where(is_seen, x, serial % width)
        y = torch.where(is_seen, y, serial // width % height)
        level = torch.where(is_seen, level, -2)

    image = torch.arange(count, device=depth.device)[:, None, None, None]
    levels = _taps(level, bins.count)
    voxels = 0
    for (u, across), (v, down) in product(_taps(x, width), _taps(y, height)):
        along = sum(depth[image, i, v, u] * share for i, share in levels)
        voxels = voxels + (across * down * along)[..., None] * images.movedim(1, -1)[image, v, u]
    if features.dim() == 5:
        voxels = voxels.unflatten(0, features.shape[:2]).sum(dim=1)

    by_level = weight.unflatten(1, (channels, -1)).mT.flatten(1)
    return (voxels.to(weight.dtype).flatten(3) @ by_level.T).movedim(-1, 1)

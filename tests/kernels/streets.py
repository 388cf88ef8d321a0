"""Semantic occupancy grids of a street, which the tests and the benchmarks share."""

import torch

CLASSES = "road", "building", "car", "pole", "tree", "free"
FREE = CLASSES.index("free")
# Each class's number of objects, their size in metres, and their least and greatest |y|.
OBJECTS = {
    "building": (10, (12, 8, 9), (14, 36)),
    "car": (30, (4.4, 2, 1.6), (3, 12)),
    "pole": (20, (0.4, 0.4, 4), (7, 12)),
    "tree": (25, (2.4, 2.4, 5), (9, 38)),
}


def street(grid, seed=0, error=0.0):
    """Labels ``[Z, Y, X]`` of a road along x. Each object is misplaced by about `error` metres."""
    generator = torch.Generator().manual_seed(seed)
    centers = grid.centers()
    x, y, z = centers[0, 0, :, 0], centers[0, :, :1, 1], centers[:, :1, :1, 2]
    labels = torch.where(z < 0, 0, FREE).expand(centers.shape[:3]).to(torch.uint8)
    for name, (count, (length, width, height), (near, far)) in OBJECTS.items():
        along, across, side = torch.rand(3, count, generator=generator)
        places = torch.stack(
            [80 * along - 40, (near + (far - near) * across) * (side - 0.5).sign()]
        )
        for center in (places + error * torch.randn(2, count, generator=generator)).T:
            footprint = ((x - center[0]).abs() <= length / 2) & ((y - center[1]).abs() <= width / 2)
            labels.masked_fill_(footprint & (z >= 0) & (z < height), CLASSES.index(name))
    return labels


def lidar_origins(count):
    """The places ``[count, 3]`` of a car's LiDAR as it drives along that road."""
    origins = torch.tensor([0.9858, 0.13, 1.8402]).repeat(count, 1)
    origins[:, 0] += 8.7 * (torch.arange(count) - (count - 1) / 2)
    return origins

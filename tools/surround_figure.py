"""`python -m tools.surround_figure` draws docs/surround.png: a scene in each view transform."""

from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

import dp_kernels
from dp_kernels import DepthBins, VoxelGrid
from tests.kernels.rigs import IMAGE, nominal_rig

GRID = VoxelGrid((-24, -24, -0.4), (24, 24, 2), (160, 160, 3))
BINS = DepthBins(1, 36, 70, "uniform")
CARS = (11, 2, 0.2), (8, -9, 1.2), (-3, -12, 0), (-13, 3, -0.3), (-4, 10, 0.1), (10, 13, 2)
COLOURS = (9, 2, 2), (9, 6, 1), (2, 7, 3), (1, 5, 9), (6, 3, 8), (9, 4, 7)
VIEWS = {"front left": 5, "front": 0, "front right": 1, "back right": 2, "back": 3, "back left": 4}


def photograph(projection: Tensor, stride: int) -> dp_kernels.Raster:
    """Six cars on a chequered floor."""
    squares = torch.cartesian_prod(*[torch.arange(-21.0, 24, 6)] * 2)
    floor = torch.cat([squares, torch.tensor([-0.05, 6, 6, 0.1, 0]).expand(len(squares), 5)], dim=1)
    cars = torch.tensor([[x, y, 0.7, 4.2, 1.9, 1.4, yaw] for x, y, yaw in CARS])
    greys = 0.45 + 0.25 * (squares.sum(dim=1, keepdim=True) / 6 % 2).expand(-1, 3)
    scene = torch.cat([floor, cars]), torch.cat([greys, torch.tensor(COLOURS) / 10])
    boxes, colours = (t.expand(6, -1, -1) for t in scene)
    size = IMAGE[0] // stride, IMAGE[1] // stride
    return dp_kernels.rasterize_pillars(boxes, colours, torch.full((6, 3), 0.9), projection, size)


def from_above(voxels: Tensor) -> Tensor:
    """The mean colour of each column, whose last channel holds its weight. Forward is up."""
    sums = voxels[0].sum(dim=1)
    colour = torch.where(sums[3] > 0.01, sums[:3] / sums[3], 1)
    return colour.permute(2, 1, 0).flip(0, 1).clamp(0, 1)


def main() -> None:
    projection = nominal_rig().projection(4).float()
    image, distance, _ = photograph(projection, 4)
    features = torch.cat([image, torch.ones_like(image[:, :1])], dim=1)[None]
    depths = 1 + 0.5 * torch.arange(BINS.count)
    depth = (1 - (depths[:, None, None] - distance[:, None]).abs() / 0.5).clamp(min=0)[None]
    lift = dp_kernels.frustum_to_voxel
    maps = {
        "the lift without depth": lift(features, None, projection[None], GRID, None, reduce="mean"),
        "the lift with depth": lift(features, depth, projection[None], GRID, BINS),
        "bev_pool": dp_kernels.BEVPool(GRID, depths)(features, depth, projection[None]),
    }
    figure = Figure(figsize=(10, 6.6), layout="constrained")
    rows = figure.subplots(3, 3, height_ratios=(4, 4, 11))
    panels = {name: image[i].permute(1, 2, 0) for name, i in VIEWS.items()}
    panels |= {name: from_above(voxels) for name, voxels in maps.items()}
    for axes, (name, picture) in zip(rows.flat, panels.items(), strict=True):
        axes.imshow(picture)
        axes.set(title=name, xticks=[], yticks=[])
    figure.savefig(Path(__file__).parents[1] / "docs" / "surround.png", dpi=100)


if __name__ == "__main__":
    main()

"""The rivals are two forms in vectorised PyTorch."""

import pytest
import torch

import dp_kernels
from benchmarks.workloads import DEVICE, ON_GPU, sized
from diffpillars.datasets.apollo.car_templates import procedural_templates
from diffpillars.metrics.silhouettes import BAAM_VIEWS
from dp_kernels import reference


def by_windows(vertices, faces, projection, size):
    """Lists the pixels of each triangle's bounding box, and scatters those inside by depth."""
    seen = vertices @ projection[..., :3].mT + projection[:, None, :, 3]
    corners = seen[:, faces].flatten(0, 1)
    places = corners[..., :2] / corners[..., 2:]
    first = places.amin(dim=1).ceil().clamp(min=0).int()
    last = places.amax(dim=1).floor().minimum(places.new_tensor(size[::-1]) - 1).int()
    sides = (last - first + 1).clamp(min=0)
    corners[..., :2] -= first[:, None] * corners[..., 2:]  # or float32 would not do
    edges = torch.linalg.cross(corners.roll(-1, 1), corners.roll(1, 1))
    edges = edges / (edges[:, :1] * corners[:, :1]).sum(dim=-1, keepdim=True)

    areas = sides[:, 0] * sides[:, 1]
    owner = torch.repeat_interleave(areas.long())
    place = torch.arange(len(owner), device=owner.device) - (areas.cumsum(0) - areas)[owner]
    across, start, edges = sides[owner, 0], first[owner], edges.index_select(0, owner)
    u, v = place % across, place // across
    shares = edges[..., 0] * u[:, None] + edges[..., 1] * v[:, None] + edges[..., 2]
    keys = shares.sum(dim=1).reciprocal().view(torch.int32).long() << 32 | owner % len(faces)
    pixels = (owner // len(faces) * size[0] + start[:, 1] + v) * size[1] + start[:, 0] + u
    nothing = 2**63 - 1
    best = keys.new_full((len(projection), *size), nothing)
    best.view(-1).scatter_reduce_(0, pixels, keys.where(shares.amin(1) >= 0, nothing), "amin")
    silhouette = best < nothing
    depth = (best >> 32).int().view(torch.float32).where(silhouette, 0)
    return dp_kernels.MeshRaster(silhouette, depth, best.int().long())


@pytest.mark.real_gpu
def test_rasterize_meshes(race):
    templates = procedural_templates()
    projection = BAAM_VIEWS.projections(sized(100, 2), 128)
    given = [t.to(DEVICE) for t in (templates.vertices[0], templates.faces, projection.float())]
    rivals = {"PyTorch by windows": by_windows}
    if ON_GPU:  # on two CPU cores, a call takes minutes
        rivals["reference"] = reference.rasterize_meshes
    centers = given[0][given[1]].mean(dim=1)

    def comparable(raster):  # neighbouring faces have near centres, but not near numbers
        return *raster[:2], centers[raster.face] * raster.silhouette[..., None]

    race(
        "rasterize_meshes 100 × 128², 2700 triangles",
        lambda *mesh: dp_kernels.rasterize_meshes(*mesh, (128, 128)),
        {name: lambda *mesh, f=f: f(*mesh, (128, 128)) for name, f in rivals.items()},
        given,
        tolerance=1e-2,  # the rivals' float32 geometry moves a few edge pixels
        decode=dict.fromkeys(["ours", *rivals], comparable),
    )

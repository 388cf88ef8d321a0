import numpy as np
import pytest
import shapely
import torch
from scipy.spatial import ConvexHull
from torch.testing import assert_close

from dp_kernels import rasterize_meshes, reference
from dp_kernels._core.examples import look_at_cameras

LEVEL = torch.eye(4)[None, :3]  # (x, y, z) is seen at (x / z, y / z)


def drawn(device, *arguments):
    *tensors, size = arguments
    out = rasterize_meshes(*(t.to(device) for t in tensors), size)
    return type(out)(*(t.cpu() for t in out))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
@pytest.mark.parametrize("reach", [0.3, 6], ids=["small", "through the camera's plane"])
def test_raster_of_a_soup_is_the_reference(reach, dtype, target):
    corners = torch.randn(2, 150, 1, 3) * 2 + torch.randn(2, 150, 3, 3) * reach
    vertices, faces = corners.flatten(1, 2).to(dtype), torch.arange(450).view(-1, 3)
    faces, size = torch.stack([faces, faces.flip(0, 1)]), (37, 53)
    got = drawn(target, vertices, faces, look_at_cameras(size), size)
    want = reference.rasterize_meshes(vertices.double(), faces, look_at_cameras(size), size)
    assert want.face.unique().numel() > 3
    assert_close(got, want)


def test_raster_of_a_convex_body_is_its_outline(target):
    vertices = torch.nn.functional.normalize(torch.randn(300, 3), dim=1).double() * 2
    faces, size = torch.from_numpy(ConvexHull(vertices).simplices), (48, 64)
    projection = look_at_cameras(size)
    got = drawn(target, vertices, faces, projection, size).silhouette
    for silhouette, matrix in zip(got, projection, strict=True):
        seen = vertices @ matrix[:, :3].T + matrix[:, 3]
        outline = shapely.MultiPoint((seen[:, :2] / seen[:, 2:]).numpy()).convex_hull
        want = shapely.contains_xy(outline, *np.indices(size)[::-1])
        assert want.sum() > 100 and (silhouette.numpy() == want).all()


def test_raster_leaves_no_gap_where_edges_pass_through_pixel_centres(target):
    v, u = torch.meshgrid(*[torch.arange(-3.0, 33, 3, dtype=torch.float64)] * 2, indexing="ij")
    vertices = torch.stack([u, v, u**0], dim=-1) * (1 + torch.rand(12, 12, 1, dtype=u.dtype))
    quads = torch.arange(144).view(12, 12).unfold(0, 2, 1).unfold(1, 2, 1).reshape(-1, 4)
    faces = torch.cat([quads[:, :3], quads[:, 1:]])
    is_vertex = (torch.arange(29) % 3 == 0) & (torch.arange(29) % 3 == 0)[:, None]
    silhouette = drawn(target, vertices.view(-1, 3), faces, LEVEL, (29, 29)).silhouette
    assert (silhouette | is_vertex).all()


def test_raster_skips_padding_and_gives_ties_to_the_lower_face(target):
    vertices = torch.tensor([[0, 0, 2], [8, 0, 2], [0, 8, 2], [torch.nan, 0, 1], [torch.inf, 0, 1]])
    skipped = [[-1, -1, -1], [0, 1, 5], [0, 1, 3], [0, 2, 4], [0, 1, 1], [0, 0, 1], [2, 1, 2**40]]
    got = drawn(target, vertices, torch.tensor([*skipped, [2, 1, 0], [0, 1, 2]]), LEVEL, (6, 7))
    inside = (torch.arange(6)[:, None] + torch.arange(7) <= 4)[None]
    assert_close(tuple(got), (inside, inside * 2.0, inside * 8 - 1))


def test_raster_of_a_large_image_has_no_seams(device):
    vertices = torch.tensor([[-1.0, -1, 1], [9000, -3, 3], [-3, 9000, 3], [5, 900, 1], [900, 5, 1]])
    arguments = vertices.double(), torch.tensor([[0, 1, 2], [3, 4, 1]]), LEVEL, (700, 500)
    got, want = drawn(device, *arguments), reference.rasterize_meshes(*arguments)
    assert got.silhouette.all() and (got.face != want.face).sum() < 700  # those on an edge
    assert_close(got.depth[got.face == want.face], want.depth[got.face == want.face])


@pytest.mark.parametrize("sizes", [(0, 3, 1, 4), (2, 0, 1, 4), (2, 3, 0, 4), (2, 3, 1, 0)])
def test_raster_of_nothing(sizes, target):
    views, vertices, faces, side = sizes
    mesh = torch.rand(vertices, 3), torch.arange(3 * faces).view(faces, 3)
    got = drawn(target, *mesh, LEVEL.expand(views, 3, 4), (side, 5))
    assert got.face.shape == (views, side, 5) and (got.face == -1).all()

"""The tracer against closed-form geometry and radiometry."""

import math

import pytest
import torch
from torch.testing import assert_close

from dp_kernels import Ground, Lamps, Materials, Shapes, reference, trace_scenes
from tests.kernels.helpers import projections

SIZE = (48, 64)
EYE = torch.tensor([4.0, -3.0, 3.0])
PROJECTION = projections(SIZE, [EYE.tolist()])
PIXELS = torch.tensor([[[[u, v, 1.0] for u in range(SIZE[1])] for v in range(SIZE[0])]])
RAYS = PIXELS @ PROJECTION[0, :, :3].inverse().T.float()
LAMP, POWER = torch.tensor([1.0, 2.0, 6.0]), 50.0
NOTHING = [0.0] * 7


def trace(box, device, *, cylinder=False, bevel=0.0, lobes=(1, 0, 0), seeds=(0,), **options):
    def batched(value):
        tensor = torch.as_tensor(value, device=device)
        return tensor.expand(len(seeds), 1, *tensor.shape)

    colors = (batched([float(weight)] * 3) for weight in lobes)
    raster = trace_scenes(
        Shapes(batched(box), batched(cylinder), batched(bevel)),
        Materials(*colors, batched([0.2, 1e-3])),
        Lamps(batched(LAMP), batched(0.01), batched([POWER] * 3)),
        options.pop("ground", Ground(0.8)),
        PROJECTION.expand(len(seeds), 3, 4).to(device),
        SIZE,
        torch.tensor(seeds, device=device),
        **options,
    )
    return type(raster)(*(t.cpu() for t in raster))


def hit_points(raster):
    return EYE + RAYS * raster.depth[..., None]


def lit_ground(points):
    distance = (LAMP - points).norm(dim=-1)
    at_lamp = (LAMP - points) @ LAMP / LAMP.norm() / distance
    return 0.8 / math.pi * POWER * at_lamp.clamp(0) * (LAMP[2] / distance) / (math.pi * distance**2)


def test_the_ground_follows_the_inverse_square_law(device):
    raster = trace(NOTHING, device, samples=64)
    points = hit_points(raster)
    assert points[..., 2].abs().max() < 1e-4 and (raster.mask == -1).all()
    assert_close(raster.image[:, 0], lit_ground(points), rtol=0.01, atol=1e-4)


def test_a_sphere_casts_its_shadow_and_bounces_fill_it(device):
    ball = {"box": [0.0, 0, 1, 2, 2, 2, 0], "device": device, "bevel": 1.0}
    direct, bounced = trace(**ball, bounces=0), trace(**ball, bounces=3)
    points = hit_points(direct)
    to_lamp = torch.nn.functional.normalize(LAMP - points, dim=-1)
    miss = torch.linalg.cross(torch.tensor([0.0, 0, 1]) - points, to_lamp).norm(dim=-1)
    beside_ball = torch.nn.functional.max_pool2d(direct.mask.float(), 3, 1, 1) < 0
    shadow = beside_ball & (miss < 0.85)
    assert shadow.sum() > 20
    assert not direct.image[:, 0][shadow].any() and bounced.image[:, 0][shadow].mean() > 1e-3
    assert direct.image[:, 0][beside_ball & (miss > 1.2) & (points.norm(dim=-1) < 4)].all()


def test_a_mirror_shows_the_lit_ground(device):
    wall = trace([-0.5, 0, 2, 1, 40, 4, 0.0], device, lobes=(0, 0, 1), bounces=1, samples=64)
    mirrored = (EYE - RAYS * EYE[2] / RAYS[..., 2:]) * torch.tensor([-1, 1, 1])
    seen = (wall.mask == 0) & (hit_points(wall)[..., 2] > 0.3) & (mirrored[..., 0] < 4)
    assert seen.sum() > 100
    assert_close(wall.image[:, 0][seen], lit_ground(mirrored)[seen], rtol=0.05, atol=0)


@pytest.mark.parametrize(
    ("cylinder", "bevel"), [(False, 1.0), (False, 0.2), (True, 0.1), (True, 0.0)]
)
def test_hits_lie_on_the_surface(cylinder, bevel, device):
    raster = trace([0.2, 0, 1, 2, 2, 2, 0.5], device, cylinder=cylinder, bevel=bevel, samples=0)
    c, s = math.cos(0.5), math.sin(0.5)
    offsets = hit_points(raster)[raster.mask == 0] - torch.tensor([0.2, 0, 1])
    local = offsets @ torch.tensor([[c, -s, 0], [s, c, 0], [0, 0, 1]])
    if cylinder:
        local = torch.stack([local[:, :2].norm(dim=1), local[:, 2]], dim=1)
    beyond = local.abs() - (1 - bevel)
    distance = beyond.clamp(0).norm(dim=1) + beyond.amax(dim=1).clamp(max=0) - bevel
    assert len(distance) > 400 and distance.abs().max() < 1e-3


def test_a_sharp_box_has_the_rasterisers_outline(device):
    boxes = torch.tensor([[[0.2, 0, 1, 2.5, 1, 2, 0.5]]])
    want = reference.rasterize_pillars(boxes, boxes, boxes[0], PROJECTION, SIZE).mask
    assert (trace(boxes[0, 0], device, samples=0).mask != want).sum() <= 3


def test_the_backdrop_is_a_quarter_circle(device):
    points = hit_points(trace(NOTHING, device, ground=Ground(0.8, math.pi, 1, 8), samples=0))
    x, _, z = points[points[..., 2] > 1e-3].unbind(-1)
    assert len(x) > 100 and (x < -1).all()
    assert_close(torch.hypot(x + 1, z - 8), torch.full_like(x, 8))


def test_a_picture_depends_on_its_seed_and_not_on_its_batch(device):
    scene = {"box": [0.0, 0, 1, 2, 2, 2, 0], "device": device, "lobes": (0.3, 0.3, 0.3)}
    together, alone = trace(**scene, seeds=(5, 7)).image, trace(**scene, seeds=(7,)).image
    assert torch.equal(together[1], alone[0]) and not torch.equal(together[0], alone[0])

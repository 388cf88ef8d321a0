"""The tracer against closed-form geometry and radiometry."""

import math

import pytest
import torch
from torch.testing import assert_close

from dp_kernels import Ground, Lamps, Materials, Shapes, reference, trace_scenes, trace_surfaces
from dp_kernels._core.examples import look_at_cameras
from tests.kernels.helpers import random_boxes

SIZE = (48, 64)
EYE = torch.tensor([4.0, -3.0, 3.0])
PROJECTION = look_at_cameras(SIZE, [EYE.tolist()])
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
        Materials(*colors, batched([0.2, 1e-3]), *map(batched, options.pop("finish", ()))),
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


def on_ball(raster):
    """The pixels well inside a unit ball at (0, 0, 1), and their normals, views and lamp's rays."""
    inner = -torch.nn.functional.max_pool2d(-raster.mask.float(), 5, 1, 2) == 0
    points = hit_points(raster)[inner].double()
    towards = (points - torch.tensor([0, 0, 1]), EYE - points, LAMP - points)
    distance = towards[2].norm(dim=-1)
    arriving = POWER / math.pi * (towards[2] @ LAMP.double()) / LAMP.norm() / distance**3
    return inner, *(torch.nn.functional.normalize(v, dim=-1) for v in towards), arriving


@pytest.mark.parametrize("stretch", [1.0, 0.6])
def test_a_rough_ball_follows_ggx(stretch, device):
    """Heitz's (2014) formulas, with the tangent around the upright axis."""
    ball = [0.0, 0, 1, 2, 2, 2, 0]
    raster = trace(
        ball, device, bevel=1.0, lobes=(0, 1, 0), finish=(0.0, stretch), bounces=0, samples=256
    )
    inner, n, view, light, arriving = on_ball(raster)
    t = torch.nn.functional.normalize(torch.stack([-n[:, 1], n[:, 0], 0 * n[:, 0]], dim=1), dim=1)
    frame, ax, ay = (
        torch.stack([t, torch.linalg.cross(n, t), n], dim=1),
        0.2 * stretch,
        0.2 / stretch,
    )

    def local(v):
        return (frame @ v[..., None])[..., 0].unbind(-1)

    def smith(x, y, z):
        return (-1 + (1 + ((ax * x) ** 2 + (ay * y) ** 2) / z**2).sqrt()) / 2

    x, y, z = local(torch.nn.functional.normalize(view + light, dim=1))
    density = 1 / (math.pi * ax * ay * ((x / ax) ** 2 + (y / ay) ** 2 + z**2) ** 2)
    shadowing = 1 / (1 + smith(*local(view))) / (1 + smith(*local(light)))
    want = density * shadowing / (4 * local(view)[2]) * arriving * (local(light)[2] > 0)
    assert (raster.image[:, 0][inner] - want).abs().sum() < 0.06 * want.sum()


def test_sheen_whitens_a_black_ball_towards_its_rim(device):
    ball = [0.0, 0, 1, 2, 2, 2, 0]
    raster = trace(
        ball, device, bevel=1.0, lobes=(0, 0, 0), finish=(0.5, 1.0), bounces=0, samples=256
    )
    inner, n, view, light, arriving = on_ball(raster)
    want = 0.5 * (1 - (n * view).sum(1)) ** 3 / math.pi * (n * light).sum(1).clamp(0) * arriving
    assert (raster.image[:, 0][inner] - want).abs().sum() < 0.06 * want.sum()


def gbuffers(boxes, bevel, device, side=0.01, size=SIZE, **options):
    boxes = torch.as_tensor(boxes, dtype=torch.float32, device=device).view(1, -1, 7)
    shapes = Shapes(boxes, boxes[..., 0].isnan(), torch.full_like(boxes[..., 0], bevel))
    lamp = (torch.as_tensor(x, device=device)[None, None] for x in (LAMP, side, [POWER] * 3))
    view = look_at_cameras(size, [EYE.tolist()]).to(device), size
    layers = trace_surfaces(shapes, Lamps(*lamp), Ground(0.8), *view, **options)
    return [type(s)(*(t[0].cpu().movedim(0, -1) for t in s[:3]), s.mask[0].cpu()) for s in layers]


def test_the_surfaces_of_a_ball_and_of_the_ground_that_it_mirrors(device):
    seen, mirrored = gbuffers([0, 0, 1, 2, 2, 2, 0], 1.0, device)
    rays, center = torch.nn.functional.normalize(RAYS[0], dim=-1), torch.tensor([0.0, 0, 1])
    along = rays @ (center - EYE)
    chord = 1 - (center - EYE).square().sum() + along**2
    ball, ground = chord > 0.05, chord < -0.05
    assert ball.sum() > 200 and (seen.mask[ball] == 0).all() and (seen.mask[ground] == -1).all()
    points = EYE + rays * (along - chord.sqrt())[..., None]
    assert_close(seen.point[ball], points[ball], rtol=0, atol=5e-3)
    assert_close(seen.normal[ball], (points - center)[ball], rtol=0, atol=5e-3)

    onwards = rays - 2 * (rays * seen.normal).sum(-1, keepdim=True) * seen.normal
    down, up = ball & (onwards[..., 2] < -0.2), ball & (onwards[..., 2] > 0)
    floor = seen.point - onwards * seen.point[..., 2:] / onwards[..., 2:]
    assert down.any() and (mirrored.mask[down] == -1).all()
    assert_close(mirrored.point[down], floor[down], rtol=0, atol=2e-3)
    assert up.any() and (mirrored.mask[up | ground] == -2).all()
    assert not any(field[up | ground].any() for field in mirrored[:3])

    for layer in (seen, mirrored):
        to_lamp = torch.nn.functional.normalize(LAMP - layer.point, dim=-1)
        miss = torch.linalg.cross(center - layer.point, to_lamp).norm(dim=-1)
        lit, dark = (layer.mask == -1) & (miss > 1.02), (layer.mask == -1) & (miss < 0.98)
        assert lit.any() and dark.any() and not layer.irradiance[dark].any()
        want = lit_ground(layer.point[lit]) * math.pi / 0.8
        assert_close(layer.irradiance[lit][:, 0], want, rtol=2e-3, atol=1e-4)


def test_a_penumbra_is_the_share_of_the_lamp_that_shows(device):
    box = [0.0, 0, 1, 1.5, 1.5, 2, 0.3]
    (exact, _), (rough, _) = (gbuffers(box, 0.0, device, side=1.5, samples=n) for n in (256, 8))
    share = exact.irradiance[..., 0] / (lit_ground(exact.point) * math.pi / 0.8)
    penumbra = (exact.mask == -1) & (share > 0.2) & (share < 0.8)
    assert penumbra.sum() > 10
    errors = (rough.irradiance - exact.irradiance)[..., 0] / exact.irradiance[..., 0] * share
    assert errors[penumbra].abs().mean() < 0.08


@pytest.mark.parametrize("size", [(1, 1), (23, 31)])
def test_many_shapes_and_sizes_that_fill_no_packet(size, target):
    boxes = random_boxes(1, 70, spread=2.5).float()
    boxes[..., 3:6] *= 0.4
    boxes[..., 2] = boxes[..., 2].abs() + boxes[..., 5]
    want = reference.rasterize_pillars(
        boxes, boxes, boxes[:, 0], look_at_cameras(size, [EYE.tolist()]), size
    )
    mask = gbuffers(boxes, 0.0, target, size=size)[0].mask.clamp(-1)
    assert (mask != want.mask[0]).float().mean() < 0.01
    assert size == (1, 1) or mask.max() >= 64

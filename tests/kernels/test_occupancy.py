import itertools
import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from dp_kernels import VoxelGrid, cast_rays, reference
from tests.kernels.helpers import GRID
from tests.kernels.isa import on_threads

UNIT_GRID = VoxelGrid((0, 0, 0), (5, 4, 3), (5, 4, 3))


def occupancy(batch, grid, density=0.1):
    return torch.rand(batch, *grid.shape[::-1]) < density


def cast_on(device, occupied, origins, directions, grid):
    hits = cast_rays(occupied.to(device), origins.to(device), directions.to(device), grid)
    return hits.distance.cpu(), hits.voxel.cpu()


def assert_is_reference(*arguments, device="cpu"):
    assert_close(cast_on(device, *arguments), tuple(reference.cast_rays(*arguments)))


def by_slabs(occupied, origins, directions, grid):
    """Intersects each ray [M, 3] with every voxel as a box. It holds where there are no ties."""
    unit = (directions / directions.norm(dim=1, keepdim=True))[:, None]
    offsets = grid.centers(torch.float64).view(-1, 3) - origins[:, None]
    reach = unit.new_tensor(grid.cell_size) / 2 / unit.abs()
    entries = (offsets / unit - reach).amax(-1).clamp(min=0)
    exits = (offsets / unit + reach).amin(-1)
    is_met = entries < exits
    nearest_hit = exits.where(is_met & occupied.flatten(), math.inf).min(-1)
    last = exits.where(is_met, -1).max(-1)
    has_hit = nearest_hit.values.isfinite()
    index = nearest_hit.indices.where(has_hit, last.indices) * is_met.any(-1)
    voxels = torch.stack(torch.unravel_index(index, occupied.shape)[::-1], dim=-1)
    return nearest_hit.values.where(has_hit, last.values), voxels


def assert_agrees_with_slabs(device):
    occupied = occupancy(1, GRID, 0.08)
    origins = torch.randn(700, 3).double() * torch.tensor([3, 3, 1])
    directions = torch.randn(700, 3).double() * torch.tensor([3, 3, 1])
    distance, voxel = cast_on(device, occupied, origins[None], directions[None], GRID)
    want = by_slabs(occupied[0], origins, directions, GRID)
    assert_close((distance[0], voxel[0]), want, rtol=1e-12, atol=1e-12)
    is_hit = occupied[0][*voxel[0].T.flip(0)] & (distance[0] >= 0)
    assert is_hit.sum() > 50 and (distance < 0).sum() > 50 and (~is_hit & (distance > 0)).sum() > 50


def test_against_every_voxel_as_a_box(target):
    assert_agrees_with_slabs(target)


def exact_walk(occupied, origin, direction):
    """Steps from voxel to voxel of UNIT_GRID in rational arithmetic."""
    voxel = [math.floor(x) for x in origin]
    result = -1, [0, 0, 0]
    for _ in range(30):
        faces = {i: voxel[i] + (direction[i] > 0) for i in (2, 1, 0) if direction[i]}
        times = {i: (face - Fraction(origin[i])) / direction[i] for i, face in faces.items()}
        axis = min(times, key=times.get)
        if all(0 <= i < size for i, size in zip(voxel, UNIT_GRID.shape, strict=True)):
            result = float(times[axis]) * math.hypot(*direction), voxel.copy()
            if occupied[voxel[2]][voxel[1]][voxel[0]]:
                break
        voxel[axis] += 1 if direction[axis] > 0 else -1
    return result


@pytest.fixture(scope="module")
def ties():
    """Rays along faces and through edges and corners, from in and around UNIT_GRID."""
    torch.manual_seed(0)
    occupied = occupancy(1, UNIT_GRID, 0.2)
    directions = [x for x in itertools.product((-2, -1, 0, 1, 2), repeat=3) if any(x)] * 8
    origins = torch.randint(-2, 11, (len(directions), 3)) / 2
    pairs = zip(origins.tolist(), directions, strict=True)
    distances, voxels = zip(*(exact_walk(occupied[0].tolist(), *x) for x in pairs), strict=True)
    arguments = occupied, origins[None], torch.tensor([directions]).float(), UNIT_GRID
    return arguments, (torch.tensor([distances]), torch.tensor([voxels]))


def test_ties_step_along_z_then_y_then_x(ties, target):
    arguments, want = ties
    assert_close(cast_on(target, *arguments), want)
    assert_close(tuple(reference.cast_rays(*arguments)), want)


def test_each_instruction_set(ties, isa):
    arguments, want = ties
    assert_close(cast_on("cpu", *arguments), want)
    assert_agrees_with_slabs("cpu")


def test_threads_change_nothing():
    arguments = occupancy(3, GRID), torch.randn(3, 5, 1, 3), torch.randn(999, 3), GRID
    results = [on_threads(count, lambda: cast_rays(*arguments)) for count in (1, 3)]
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("batch", "origins", "directions", "shape"),
    [
        (2, (2, 3, 1), (50,), (2, 3, 50)),
        (2, (2, 1), (2, 145), (2, 145)),
        (2, (), (1, 9), (2, 9)),
        (2, (2,), (), (2,)),
        (2, (), (), (2,)),
        (2, (2, 1, 4, 1), (1, 3, 1, 5), (2, 3, 4, 5)),
        (2, (2, 0, 1), (5,), (2, 0, 5)),
        (2, (2, 1), (0,), (2, 0)),
        (0, (1, 1), (5,), (0, 5)),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
def test_shapes_and_dtypes(batch, origins, directions, shape, dtype, target):
    rays = torch.randn(*origins, 3, dtype=dtype), torch.randn(*directions, 3).half()
    arguments = occupancy(batch, GRID), *rays, GRID
    assert cast_on(target, *arguments)[0].shape == shape
    assert_is_reference(*arguments, device=target)


@pytest.mark.parametrize(("free", "full"), [(0.5, 0.51), (math.nan, math.inf), (0, 1), (-3, 256)])
def test_a_value_above_a_half_is_occupied(free, full):
    occupied = occupancy(2, GRID)
    values = torch.where(occupied, full, free).permute(0, 3, 2, 1).contiguous().permute(0, 3, 2, 1)
    rays = torch.rand(2, 1, 3), torch.randn(200, 3), GRID
    assert_close(cast_rays(values, *rays), cast_rays(occupied, *rays), rtol=0, atol=0)


@pytest.mark.parametrize(
    "value", [math.nan, math.inf, -math.inf, 0, -0.0, 1e-320, -1e-320, 1e17, -1e30, 1e308, -1e308]
)
def test_odd_values_affect_only_their_own_ray(value, target):
    origins = torch.rand(1, 60, 3).double()
    directions = torch.randn(1, 60, 3).double()
    origins[0, :3].fill_diagonal_(value)
    directions[0, 3:6].fill_diagonal_(value)
    directions[0, 6] = value
    origins[0, 7:10].fill_diagonal_(value)
    directions[0, 7:10] = -math.copysign(1, value) * torch.eye(3)
    arguments = occupancy(1, GRID), origins, directions, GRID
    assert_is_reference(*arguments, device=target)
    if not math.isfinite(value):
        distance, voxel = cast_on(target, *arguments)
        assert (distance[0, :10] == -1).all() and not voxel[0, :10].any()
        assert (distance[0, 10:] > 0).all()


@given(
    seed=st.integers(0, 2**31),
    shape=st.tuples(*[st.integers(1, 40)] * 3),
    unit=st.floats(1e-20, 1e20),
    away=st.sampled_from([0.1, 1, 1e3, 1e9]),
    density=st.sampled_from([0, 0.02, 1]),
)
def test_rays_from_any_distance_in_any_unit(seed, shape, unit, away, density):
    torch.manual_seed(seed)
    grid = VoxelGrid((-unit, -2 * unit, 0), (unit, unit, unit), shape)
    targets = torch.rand(2, 40, 3).double() * unit
    origins = targets + torch.randn(2, 40, 3).double() * unit * away
    arguments = occupancy(2, grid, density), origins, targets - origins, grid
    got = cast_on("cpu", *arguments)
    assert (got[0] > 0).all()
    assert_close(got, tuple(reference.cast_rays(*arguments)), rtol=1e-14, atol=0)


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"occupied": torch.ones(2, 11, 7, 3)}, r"occupied must have shape \[B, Z=3, Y=7, X=11\]"),
        ({"origins": torch.ones(3, 1, 3)}, r"origins and directions must broadcast to \[B=2"),
        ({"origins": torch.ones(2, 4, 3)}, r"got shapes \[2, 4, 3\] and \[5, 3\]"),
        ({"directions": torch.ones(5, 3, requires_grad=True)}, "no gradient for directions"),
        ({"grid": (11, 7, 3)}, "grid must be a VoxelGrid"),
        ({"grid": VoxelGrid((0, 0, 0), (1, 1, 1), (2**16, 2**15, 1))}, "fewer than 2³¹"),
    ],
)
def test_a_bad_argument_is_named(change, says):
    rays = {"origins": torch.ones(2, 1, 3), "directions": torch.ones(5, 3)}
    with pytest.raises((TypeError, ValueError), match=says):
        cast_rays(**{"occupied": occupancy(2, GRID), "grid": GRID} | rays | change)

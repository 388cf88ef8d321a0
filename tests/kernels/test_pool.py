import math
from fractions import Fraction
from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import dp_kernels
from dp_kernels import VoxelGrid, bev_pool, frustum_cells, reference
from tests.kernels.helpers import GRID, assert_matches_reference, require_memory, with_gradients
from tests.kernels.isa import each_dtype, on_threads
from tests.kernels.rigs import nominal_rig

NAN, INF = float("nan"), float("inf")


def problem(batch=2, cameras=3, channels=5, depths=4, size=(6, 5), grid=GRID, cells=None):
    """A call for `assert_matches_reference`. By default, cells come in short runs down a column."""
    shape = batch, cameras, depths, *size
    if cells is None:
        cells = torch.randint(-9, math.prod(grid.shape) + 9, (*shape[:3], 1, size[1]))
        cells = (cells + (torch.rand(shape) < 0.3).cumsum(dim=3) % 3).int()
    inputs = [torch.randn(batch, cameras, channels, *size), torch.rand(shape)]
    return (lambda ops, f, d: ops.bev_pool(f, d, cells.to(d.device), grid)), inputs


def ours(call, inputs, device, dtype=torch.float32):
    return with_gradients(lambda *x: call(dp_kernels, *x), inputs, dtype, device)


CASES = {
    "runs": {},
    "several strips": {"batch": 1, "cameras": 1, "size": (19, 37), "depths": 2},
    "several channel blocks": {"batch": 1, "cameras": 1, "channels": 135},
    "one of everything": {"batch": 1, "cameras": 1, "channels": 1, "depths": 1, "size": (1, 1)},
    "one cell": {"grid": VoxelGrid((0, 0, 0), (1, 1, 1), (1, 1, 1))},
    "all outside": {"cells": torch.full((2, 3, 4, 6, 5), -1, dtype=torch.int32)},
    **{f"no {name}": {name: 0} for name in ("batch", "cameras", "channels", "depths")},
    "no rows": {"size": (0, 5)},
}


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(case, target, either_mode):
    assert_matches_reference(*problem(**CASES[case]), target)


@each_dtype
def test_each_dtype(dtype, target, either_mode):
    call, inputs = problem(channels=12)
    inputs = [t.to(dtype) for t in inputs]
    want = with_gradients(lambda *x: call(reference, *x), inputs, torch.float64)
    rounding = max(torch.finfo(dtype).eps / 2, 1e-12)  # of the result alone, not of partial sums
    slack = 1e-12 if dtype == torch.float64 else 1e-5
    assert_close(ours(call, inputs, target, dtype), want, rtol=rounding, atol=slack)


@pytest.mark.parametrize("channels", [3, 16, 23, 80, 128, 150])
def test_each_instruction_set(channels, isa):
    for dtype in (torch.float32, torch.float64, torch.bfloat16):
        assert_matches_reference(*problem(channels=channels, size=(18, 21)), dtype=dtype)


def test_the_reference_is_the_plain_sum():
    features, depth = torch.randn(2, 2, 3, 2, 3).double(), torch.rand(2, 2, 2, 2, 3).double()
    cells, grid = torch.randint(-2, 14, depth.shape), VoxelGrid((0, 0, 0), (1, 1, 1), (3, 2, 2))
    want = torch.zeros(2, 3, 12).double()
    for b, n, d, v, u in product(*map(range, depth.shape)):
        if 0 <= (cell := cells[b, n, d, v, u]) < 12:
            want[b, :, cell] += depth[b, n, d, v, u] * features[b, n, :, v, u]
    assert_close(reference.bev_pool(features, depth, cells, grid), want.view(2, 3, 2, 2, 3))


@given(
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 40), st.integers(1, 20)),
    size=st.tuples(st.integers(1, 35), st.integers(1, 35)),
    order=st.permutations(range(5)),
    threads=st.sampled_from([1, 3]),
)
def test_any_sizes_and_memory_orders(sizes, size, order, threads):
    call, inputs = problem(*sizes, size)
    back = [order.index(axis) for axis in range(5)]

    def reordered(ops, *tensors):
        return call(ops, *(t.permute(order).contiguous().permute(back) for t in tensors))

    on_threads(threads, lambda: assert_matches_reference(reordered, inputs, dtype=torch.float64))


def test_an_input_at_an_odd_address(target):
    call, inputs = problem(channels=8)

    def shifted(ops, features, depth):
        flat = torch.cat([features.new_zeros(1), features.movedim(2, -1).flatten()])
        return call(ops, flat[1:].view(2, 3, 6, 5, 8).movedim(-1, 2), depth)

    assert_matches_reference(shifted, inputs, target)


@pytest.mark.parametrize(
    ("dtype", "cell"),
    [
        (torch.int32, -(2**31)),
        (torch.int32, 2**31 - 1),
        (torch.int64, 2**32 + 5),
        (torch.uint8, 231),
    ],
)
def test_a_cell_out_of_range_is_skipped_whatever_its_point_holds(dtype, cell, target, either_mode):
    cells = torch.tensor([5, cell, 5], dtype=dtype).view(1, 1, 1, 3, 1)
    call, (features, depth) = problem(1, 1, 2, 1, (3, 1), cells=cells)
    features[..., 1, 0] = depth[..., 1, 0] = NAN
    voxels, *grads = ours(call, [features, depth], target)
    assert_close(voxels.flatten(2)[0, :, 5], (features * depth).nansum(dim=3).flatten().double())
    assert voxels.count_nonzero() == 2 and not any(grad[..., 1, 0].any() for grad in grads)


def test_values_of_every_size_and_kind_stay_in_their_own_cells(target, either_mode):
    pairs = [(1e30, 1e22), (1e-30, 3e-30), (INF, 1), (INF, -INF), (NAN, 1), (1, -1), (3e38, -1e38)]
    features = torch.tensor(pairs).view(1, 1, 1, -1, 2)
    cells = torch.arange(len(pairs))[:, None].expand(features.shape)
    given = (t.to(target) for t in (features, torch.ones_like(features), cells))
    got = bev_pool(*given, GRID).flatten()[: len(pairs)].cpu()
    assert_close(got, features.sum(dim=-1).flatten(), rtol=1e-6, atol=0, equal_nan=True)


def test_the_cpu_gives_the_same_bits_on_any_number_of_threads():
    case = problem(2, 3, 24, 20, (16, 40))
    results = [on_threads(count, lambda: ours(*case, "cpu")) for count in (1, 2, 3, 7)]
    assert_close(results[1:], results[:-1], rtol=0, atol=0)


@pytest.mark.parametrize(
    "target", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.real_gpu
def test_only_deterministic_mode_repeats_exactly_on_a_gpu(target, either_mode):
    case = problem(1, 2, 8, 20, (2, 30), cells=torch.randint(3, (1, 2, 20, 2, 30)))
    first, *others = (ours(*case, target)[0] for _ in range(4))
    repeats = all(torch.equal(first, other) for other in others)
    assert repeats == torch.are_deterministic_algorithms_enabled()


@pytest.mark.slow
@pytest.mark.xdist_group("gigabytes")
def test_voxels_past_two_to_the_31_values(target):
    require_memory(target, 14)
    grid, last = VoxelGrid((0, 0, 0), (1, 1, 1), (2**12, 2**11 + 1, 1)), 2**23 + 2**12 - 1
    features, depth = torch.rand(2, 1, 128, 1, 1), torch.rand(2, 1, 1, 1, 1)
    leaves = [t.to(target).requires_grad_() for t in (features, depth)]
    voxels = bev_pool(*leaves, torch.full(depth.shape, last, device=target), grid)
    assert_close(voxels[:, :, 0, -1, -1].cpu(), (features * depth).flatten(1))
    grads = torch.autograd.grad(voxels, leaves, voxels.detach())
    want = features * depth**2, (features**2).sum(dim=2, keepdim=True) * depth
    assert_close(grads, want, check_device=False)


def test_depths_more_than_two_to_the_31_apart(target):
    require_memory(target, 14)
    call, inputs = problem(1, 1, depths=3)
    features, depth = (t.to(target, torch.float16) for t in inputs)
    spread = depth.new_empty_strided(depth.shape, (0, 0, 2**30 + 7, 5, 1)).copy_(depth)
    assert_close(call(dp_kernels, features, spread), call(dp_kernels, features, depth))


def test_cells_of_a_rig_match_the_reference(target):
    projection = torch.stack([nominal_rig().projection(64, degrees) for degrees in (0, 5.4)])
    grid = VoxelGrid((-51.2, -40, -5), (51.2, 40, 3), (128, 101, 3))
    depths = torch.tensor([-7, 0, 1, 13.3, 41, 59, 1e300, INF, NAN], dtype=torch.float64)
    want = reference.frustum_cells(projection, depths, (4, 11), grid)
    got = frustum_cells(projection.to(target), depths.to(target), (4, 11), grid).cpu()
    assert torch.equal(got, want) and (want[:, :, 2] >= 0).all() and (want[:, :, 6:] == -1).all()


@pytest.mark.parametrize("focal", [1, 3, 49])
def test_a_point_on_a_face_belongs_to_the_cell_above_it(focal, target):
    projection = torch.tensor([[focal, 0, 6, 0], [0, -focal, 3, 0], [0, 0, 1.0, 0]], device=target)
    grid, depths = VoxelGrid((-3, -1.5, 0), (3, 1.5, 98), (8, 2, 2)), [0.75, 3, 49, 98]
    got = frustum_cells(projection[None, None], projection.new_tensor(depths), (7, 13), grid)
    for (d, w), v, u in product(enumerate(map(Fraction, depths)), range(7), range(13)):
        point = (u - 6) * w / focal, (3 - v) * w / focal, w
        x, y, z = (
            (point[i] - Fraction(grid.lower[i])) // Fraction(grid.cell_size[i]) for i in range(3)
        )
        is_inside = 0 <= x < 8 and 0 <= y < 2 and 0 <= z < 2
        assert got[0, 0, d, v, u] == ((z * 2 + y) * 8 + x if is_inside else -1)


@pytest.mark.parametrize("axis", range(3))
def test_a_point_just_outside_lands_in_no_border_cell(axis, target):
    grid = VoxelGrid((-51.2,) * 3, (51.2,) * 3, (128,) * 3)
    projection = torch.eye(3, 4).double()[[(axis + 1) % 3, (axis + 2) % 3, axis]].to(target)
    depths = projection.new_tensor([-51.2 - 1e-12, -51.9, 51.2 + 1e-12, 1e-12 - 51.2, 51.2 - 1e-12])
    cells = frustum_cells(projection[None, None], depths, (1, 1), grid).flatten().tolist()
    assert cells[:3] == [-1] * 3 and [x // 128**axis % 128 for x in cells[3:]] == [0, 127]


@pytest.mark.parametrize("value", [0, NAN, INF])
def test_a_broken_camera_gives_no_cells_and_spares_the_others(value, target):
    projection = nominal_rig().projection(64)[None].to(target)
    projection[0, 2, 0] = value
    grid = VoxelGrid((-50, -50, -50), (50, 50, 50), (5, 5, 5))
    cells = frustum_cells(projection, torch.tensor([2, 9], device=target), (4, 11), grid)
    assert (cells[0] >= 0).flatten(1).double().mean(dim=1).tolist() == [1, 1, 0, 1, 1, 1]


@pytest.mark.parametrize(
    "shape", [(0, 2, 3, 4, 5), (1, 0, 3, 4, 5), (1, 2, 0, 4, 5), (1, 2, 3, 0, 5)]
)
def test_no_cells(shape, target):
    projection, depths = torch.rand(*shape[:2], 3, 4), torch.rand(shape[2])
    assert frustum_cells(projection.to(target), depths.to(target), shape[3:], GRID).shape == shape


def test_the_module_keeps_its_depths_exact_in_half_precision():
    projection, depths = nominal_rig().projection(64)[None], [1.001 + 7.3 * i for i in range(8)]
    grid = VoxelGrid((-54, -54, -10), (54, 54, 10), (360, 360, 1))
    pool = dp_kernels.BEVPool(grid, depths).to("meta").to_empty(device="cpu")
    pool = pool.type(torch.float32).bfloat16()
    features, depth = torch.rand(2, 1, 6, 8, 4, 11).bfloat16()
    cells = reference.frustum_cells(projection, projection.new_tensor(depths), (4, 11), grid)
    want = reference.bev_pool(features, depth, cells, grid)
    compiled = torch.compile(pool, fullgraph=True, backend="aot_eager")
    assert_close([form(features, depth, projection) for form in (pool, compiled)], [want] * 2)
    assert not pool.state_dict()
    with pytest.raises(ValueError, match=r"BEVPool: depth must have shape \[B=1, N=6, 8,"):
        pool(features, depth[:, :, :7], projection)


def test_the_module_can_be_built_on_the_meta_device():
    depths = [5.1, 7.2]
    with torch.device("meta"):
        pools = [dp_kernels.BEVPool(GRID, depths) for _ in range(2)]
        with pytest.raises(ValueError, match="depths is on the meta device and has no values"):
            dp_kernels.BEVPool(GRID, torch.tensor(depths))
    pools[0].to_empty(device="cpu")
    pools[1].load_state_dict({}, assign=True)
    given = *torch.rand(2, 1, 6, 2, 4, 11), nominal_rig().projection(64)[None] * 2
    want = dp_kernels.BEVPool(GRID, depths)(*given)
    assert want.any() and all(torch.equal(pool(*given), want) for pool in pools)

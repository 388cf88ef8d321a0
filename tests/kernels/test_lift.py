from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

import dp_kernels
from dp_kernels import DepthBins, VoxelGrid, reference
from dp_kernels._core.examples import look_at_cameras
from dp_kernels.reference.lift import frustum_coordinates
from dp_kernels.structures import SPACINGS
from tests.kernels.helpers import (
    BINS,
    GRID,
    assert_matches_reference,
    require_memory,
    skip_interpreted_bfloat16,
    with_gradients,
)
from tests.marks import slow_on_cpu

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, on NaN

OPS = ["frustum_to_voxel", "bev_collapse", "frustum_to_bev"]


def problem(op, grid=GRID, bins=BINS, size=(5, 8), channels=5, outputs=4, projection=None):
    """A call for `assert_matches_reference`, and its differentiable inputs."""
    projection = look_at_cameras(size) if projection is None else projection
    batch, (nx, ny, nz) = len(projection), grid.shape
    features = torch.randn(batch, channels, *size)
    depth = torch.randn(batch, bins.count, *size).softmax(dim=1)
    weight = torch.randn(outputs, channels * nz)
    if op == "bev_collapse":
        voxels = torch.randn(batch, channels, nz, ny, nx)
        return (lambda ops, *x: ops.bev_collapse(*x)), [voxels, weight]

    def call(ops, features, depth, *weight):
        return getattr(ops, op)(features, depth, projection.to(depth.device), grid, bins, *weight)

    return call, [features, depth, weight] if op == "frustum_to_bev" else [features, depth]


CASES = {
    "lid": {},
    "uniform": {"bins": replace(BINS, spacing="uniform")},
    "sid": {"bins": replace(BINS, spacing="sid")},
    "unaligned bins": {"bins": replace(BINS, align_corners=False)},
    "unaligned sid": {"bins": replace(BINS, spacing="sid", align_corners=False)},
    "several channel blocks": {"channels": 70, "outputs": 67},
    "one-cell axes": {
        "grid": VoxelGrid((-1, -2, 0), (1, 2, 1), (1, 3, 1)),
        "bins": DepthBins(9, 14, 1),
        "size": (1, 1),
        "channels": 1,
        "outputs": 1,
    },
    "camera inside the grid": {
        "projection": look_at_cameras((5, 8), [(1.1, 0.7, 0.9)]),
        "bins": DepthBins(0, 5, 7, "uniform"),
    },
    "voxels on pixels, bins and borders": {
        "grid": VoxelGrid((-5, -5, -1), (11, 9, 11), (8, 7, 6)),
        "bins": DepthBins(2, 8, 3, "uniform"),
        "size": (3, 4),
        "projection": torch.eye(3, 4)[None],
    },
    "empty view": {"projection": -look_at_cameras((5, 8))},
    "empty batch": {"projection": torch.empty(0, 3, 4)},
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("op", OPS)
def test_values_and_gradients(op, case, backend, either_mode):
    call, inputs = problem(op, **CASES[case])
    assert case.startswith("empty") or call(reference, *inputs).any()
    assert_matches_reference(call, inputs, backend)


@pytest.mark.parametrize("op", OPS)
def test_float64(op):
    assert_matches_reference(*problem(op), dtype=torch.float64)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("op", OPS)
def test_half_precision(op, dtype, backend, either_mode, only_triton, request):
    skip_interpreted_bfloat16(request, dtype)
    assert_matches_reference(*problem(op, channels=16, outputs=16), backend, dtype)


@pytest.mark.parametrize("case", [name for name in CASES if name != "one-cell axes"])
def test_the_half_precision_backward(case, backend, only_triton):
    assert_matches_reference(*problem("frustum_to_bev", **CASES[case]), backend, torch.half)


def test_the_half_precision_backward_of_one_pixel(backend, only_triton):
    """With so few values, PyTorch's own error may be nearly zero by chance, and is no measure."""
    call, inputs = problem("frustum_to_bev", **CASES["one-cell axes"])
    inputs = [t.half() for t in inputs]
    got = with_gradients(lambda *x: call(dp_kernels, *x), inputs, torch.half, backend)
    want = with_gradients(lambda *x: call(reference, *x), inputs, torch.float64)
    assert_close(got, want, rtol=8 * 2**-11, atol=0)  # a term is rounded up to eight times


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_weight_without_outputs_gives_gradients_of_zero(dtype, backend, only_triton):
    call, inputs = problem("frustum_to_bev", outputs=0)
    results = with_gradients(lambda *x: call(dp_kernels, *x), inputs, dtype, backend)
    assert [t.shape for t in results[1:]] == [t.shape for t in inputs]
    assert not any(t.any() for t in results)


@pytest.mark.parametrize("op", OPS)
def test_any_strides(op, backend):
    call, inputs = problem(op)

    def strided(ops, *tensors):
        return call(
            ops, *(t.repeat_interleave(2, -1).mT.contiguous().mT[..., ::2] for t in tensors)
        )

    assert_matches_reference(strided, inputs, backend)


@pytest.mark.parametrize("op", OPS)
def test_gpu_work_split_into_pieces(op, backend, either_mode, monkeypatch):
    pytest.importorskip("triton")
    for name, value in {"WEIGHT_PROGRAMS": 9, "SORTED_VOXELS": 1, "BINS": 16}.items():
        monkeypatch.setattr(f"dp_kernels.triton.lift.{name}", value)
    grid, bins = replace(GRID, shape=(19, 9, 2)), replace(BINS, count=20)
    assert_matches_reference(*problem(op, grid, bins, size=(2, 19)), backend)


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
@pytest.mark.parametrize("op", OPS)
def test_cpu_work_split_into_pieces(op, vector_bytes, monkeypatch):
    monkeypatch.setattr("dp_kernels.cpu.lift.VECTOR_BYTES", vector_bytes)
    big = problem(op, replace(GRID, shape=(131, 103, 2)), size=(9, 30), channels=33, outputs=110)
    for dtype in (torch.float32, torch.float64):
        assert_matches_reference(*big, dtype=dtype)


@given(
    op=st.sampled_from(OPS),
    shape=st.tuples(*[st.integers(1, 24)] * 3),
    size=st.tuples(st.integers(1, 12), st.integers(1, 300)),
    bins=st.builds(
        DepthBins, st.floats(0, 4), st.floats(5, 15), st.integers(1, 9), st.sampled_from(SPACINGS)
    ),
    widths=st.tuples(*[st.integers(1, 20)] * 2),
    eyes=st.lists(
        st.tuples(st.floats(0.3, 7), st.floats(-7, 7), st.floats(-2, 5)), min_size=1, max_size=3
    ),
)
def test_any_sizes_and_cameras(op, shape, size, bins, widths, eyes):
    case = problem(op, replace(GRID, shape=shape), bins, size, *widths, look_at_cameras(size, eyes))
    assert_matches_reference(*case, dtype=torch.float64)


@pytest.mark.parametrize("op", ["frustum_to_voxel", "frustum_to_bev"])
@pytest.mark.parametrize(("dtype", "atol"), [(torch.float32, 1e-4), (torch.float16, 2e-2)])
def test_a_value_that_is_not_finite_stays_where_it_is_seen(
    op, dtype, atol, backend, either_mode, only_triton
):
    call, inputs = problem(op)
    inputs[0][0, :, 0, 0] = inputs[1][0, :, 0, 0] = float("nan")
    want = with_gradients(lambda *x: call(reference, *x), inputs, torch.float64)
    got = with_gradients(lambda *x: call(dp_kernels, *x), inputs, dtype, backend)
    assert_close(got[0], want[0], rtol=0, atol=atol, equal_nan=True)
    for ours, exact in zip(got[1:3], want[1:3], strict=True):
        assert_close(ours.flatten(2)[..., 1:], exact.flatten(2)[..., 1:], rtol=0, atol=atol)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_non_finite_projection_gives_zero_and_spares_the_others(value, backend, either_mode):
    projection = look_at_cameras((5, 8))
    projection[0, 0, 1] = value
    call, inputs = problem("frustum_to_bev", projection=projection)
    for result in with_gradients(lambda *x: call(dp_kernels, *x), inputs, torch.float32, backend)[
        :3
    ]:
        assert not result[0].any() and result[1].any()
    assert_matches_reference(call, inputs, backend)


def test_reference_is_grid_sample_with_aligned_corners():
    _, (features, depth) = problem("frustum_to_voxel")
    features, depth, projection = features.double(), depth.double(), look_at_cameras((5, 8))
    where = frustum_coordinates(projection, GRID, BINS) / torch.tensor([7, 4, 5]) * 2 - 1
    want = F.grid_sample(features[:, :, None] * depth[:, None], where, align_corners=True)
    assert_close(reference.frustum_to_voxel(features, depth, projection, GRID, BINS), want)


@pytest.mark.parametrize(
    ("spacing", "w"), [("lid", 1 + 30 * 2 * 3 / 20), ("uniform", 1 + 30 * 2 / 4), ("sid", 8 - 1)]
)
def test_a_voxel_on_a_pixel_and_a_bin_reads_that_value(spacing, w):
    features, depth = torch.randn(1, 3, 4, 5), torch.rand(1, 4, 4, 5)
    grid = VoxelGrid((3 * w - 1, w - 1, w - 1), (3 * w + 1, w + 1, w + 1), (1, 1, 1))  # u=3, v=1
    bins = DepthBins(1, 31, 4, spacing)
    voxel = dp_kernels.frustum_to_voxel(features, depth, torch.eye(3, 4)[None], grid, bins)
    assert_close(voxel.flatten(), features[0, :, 1, 3] * depth[0, 2, 1, 3])


@pytest.mark.parametrize("op", OPS)
def test_gradients_repeat_bit_for_bit(op, device):
    grid, size = replace(GRID, shape=(150, 120, 3)), (6, 40)  # hundreds of voxels to a pixel
    call, inputs = problem(op, grid, size=size, channels=32, projection=look_at_cameras(size)[:1])
    threads, results = torch.get_num_threads(), []
    torch.use_deterministic_algorithms(device == "cuda")
    try:
        for count in (1, 3, 8):
            torch.set_num_threads(count)
            ours = with_gradients(lambda *x: call(dp_kernels, *x), inputs, torch.float32, device)
            results.append(ours)
    finally:
        torch.set_num_threads(threads)
        torch.use_deterministic_algorithms(False)
    assert_close(results[1:], results[:2], rtol=0, atol=0)


@pytest.mark.parametrize("op", ["frustum_to_voxel", "frustum_to_bev"])
def test_the_deterministic_gpu_backward_adds_nothing_atomically(op, interpreter, monkeypatch):
    monkeypatch.setattr("triton.runtime.interpreter.InterpreterBuilder.create_atomic_rmw", None)
    call, inputs = problem(op, projection=look_at_cameras((5, 8))[:1])
    with pytest.raises(Exception, match="not callable"):
        assert_matches_reference(call, inputs)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert_matches_reference(call, inputs)


@slow_on_cpu
@pytest.mark.xdist_group("gigabytes")
def test_a_volume_of_more_than_two_to_the_31_values(device, either_mode):
    require_memory(device, 14)
    if device == "cpu" and torch.are_deterministic_algorithms_enabled():
        pytest.skip("the CPU has one mode")
    grid = VoxelGrid((-2, -2, 0), (2, 2, 2.125), (512, 512, 17))
    top = VoxelGrid((-2, -2, 2), (2, 2, 2.125), (512, 512, 1))
    features, depth = (torch.rand(1, n, 40, 64).to(device, torch.bfloat16) for n in (512, 6))
    projection = look_at_cameras((40, 64))[:1].to(device)
    voxels = dp_kernels.frustum_to_voxel(features.requires_grad_(), depth, projection, grid, BINS)
    want = dp_kernels.frustum_to_voxel(features, depth, projection, top, BINS)
    assert voxels[:, :, :16].numel() == 2**31 and want.any()
    assert_close(voxels[0, :9, 16:], want[0, :9], rtol=0.02, atol=1e-3)

    weight = torch.zeros(1, 512, 17).to(voxels)
    weight[0, 7, 16] = 1
    assert torch.equal(dp_kernels.bev_collapse(voxels, weight.flatten(1))[0, 0], voxels[0, 7, 16])
    voxels.data[:, :, :16] = 0
    got, want = (torch.autograd.grad(x, features, x.data)[0] for x in (voxels, want))
    assert_close(got, want, rtol=0.02, atol=1e-3)


@pytest.mark.parametrize("op", OPS)
def test_rows_more_than_two_to_the_31_apart(op, backend):
    call, inputs = problem(op, projection=look_at_cameras((5, 8))[:1])
    require_memory(backend, 14)
    given = [t.to(backend, torch.float16) for t in inputs]
    spread = given[op != "bev_collapse"]  # the voxels or the depth, which are read in place
    strides = (0, 2**31 // (spread.shape[1] - 2), *spread.stride()[2:])
    given[op != "bev_collapse"] = spread.new_empty_strided(spread.shape, strides).copy_(spread)
    want = call(dp_kernels, *(t.contiguous() for t in given))
    assert_close(call(dp_kernels, *given), want)


@pytest.mark.gpu
@pytest.mark.parametrize("op", OPS)
def test_a_cuda_graph_replays_forward_and_backward(op, either_mode):
    call, inputs = problem(op, projection=look_at_cameras((5, 8)).cuda())
    leaves = [t.cuda().requires_grad_() for t in inputs]

    def step():
        out = call(dp_kernels, *leaves)
        return out.detach(), *torch.autograd.grad(out, leaves, out.detach())

    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    for leaf in leaves:
        leaf.data.uniform_()
    graph.replay()
    assert_close(results, step(), rtol=1e-4, atol=1e-4)

from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import dp_kernels
from dp_kernels import DepthBins, VoxelGrid, reference
from dp_kernels.reference.lift import frustum_coordinates
from tests.kernels.helpers import (
    BINS,
    GRID,
    assert_matches_reference,
    projections,
    skip_interpreted_bfloat16,
    with_gradients,
)

OPS = ["frustum_to_voxel", "bev_collapse", "frustum_to_bev"]


def problem(op, grid=GRID, bins=BINS, size=(5, 8), channels=5, outputs=4, projection=None):
    """A call for `assert_matches_reference`, and its differentiable inputs."""
    projection = projections(size) if projection is None else projection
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
    "several channel blocks": {"channels": 70, "outputs": 67},
    "one-cell axes": {
        "grid": VoxelGrid((-1, -2, 0), (1, 2, 1), (1, 3, 1)),
        "bins": DepthBins(9, 14, 1),
        "size": (1, 1),
        "channels": 1,
        "outputs": 1,
    },
    "camera inside the grid": {
        "projection": projections((5, 8), [(1.1, 0.7, 0.9)]),
        "bins": DepthBins(0, 5, 7, "uniform"),
    },
    "empty batch": {"projection": torch.empty(0, 3, 4)},
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("op", OPS)
def test_values_and_gradients(op, case, backend):
    call, inputs = problem(op, **CASES[case])
    assert case == "empty batch" or call(reference, *inputs).any()
    assert_matches_reference(call, inputs, backend)


@pytest.mark.parametrize("op", OPS)
def test_float64(op):
    assert_matches_reference(*problem(op), dtype=torch.float64)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("op", OPS)
def test_half_precision(op, dtype, backend, request):
    skip_interpreted_bfloat16(request, dtype)
    assert_matches_reference(*problem(op, channels=16, outputs=16), backend, dtype)


@pytest.mark.parametrize("op", OPS)
def test_any_strides(op, backend):
    call, inputs = problem(op)

    def strided(ops, *tensors):
        return call(
            ops, *(t.repeat_interleave(2, -1).mT.contiguous().mT[..., ::2] for t in tensors)
        )

    assert_matches_reference(strided, inputs, backend)


@pytest.mark.parametrize("op", ["bev_collapse", "frustum_to_bev"])
def test_work_split_into_many_pieces(op, backend, monkeypatch):
    monkeypatch.setattr("dp_kernels.cpu.lift.SPAN_VALUES", 300)
    if dp_kernels.backends()[op]["cuda"]:
        monkeypatch.setattr("dp_kernels.triton.lift.WEIGHT_SHARES", 3)
    assert_matches_reference(*problem(op), backend)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_non_finite_projection_gives_zero_and_spares_the_others(value, backend):
    projection = projections((5, 8))
    projection[0, 0, 1] = value
    call, inputs = problem("frustum_to_bev", projection=projection)
    for result in with_gradients(lambda *x: call(dp_kernels, *x), inputs, torch.float32, backend)[
        :3
    ]:
        assert not result[0].any() and result[1].any()
    assert_matches_reference(call, inputs, backend)


def test_reference_is_grid_sample_with_aligned_corners():
    _, (features, depth) = problem("frustum_to_voxel")
    features, depth, projection = features.double(), depth.double(), projections((5, 8))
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


def test_cpu_gradients_do_not_depend_on_the_thread_count():
    call, inputs = problem("frustum_to_voxel", projection=projections((5, 8))[:1])
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(with_gradients(lambda *x: call(dp_kernels, *x), inputs, torch.float32))
    finally:
        torch.set_num_threads(threads)
    assert_close(*results, rtol=0, atol=0)


def test_gpu_backward_refuses_deterministic_mode(backend, request):
    call, inputs = problem("frustum_to_bev")
    out = call(dp_kernels, *(t.to(backend).requires_grad_() for t in inputs)).sum()
    torch.use_deterministic_algorithms(True)
    try:
        if request.node.callspec.params["backend"] == "cpu":
            out.backward()
        else:
            with pytest.raises(RuntimeError, match="not deterministic"):
                out.backward()
    finally:
        torch.use_deterministic_algorithms(False)

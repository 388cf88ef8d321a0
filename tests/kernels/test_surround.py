"""The lift with a camera axis, and its agreement with bev_pool on a rig."""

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
from tests.kernels.calls import registered_calls
from tests.kernels.helpers import BINS, GRID, assert_matches_reference, with_gradients
from tests.kernels.isa import on_threads
from tests.kernels.rigs import IMAGE, nominal_rig, nuscenes_rig, turn

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, on NaN

each_op = pytest.mark.parametrize("op", ["frustum_to_voxel", "frustum_to_bev"])
SMALL = replace(GRID, shape=(7, 4, 2))
EYES = (7.5, -6.5, 5.3), (-3.1, 8.2, 2.9), (1.1, 0.7, 0.9)  # the last is inside the grid


def cameras(size=(5, 8), eyes=EYES):
    projection = look_at_cameras(size, eyes)
    return torch.stack([projection, projection.roll(1, 0)])


def problem(op, reduce="mean", bins=BINS, grid=SMALL, size=(5, 8), channels=5, projection=None):
    """A call for `assert_matches_reference`, and its differentiable inputs."""
    projection = cameras(size) if projection is None else projection
    inputs = {"features": torch.randn(*projection.shape[:-2], channels, *size)}
    if bins:
        inputs["depth"] = torch.rand(*projection.shape[:-2], bins.count, *size)
    if op == "frustum_to_bev":
        inputs["weight"] = torch.randn(4, channels * grid.shape[2])

    def call(ops, *tensors):
        space = {"projection": projection.to(tensors[0].device), "grid": grid, "bins": bins}
        given = {"depth": None} | dict(zip(inputs, tensors, strict=True))
        return getattr(ops, op)(**given, **space, reduce=reduce)

    return call, list(inputs.values())


ON_BORDERS = {  # voxels at u = -1 and u = W are unseen, which the mean shows
    "grid": VoxelGrid((-3, -3, 1), (9, 7, 3), (6, 5, 1)),
    "size": (3, 4),
    "projection": torch.tensor([[[[1.0, 0, s, 0], [0, 1, s, 0], [0, 0, 1, 0]] for s in (0, 1)]]),
}
CASES = {
    "sum": {"reduce": "sum"},
    "mean": {},
    "mean without depth": {"bins": None},
    "no camera axis and no depth": {"bins": None, "projection": cameras()[0, :1]},
    "on pixels and borders": ON_BORDERS | {"bins": None},
    "no cameras": {"projection": torch.empty(2, 0, 3, 4)},
    "empty batch": {"projection": torch.empty(0, 2, 3, 4), "bins": None},
}


@pytest.mark.parametrize("case", CASES)
@each_op
def test_values_and_gradients(op, case, backend, either_mode):
    assert_matches_reference(*problem(op, **CASES[case]), backend)


@given(
    op=st.sampled_from(["frustum_to_voxel", "frustum_to_bev"]),
    reduce=st.sampled_from(["sum", "mean"]),
    bins=st.sampled_from([None, BINS, DepthBins(0, 5, 7, "uniform")]),
    shape=st.tuples(st.integers(1, 30), st.integers(1, 30), st.integers(1, 3)),
    size=st.tuples(st.integers(1, 12), st.integers(1, 90)),
    channels=st.integers(1, 35),
    count=st.integers(1, 7),
)
def test_any_sizes_and_cameras(op, reduce, bins, shape, size, channels, count):
    projection = cameras(size, (torch.rand(count, 3) * 12 - 6).tolist())
    case = problem(op, reduce, bins, replace(GRID, shape=shape), size, channels, projection)
    assert_matches_reference(*case, dtype=torch.float64)


@pytest.mark.parametrize("case", ["mean without depth", "on pixels and borders"])
def test_half_precision_without_depth(case, backend, only_triton):
    assert_matches_reference(*problem("frustum_to_voxel", **CASES[case]), backend, torch.float16)


@each_op
def test_half_precision_and_any_strides(op, backend, only_triton):
    call, inputs = problem(op, projection=cameras()[:1, :2])

    def strided(ops, *tensors):
        return call(ops, *(t.transpose(1, -1).contiguous().transpose(1, -1) for t in tensors))

    assert_matches_reference(strided, inputs, backend, torch.float16)


def test_the_reference_without_depth_is_the_mean_of_bilinear_samples():
    features, projection = torch.randn(3, 4, 5, 8).double(), cameras()[0]
    points = F.pad(GRID.centers(torch.float64), (0, 1), value=1).view(-1, 4)
    uw, vw, w = (projection @ points.T).unbind(dim=1)
    u, v = uw / w, vw / w
    sees = (w > 0) & (u > -1) & (u < 8) & (v > -1) & (v < 5)
    where = torch.stack([u / 7, v / 4], dim=-1)[:, None] * 2 - 1
    samples = F.grid_sample(features, where, align_corners=True)[:, :, 0] * sees[:, None]
    assert {*sees.sum(dim=0).tolist()} == {0, 1, 2, 3}
    got = reference.frustum_to_voxel(
        features[None], None, projection[None], GRID, None, reduce="mean"
    )
    assert_close(got[0].flatten(1), samples.sum(dim=0) / sees.sum(dim=0).clamp(min=1))


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_camera_that_is_not_finite_sees_nothing(value, backend):
    projection = cameras()[:1]
    projection[0, 1, 2, 1] = value
    call, inputs = problem("frustum_to_voxel", bins=None, projection=projection)
    got = call(dp_kernels, inputs[0].to(backend)).cpu()
    others = inputs[0][:, ::2], None, projection[:, ::2], SMALL, None
    assert_close(got, reference.frustum_to_voxel(*others, reduce="mean"))


@each_op
def test_the_cpu_gives_the_same_bits_on_any_number_of_threads(op):
    call, inputs = problem(op, grid=replace(GRID, shape=(90, 70, 2)), size=(6, 37))

    def ours():
        return with_gradients(lambda *x: call(dp_kernels, *x), inputs, torch.float32)

    assert_close(on_threads(1, ours), on_threads(5, ours), rtol=0, atol=0)


@pytest.mark.parametrize("bins", [BINS, None], ids=["depth", "no depth"])
@each_op
def test_opcheck_compilation_and_autocast(op, bins, device):
    call, inputs = problem(op, bins=bins)
    leaves = [t.to(device).requires_grad_() for t in inputs]
    for i, (registered, arguments) in enumerate(
        registered_calls(lambda: call(dp_kernels, *leaves), {})
    ):
        detached = [x.detach() if i and isinstance(x, torch.Tensor) else x for x in arguments]
        torch.library.opcheck(registered, detached)
    torch.compiler.reset()
    want = call(dp_kernels, *leaves)
    assert_close(
        torch.compile(call, fullgraph=True, backend="aot_eager")(dp_kernels, *leaves), want
    )
    with torch.autocast(device, torch.bfloat16):
        assert_close(call(dp_kernels, *leaves), want.bfloat16(), rtol=0.03, atol=0.05)


def test_the_module_takes_cameras_and_no_depth():
    lift = dp_kernels.FrustumToBEV(5, 4, GRID, None, reduce="mean")
    given = torch.randn(2, 3, 5, 5, 8), None, cameras()
    want = reference.frustum_to_bev(*given, GRID, None, lift.weight.flatten(1), reduce="mean")
    assert_close(lift(*given), want)
    with pytest.raises(ValueError, match=r"FrustumToBEV: features must have shape \[B, N, 5,"):
        lift(given[0][:, :, :4], *given[1:])
    with pytest.raises(ValueError, match='reduce must be "sum" or "mean"'):
        dp_kernels.FrustumToBEV(5, 4, GRID, None, reduce="max")
    with pytest.raises(TypeError, match="depth and bins must both be given, or both be None"):
        lift(given[0], given[0], given[2])


MARKERS = (20, 1, 0.7), (12, -14, 1), (-2, -17, 0.4), (-25, 3, 1.2), (-3, 11, 0.9), (18, 9.5, 0.5)


@pytest.mark.parametrize("augmented", [False, True], ids=["plain", "augmented"])
@pytest.mark.parametrize("name", ["nominal", "nuscenes"])
def test_a_marker_in_the_world_is_found_in_its_cell(name, augmented, request, device):
    rig = nominal_rig() if name == "nominal" else nuscenes_rig(request.getfixturevalue(name))
    grid, bins = (
        VoxelGrid((-32, -32, -1), (32, 32, 3), (80, 80, 5)),
        DepthBins(1, 41, 100, "uniform"),
    )
    resize, scene = rig.image_transform(5.4 * augmented), torch.eye(4).double()
    if augmented:  # the image is also mirrored, and the scene is turned, scaled and mirrored
        resize = resize.new_tensor([[-1, 0, IMAGE[1] - 1], [0, 1, 0], [0, 0, 1]]) @ resize
        scene[:3, :3] = 1.05 * turn(22.5) * scene.new_tensor([1, -1, 1])

    # Each marker is moved to the centre of its cell, and drawn into a channel of its own.
    moved = scene.new_tensor(MARKERS) @ scene[:3, :3].T
    x, y, z = ((moved - scene.new_tensor(grid.lower)) / 0.8).long().T
    markers = grid.centers(torch.float64)[z, y, x] @ scene[:3, :3].inverse().T
    size, depths = (IMAGE[0] // 4, IMAGE[1] // 4), 1 + 0.4 * torch.arange(100)
    features, depth = torch.zeros(1, 6, 6, *size), torch.zeros(1, 6, 100, *size)
    for camera, (lens, pose) in enumerate(zip(*rig, strict=True)):
        for channel, point in enumerate((markers - pose[:3, 3]) @ pose[:3, :3]):
            u, v, _ = (resize @ lens @ point / point[2] / 4).round().long().tolist()
            if point[2] > 0 and 0 <= u < size[1] and 0 <= v < size[0]:
                features[0, camera, channel, v, u] = 1
                depth[0, camera, (depths - point[2]).abs().argmin(), v, u] = 1
    assert features[0].flatten(1).any(dim=1).all()  # every camera sees some marker

    extrinsics = rig.to_car.inverse() @ scene.inverse()
    projection = dp_kernels.feature_projection(resize @ rig.intrinsics, extrinsics, 4)[None]
    given = [t.to(device) for t in (features, depth, projection)]
    pooled = dp_kernels.BEVPool(grid, depths).to(device)(*given)
    for voxels in pooled, dp_kernels.frustum_to_voxel(*given, grid, bins):
        assert voxels[0].flatten(1).argmax(dim=1).tolist() == ((z * 80 + y) * 80 + x).tolist()
    assert pooled.count_nonzero() == len(MARKERS)

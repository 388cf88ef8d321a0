"""Every public name of dp_kernels on `cuda` tensors."""

import ctypes
import inspect
from contextlib import nullcontext

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

import dp_kernels
from dp_kernels import convert
from dp_kernels._core.examples import Examples
from dp_kernels._core.native import TRITON
from dp_kernels.ops import OPS
from tests import null_gpu
from tests.cuda.waits import forbidding_waits
from tests.kernels.calls import example, first
from tests.kernels.helpers import BINS, GRID

pytestmark = pytest.mark.gpu

COUNTING = (
    "nms_bev",
    "nms_3d",
    "nms_center",
    "nms_circle",
    "soft_nms_bev",
    "soft_nms_3d",
)  # their results' sizes depend on the values


def forward_and_backward(op, arguments):
    out = first(getattr(dp_kernels, op)(**arguments))
    leaves = [x for x in arguments.values() if getattr(x, "requires_grad", False)]
    return out.detach(), torch.autograd.grad(out.square().sum(), leaves) if leaves else ()


@pytest.mark.parametrize("op", OPS)
def test_an_op_agrees_with_its_reference(op):
    for check in dp_kernels.check_ops("cuda", [op]):
        assert check.status == "ok", check


@pytest.mark.parametrize("op", OPS)
def test_only_the_single_forms_of_nms_wait(op):
    arguments = example(op, "cuda")
    with (
        pytest.raises(RuntimeError, match="synchroniz") if op in COUNTING else nullcontext(),
        forbidding_waits(),
    ):
        forward_and_backward(op, arguments)


@pytest.mark.parametrize("op", [op for op in OPS if op not in COUNTING])
def test_a_graph_replays_an_op_and_its_backward_on_new_inputs(op):
    arguments, fresh = (example(op, "cuda", seed) for seed in (0, 1))
    want, graph = forward_and_backward(op, fresh), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = forward_and_backward(op, arguments)
    for own, given in zip(tree_leaves(arguments), tree_leaves(fresh), strict=True):
        if isinstance(own, torch.Tensor):
            own.detach().copy_(given.detach())
    graph.replay()
    assert_close(got, want)


def test_each_replay_of_a_graph_draws_attentions_dropout_anew():
    """With an identity matrix for v, the result is the kept weights, and v's gradient sums them."""
    q = torch.zeros(1, 2, 32, 32, device="cuda")
    v = torch.eye(32, device="cuda").repeat(1, 2, 1, 1).requires_grad_()
    mask = torch.ones(32, dtype=torch.bool, device="cuda")
    lengths = torch.tensor([32], device="cuda")

    def step():
        out = dp_kernels.attention(q, q, v, key_lengths=lengths, mask=mask, dropout=0.5)
        return out.detach(), torch.autograd.grad(out.sum(), v)[0]

    with forbidding_waits():
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        weights, grad = step()
    patterns = []
    for _ in range(2):
        graph.replay()
        assert_close(grad[..., 0], weights.sum(dim=2))
        patterns.append(weights != 0)
    assert 0.4 < (patterns[0] != patterns[1]).float().mean() < 0.6


@pytest.mark.parametrize("op", [op for op in OPS if OPS[op].kernel.gpu is TRITON])
def test_an_input_at_an_unaligned_address_gets_its_own_kernel(op):
    def shifted(t):
        moved = t.new_empty(t.numel() + 1)[1:].as_strided(t.shape, t.stride())
        return moved.copy_(t.detach()).requires_grad_(t.requires_grad)

    arguments = example(op, "cuda")
    want = forward_and_backward(op, arguments)
    assert_close(forward_and_backward(op, tree_map_only(torch.Tensor, shifted, arguments)), want)


@pytest.mark.parametrize(
    "op",
    [
        "frustum_to_voxel",
        "frustum_to_bev",
        "bev_pool",
        "deformable_attention",
        "deformable_aggregation",
        "deform_conv2d",
    ],
)
def test_a_repeated_call_follows_deterministic_mode(op, monkeypatch):
    monkeypatch.setattr("dp_kernels.triton.lift.SORTED_VOXELS", 1)  # a sample at a time
    arguments = example(op, "cuda")
    want = forward_and_backward(op, arguments)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    with forbidding_waits():
        results = [forward_and_backward(op, arguments) for _ in range(2)]
    assert_close(*results, rtol=0, atol=0)
    assert_close(results[0], want)


def lift_module(make):
    arguments = OPS["frustum_to_voxel"].example(make)
    torch.manual_seed(0)
    lift = dp_kernels.FrustumToBEV(4, 5, arguments.pop("grid"), arguments.pop("bins"), bias=True)
    bev = lift.to(make.device)(**arguments)
    return bev, torch.autograd.grad(bev.sum(), list(lift.parameters()))


def pool_module(make):
    space, images = (OPS[op].example(make) for op in ("frustum_cells", "bev_pool"))
    pool = dp_kernels.BEVPool(space["grid"], space["depths"]).to(make.device)
    return pool(images["features"][:, :2], images["depth"][:, :2], space["projection"])


def deformable_module(make):
    torch.manual_seed(0)
    layer = dp_kernels.DeformableAttention(12, 2, 2, 3).to(make.device)
    given = make.constant(2, 5, 12), make.constant(2, 5, 2, 2), make.constant(2, 26, 12)
    shapes = [(4, 5), (2, 3)]
    outs = [layer(*given, x) for x in (shapes, torch.tensor(shapes), make.tensor(shapes))]
    return outs, torch.autograd.grad(sum(outs).sum(), list(layer.parameters()))


def convolution_module(make):
    torch.manual_seed(0)
    layer = dp_kernels.DeformConv2d(4, 6, 3, padding=1).to(make.device)
    out = layer(make.constant(2, 4, 5, 4), make.constant(2, 18, 5, 4))
    return out, torch.autograd.grad(out.square().sum(), list(layer.parameters()))


def multihead_module(make):
    torch.manual_seed(0)
    layer = dp_kernels.MultiheadAttention(16, 2).to(make.device)
    x = make.constant(9, 2, 16)
    out, _ = layer(x, x, x, make.constant(2, 9) > 0.8, attn_mask=make.constant(9, 9))
    return out, torch.autograd.grad(out.square().sum(), list(layer.parameters()))


def six_cameras(make):
    features, depth = make.leaf(2, 6, 5, 5, 8), make.leaf(2, 6, BINS.count, 5, 8)
    projection, weight = make.projections((5, 8)).repeat(2, 3, 1, 1), make.leaf(4, 15)
    results = []
    for given, bins, reduce in (depth, BINS, "sum"), (None, None, "mean"):
        space = features, given, projection, GRID, bins
        voxels = dp_kernels.frustum_to_voxel(*space, reduce=reduce)
        bev = dp_kernels.frustum_to_bev(*space, weight, reduce=reduce)
        results += voxels, bev, *torch.autograd.grad(voxels.sum() + bev.sum(), (features, weight))
    return results


@pytest.mark.parametrize("deterministic", [False, True])
def test_the_lift_of_six_cameras_gives_the_cpus_result(deterministic, monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: deterministic)
    on_cpu, make = six_cameras(Examples()), Examples("cuda")
    assert_close(six_cameras(make), on_cpu, rtol=1e-4, atol=1e-4, check_device=False)


def converted(make):
    boxes, turn = make.boxes(9), torch.tensor([[0, -1, 0, 0], [0, 0, -1, 0], [1.0, 0, 0, 0]])
    results = {}
    for name, function in inspect.getmembers(convert, inspect.isfunction):
        if name.startswith("to_") and function.__module__ == convert.__name__:
            inverse = getattr(convert, name.replace("to_", "from_"), lambda x: x)
            results[name] = inverse(function(boxes))
    free = convert.oriented_from_euler(torch.cat([boxes, boxes[:, :2]], dim=1), "ZYX")
    results["matrix"] = convert.oriented_from_matrix(*convert.oriented_to_matrix(free))
    results["corners"] = convert.oriented_from_corners(convert.oriented_to_corners(free))
    results["angles"] = convert.oriented_to_euler(free, "xyz")
    in_camera = convert.to_kitti_camera(boxes, turn.to(make.device))
    return results, convert.from_kitti_camera(in_camera, turn.to(make.device))


OTHER_NAMES = {
    "FrustumToBEV": lift_module,
    "BEVPool": pool_module,
    "DeformConv2d": convolution_module,
    "DeformableAttention": deformable_module,
    "MultiheadAttention": multihead_module,
    "feature_projection": lambda make: dp_kernels.feature_projection(
        make.constant(2, 3, 3), make.constant(2, 4, 4), 4, offset=1.5
    ),
    "VoxelGrid": lambda make: dp_kernels.VoxelGrid((0, 0, 0), (1, 2, 3), (2, 3, 4)).centers(
        device=make.device
    ),
    "convert": converted,
    "reference": lambda make: [
        first(op.reference(**op.example(make))) for name, op in OPS.items() if "nms" not in name
    ],
}


@pytest.mark.parametrize("name", OTHER_NAMES)
def test_a_public_name_gives_the_cpus_result(name):
    on_gpu, on_cpu = (OTHER_NAMES[name](Examples(device)) for device in ("cuda", "cpu"))
    assert all(t.is_cuda for t in tree_leaves(on_gpu))
    assert_close(on_gpu, on_cpu, rtol=1e-4, atol=1e-4, check_device=False)


def test_no_public_name_is_left_out():
    with_the_ops = (
        "DepthBins Ground Lamps Materials MeshRaster Raster Shapes Surfaces OpCheck check_ops"
    )
    with_the_ops += " RayHits"
    take_no_tensors = "Candidates Role Tallies match_detections backends gpu_obstacle"
    take_no_tensors += " tune tuned_choices Tuned Trial"
    covered = {*OPS, *OTHER_NAMES, *with_the_ops.split(), *take_no_tensors.split()}
    assert covered == {*dp_kernels.__all__}


def test_gpu_obstacle_finds_a_missing_device_and_an_unknown_op():
    assert dp_kernels.gpu_obstacle() is None
    assert "there is no cuda:99" in dp_kernels.gpu_obstacle("cuda:99")
    with pytest.raises(ValueError, match="no op 'iou'"):
        dp_kernels.gpu_obstacle(ops=["iou"])


@pytest.mark.skipif(not null_gpu.IS_ACTIVE, reason="only the null GPU's launches fail at will")
def test_gpu_obstacle_finds_a_driver_that_is_too_old(monkeypatch):
    insufficient_driver = 35
    monkeypatch.setattr(
        null_gpu.variable("launch_error", ctypes.c_int), "value", insufficient_driver
    )
    assert "driver version is insufficient" in dp_kernels.gpu_obstacle()
    assert dp_kernels.gpu_obstacle(ops=["attention"]) is None
    (check,) = dp_kernels.check_ops("cuda", ["nms_3d"])
    assert check.status == "FAILED" and "insufficient" in check.detail

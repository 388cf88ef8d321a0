import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from dp_kernels import DepthBins, FrustumToBEV, VoxelGrid, feature_projection
from dp_kernels._core.examples import look_at_cameras
from tests.kernels.helpers import BINS, GRID

P2 = torch.tensor(
    [[721.5377, 0, 609.5593, 44.85728], [0, 721.5377, 172.854, 0.2163791], [0, 0, 1, 0.002745884]],
    dtype=torch.float64,
)
LIDAR_TO_CAMERA = torch.tensor(
    [[0, -1, -0.01, 0], [0.01, 0.01, -1, -0.08], [1, 0, 0.01, -0.27], [0, 0, 0, 1]],
    dtype=torch.float64,
)


def caddn(features, depth, collapse, grid, image_size, aligned):
    """The three stages by CaDDN's conventions, with 80 LID bins from 2 m to 46.8 m."""
    points = F.pad(grid.centers(torch.float64), (0, 1), value=1) @ LIDAR_TO_CAMERA.T
    uw, vw, w = (points @ P2.T).unbind(-1)
    bin_size = 2 * (46.8 - 2) / (80 * 81)
    i = ((1 + 8 * (points[..., 2] - 2) / bin_size).sqrt() - 1) / 2
    last = torch.tensor([image_size[1], image_size[0], 80]) - 1
    where = (torch.stack([uw / w, vw / w, i], dim=-1) / last * 2 - 1).nan_to_num(-2)
    volume = features[:, :, None] * depth[:, None]
    return collapse(F.grid_sample(volume, where[None], align_corners=aligned).flatten(1, 2))


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_reproduces_caddn_with_its_weights(bias, aligned):
    grid = VoxelGrid((2, -30.08, -3), (46.8, 30.08, 1), (28, 37, 5))
    collapse = nn.Conv2d(3 * 5, 4, 1, bias=bias).double()
    features = torch.randn(1, 3, 94, 311).double().requires_grad_()
    depth = torch.randn(1, 81, 94, 311).double().softmax(dim=1)[:, :-1]
    want = caddn(features, depth, collapse, grid, (375, 1242), aligned)

    shift = float(P2[2, 3])
    bins = DepthBins(2 + shift, 46.8 + shift, 80, align_corners=aligned)
    lift = FrustumToBEV(3, 4, grid, bins, bias=bias).double()
    lift.load_state_dict(collapse.state_dict())
    stride = (374 / 93, 1241 / 310) if aligned else (374 / 94, 1241 / 311)
    offset = 0 if aligned else (stride[0] / 2, stride[1] / 2)
    projection = feature_projection(P2, LIDAR_TO_CAMERA[None], stride, offset=offset)
    got = lift(features, depth, projection)
    assert_close(got, want, rtol=0, atol=1e-12)
    assert_close(
        torch.autograd.grad(got, [features, *lift.parameters()], want),
        torch.autograd.grad(want, [features, *collapse.parameters()], want),
    )
    collapse.load_state_dict(lift.state_dict())


@pytest.mark.parametrize("low", [False, True])
@pytest.mark.real_gpu
def test_trains_compiled_under_autocast_with_changing_sizes(low, device):
    lift = FrustumToBEV(4, 6, GRID, BINS, bias=True).to(device)

    def model(features, depth, camera):
        with torch.autocast(device, torch.bfloat16, enabled=low):
            return lift(features, depth.softmax(dim=1), feature_projection(camera, stride=2))

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="inductor" if low else "aot_eager")
    for size in ((5, 8), (7, 9)):
        leaves = [torch.randn(2, n, *size, device=device, requires_grad=True) for n in (4, 6)]
        camera = look_at_cameras([2 * side for side in size]).float().to(device)
        got, want = (f(*leaves, camera) for f in (compiled, model))
        assert got.dtype == (torch.bfloat16 if low else torch.float32)
        results = [[x, *torch.autograd.grad(x, [*leaves, lift.weight], want)] for x in (got, want)]
        for ours, eager in zip(*results, strict=True):
            assert (ours - eager).norm() <= (1e-2 if low else 1e-5) * eager.norm()


def test_a_stride_may_come_from_a_changing_shape():
    def projection(features):
        return feature_projection(P2, stride=(374 / (len(features) - 1), 4))

    compiled = torch.compile(projection, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (94, 47):
        assert_close(compiled(torch.ones(rows)), projection(torch.ones(rows)))


def test_a_feature_is_centred_where_the_stride_and_offset_say():
    lens = torch.tensor([[100.0, 0, 50], [0, 100, 30], [0, 0, 1]])
    pose = torch.tensor([[0.0, -1, 0, 0], [0, 0, -1, 1.5], [1, 0, 0, 0]])
    point = torch.tensor([10, -1.1, 0.75, 1])  # at pixel (61, 37.5)
    with torch.autocast("cpu", torch.bfloat16):
        matrix = feature_projection(lens.expand(2, 3, 3), pose, (4, 2), offset=(1.5, 1))
    assert_close(matrix @ point, torch.tensor([[300.0, 90, 10]] * 2))


@pytest.mark.parametrize(
    ("call", "says"),
    [
        (lambda: feature_projection(torch.eye(4)), "intrinsics must have shape"),
        (lambda: feature_projection(P2.numpy()), "must be a tensor"),
        (lambda: feature_projection(P2, torch.eye(3)), "extrinsics must have shape"),
        (lambda: feature_projection(P2.expand(2, 3, 4), torch.ones(3, 4, 4)), "must broadcast"),
        (lambda: feature_projection(P2, stride=0), "must be positive"),
        (lambda: feature_projection(P2, stride=(1, 2, 3)), "one or two numbers"),
        (lambda: FrustumToBEV(4, 4, BINS, GRID), "grid must be a VoxelGrid"),
        (lambda: FrustumToBEV(4, 4, GRID, BINS)(*torch.ones(3, 1, 6, 5, 8)), r"\[B, 4, H, W\]"),
    ],
)
def test_mistakes_are_named(call, says):
    with pytest.raises((TypeError, ValueError), match=says):
        call()

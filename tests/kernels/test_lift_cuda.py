"""The CUDA kernels of `frustum_to_bev`, in the emulator and on a GPU."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import dp_kernels
from dp_kernels import DepthBins, VoxelGrid, reference
from dp_kernels._core.examples import look_at_cameras
from tests.kernels.helpers import BINS, GRID, assert_matches_reference, with_gradients
from tests.kernels.test_lift import CASES, problem

each_dtype = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)

SHARED = [name for name in CASES if name not in ("one-cell axes", "empty batch")]
OWN = {
    "several patches": {"grid": replace(GRID, shape=(37, 19, 6)), "size": (9, 14)},
    "several passes over a window": {"size": (12, 20)},
    "a list in place of a window": {"size": (60, 90)},
    "several passes over the bins": {"bins": replace(BINS, count=70)},
    "a list and many bins": {"size": (60, 90), "bins": replace(BINS, count=40)},
    "one row of pixels": {"size": (1, 9), "channels": 16, "outputs": 16},
    "one bin": {"bins": DepthBins(9, 14, 1), "channels": 16, "outputs": 16},
}


def surround(has_depth=True, reduce="sum", channels=32):
    """Two samples of three cameras that overlap in places."""
    size = 7, 10
    eyes = (7.5, -6.5, 5.3), (-3.1, 8.2, 2.9), (2.1, 1.7, 1.9)
    projection = torch.stack([look_at_cameras(size, eyes), look_at_cameras(size, eyes[::-1])])
    features = torch.randn(2, 3, channels, *size)
    depth = torch.randn(2, 3, BINS.count, *size).softmax(dim=2)
    weight = torch.randn(24, channels * GRID.shape[2])

    def call(ops, features, weight, depth=None):
        space = projection.to(features.device), GRID, BINS if has_depth else None
        return ops.frustum_to_bev(features, depth, *space, weight, reduce=reduce)

    return call, [features, weight, depth] if has_depth else [features, weight]


def ours_and_exact(call, inputs, dtype, device, adjust=lambda upstream: upstream):
    """The result and the gradients, under an upstream gradient that `adjust` changes."""

    def results(ops, dtype, device):
        def hooked(*leaves):
            out = call(ops, *leaves)
            out.register_hook(adjust)
            return out

        return with_gradients(hooked, inputs, dtype, device)

    inputs = [t.to(dtype) for t in inputs]
    return results(dp_kernels, dtype, device), results(reference, torch.float64, "cpu")


def assert_within_rounding(got, want, dtype):
    assert (got - want).norm() <= torch.finfo(dtype).eps * want.norm()


@each_dtype
@pytest.mark.parametrize("case", [*SHARED, *OWN])
def test_values_and_gradients(case, dtype, tensor_cores):
    call, inputs = problem("frustum_to_bev", **(CASES | OWN)[case])
    assert_matches_reference(call, inputs, tensor_cores, dtype)


@each_dtype
@pytest.mark.parametrize(
    ("channels", "outputs"), [(32, 32), (32, 64), (64, 32), (64, 64), (80, 80), (128, 136), (61, 3)]
)
def test_channel_counts(channels, outputs, dtype, tensor_cores):
    call, inputs = problem("frustum_to_bev", channels=channels, outputs=outputs)
    assert_matches_reference(call, inputs, tensor_cores, dtype)


@each_dtype
@pytest.mark.parametrize("reduce", ["sum", "mean"])
@pytest.mark.parametrize("has_depth", [True, False])
def test_several_cameras(has_depth, reduce, dtype, tensor_cores):
    assert_matches_reference(*surround(has_depth, reduce), tensor_cores, dtype)


@pytest.mark.parametrize("seed", range(12))
def test_any_sizes_and_cameras(seed, tensor_cores):
    torch.manual_seed(seed)
    nx, ny, height, width, channels, outputs, bins = torch.randint(2, 40, (7,)).tolist()
    eyes = torch.rand(2, 3) * torch.tensor([7, 14, 5]) + torch.tensor([0.3, -7, 0])
    call, inputs = problem(
        "frustum_to_bev",
        replace(GRID, shape=(nx, ny, 1 + seed % 6)),
        DepthBins(0.5, 12, bins, ("lid", "uniform", "sid")[seed % 3], seed % 4 > 0),
        (height, width),
        channels,
        outputs,
        look_at_cameras((height, width), eyes.tolist()),
    )
    for got, want in zip(*ours_and_exact(call, inputs, torch.half, tensor_cores), strict=True):
        assert_within_rounding(got, want, torch.half)


@pytest.mark.parametrize("layout", ["channels-last", "spaced", "shifted"])
def test_any_strides(layout, tensor_cores):
    call, inputs = problem("frustum_to_bev", channels=64, outputs=64)

    def laid_out(tensor):
        if layout == "spaced":
            return tensor.repeat_interleave(2, -1).mT.contiguous().mT[..., ::2]
        last = tensor.movedim(1, -1)
        values = torch.cat([last.new_zeros(1), last.flatten()])[1:]
        return (values if layout == "shifted" else values.clone()).view(last.shape).movedim(-1, 1)

    def strided(ops, *tensors):
        return call(ops, *map(laid_out, tensors))

    assert_matches_reference(strided, inputs, tensor_cores, torch.bfloat16)


@each_dtype
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize("pixel", [(0, 1), (2, 4), (3, 6)], ids=str)
def test_a_pixel_that_is_not_finite_spoils_only_what_it_touches(pixel, value, dtype, tensor_cores):
    call, inputs = problem("frustum_to_bev", channels=32, outputs=8)
    inputs[0][0, 3, *pixel] = value
    ours, exact = ours_and_exact(call, inputs, dtype, tensor_cores)
    assert not exact[0].isfinite().all()
    assert torch.equal(ours[0].isfinite(), exact[0].isfinite())
    for got, want in zip(ours, exact, strict=True):
        is_finite = want.isfinite()
        assert_within_rounding(got[is_finite], want[is_finite], dtype)


@each_dtype
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize("cell", [(3, 4), (2, 9), (5, 1)], ids=str)
def test_a_gradient_that_is_not_finite_spoils_what_it_touches(cell, value, dtype, tensor_cores):
    def spoil(upstream):
        spoilt = upstream.clone()
        spoilt[0, 5, *cell] = value
        return spoilt

    call, inputs = problem("frustum_to_bev", channels=64, outputs=8)
    ours, exact = ours_and_exact(call, inputs, dtype, tensor_cores, spoil)
    assert not exact[1].isfinite().all()
    for got, want in zip(ours[1:], exact[1:], strict=True):
        is_finite = want.isfinite()
        assert torch.equal(got.isfinite(), is_finite)
        assert_within_rounding(got[is_finite], want[is_finite], dtype)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_projection_that_is_not_finite_gives_zero(value, tensor_cores):
    projection = look_at_cameras((5, 8))
    projection[0, 2, 1] = value
    call, inputs = problem("frustum_to_bev", projection=projection)
    ours = with_gradients(lambda *x: call(dp_kernels, *x), inputs, torch.half, tensor_cores)
    for result in ours[:3]:
        assert not result[0].any() and result[1].any()


def test_a_loss_scale_overflows_no_gradient_that_float16_holds(tensor_cores):
    """The voxels' own gradient, which is never stored, reaches four times float16's largest."""
    call, inputs = problem("frustum_to_bev", bins=replace(BINS, count=64), channels=64, outputs=64)
    inputs[0] /= 128
    ours, exact = ours_and_exact(call, inputs, torch.half, tensor_cores, lambda x: x * 8192)
    for got, want in zip(ours, exact, strict=True):
        assert want.abs().max() < 65504
        assert_within_rounding(got, want, torch.half)


def test_terms_that_cancel_may_each_exceed_float16(tensor_cores):
    """Two voxels lie on one pixel and bin. Their gradients are nearly opposite."""
    projection = torch.tensor([[[0.0, 0, 0, 3], [0, 0, 0, 3], [0, 0, 0, 3]]])
    space = VoxelGrid((0, 0, 0), (2, 1, 1), (2, 1, 1)), DepthBins(2, 5, 3, "uniform")
    inputs = torch.full((1, 32, 3, 3), 8.0), torch.ones(1, 3, 3, 3), torch.ones(1, 32)

    def call(ops, features, depth, weight):
        return ops.frustum_to_bev(features, depth, projection.to(depth.device), *space, weight)

    def opposed(upstream):
        return upstream.new_tensor([4096, -4032]).view(upstream.shape)

    ours, exact = ours_and_exact(call, inputs, torch.half, tensor_cores, opposed)
    assert_close(ours, exact, rtol=1e-3, atol=1e-6)
    assert ours[2][0, 1, 1, 1] == 32 * 8 * 64

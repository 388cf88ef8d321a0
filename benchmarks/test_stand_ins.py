"""What a stand-in for a compiled function costs beside the op that it calls.

The op gets its inputs already in its own form. The buffers that the stand-in fills are its
caller's, so they are allocated beforehand.
"""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

import dp_kernels as dp
from benchmarks.test_boxes import clustered
from benchmarks.test_points import lidar_scene
from benchmarks.workloads import DEVICE, ON_GPU, sized
from dp_kernels.aggregation import deformable_aggregation_gradients
from dp_kernels.compat._stand_ins import pooling
from dp_kernels.compat._stand_ins.table import functions_of
from dp_kernels.deform_conv import deform_conv2d_gradients
from dp_kernels.deformable import deformable_attention_gradients
from dp_kernels.pool import _bev_pool_backward

EXT = SimpleNamespace(**functions_of("mmcv._ext"))
rand = partial(torch.rand, device=DEVICE)


def like(*tensors):
    return [torch.zeros_like(t) for t in tensors]


def deformable_attention():
    """BEVFormer-small's decoder."""
    side = sized(150, 8)
    shapes = torch.tensor([[side, side]], device=DEVICE)
    value = rand(1, side * side, 8, 32)
    samples = rand(1, 900, 8, 1, 4, 2), rand(1, 900, 8, 1, 4)
    grad = rand(1, 900, 256)
    given = value, shapes, None, *samples
    yield (
        partial(EXT.ms_deform_attn_forward, *given, im2col_step=64),
        partial(dp.deformable_attention, value, shapes, *samples),
    )
    yield (
        partial(EXT.ms_deform_attn_backward, *given, grad, *like(value, *samples), im2col_step=64),
        partial(deformable_attention_gradients, grad, value, shapes, *samples),
    )


def deformable_convolution():
    """One image in the third stage of ResNet-101."""
    channels, *size = sized((256, 29, 50), (16, 5, 6))
    x = rand(1, channels, *size)
    offset = rand(1, 18, *size)
    mask = rand(1, 9, *size)
    weight = rand(channels, channels, 3, 3)
    sizes = {f"{name}_{axis}": 1 for name in ("stride", "pad", "dilation") for axis in "hw"}
    sizes |= {"kernel_h": 3, "kernel_w": 3, "group": 1, "deformable_group": 1, "with_bias": False}
    given = x, weight, None, None, offset, mask
    window = (1, 1), (1, 1), (1, 1)
    yield (
        partial(EXT.modulated_deform_conv_forward, *given, *like(x), None, **sizes),
        partial(dp.deform_conv2d, x, offset, weight, None, *window, mask),
    )
    buffers = *like(x, weight), None, *like(offset, mask)
    yield (
        partial(EXT.modulated_deform_conv_backward, *given, None, *buffers, x, **sizes),
        partial(deform_conv2d_gradients, x, x, offset, weight, *window, mask),
    )


def aggregation():
    """Sparse4D v3."""
    levels = sized([(64, 176), (32, 88), (16, 44), (8, 22)], [(4, 6)] * 4)
    anchors = sized(900, 10)
    shapes = torch.tensor([levels] * 6, dtype=torch.int32, device=DEVICE)
    features = rand(1, 6, sum(h * w for h, w in levels), 256)
    samples = 3 * rand(1, anchors, 13, 6, 2) - 1, rand(1, anchors, 13, 6, 4, 8)
    grad = rand(1, anchors, 256)
    given = features.flatten(1, 2), shapes, None, *samples
    ext = SimpleNamespace(**functions_of("deformable_aggregation_ext"))
    yield (
        partial(ext.deformable_aggregation_forward, *given),
        partial(dp.deformable_aggregation, features, shapes[0], *samples),
    )
    yield (
        partial(ext.deformable_aggregation_backward, *given, grad, *like(given[0], *samples)),
        partial(deformable_aggregation_gradients, grad, features, shapes[0], *samples),
    )


def bev_pool_v2():
    """FlashOCC's sizes, with half the points inside the grid."""
    depths, height, width = sized((88, 16, 44), (4, 3, 5))
    depth = rand(1, 6, depths, height, width)
    feat = rand(1, 6, height, width, 64)
    columns = torch.randint(-40_000, 40_000, (1, 6, depths, 1, width), dtype=torch.int32)
    cells = columns.expand(depth.shape).contiguous()
    points = (cells.flatten() >= 0).nonzero()[:, 0]
    pixels = points // (depths * height * width) * (height * width) + points % (height * width)
    ranks = [t.int().to(DEVICE) for t in (points, pixels, cells.flatten()[points])]
    out = rand(1, 1, 200, 200, 64)
    inputs = feat.movedim(-1, 2), depth, cells.to(DEVICE)
    ext = SimpleNamespace(**functions_of("bev_pool_v2_ext"))
    yield (
        partial(ext.bev_pool_v2_forward, depth, feat, *like(out), *ranks),
        partial(dp.bev_pool, *inputs, dp.VoxelGrid((0, 0, 0), (1, 1, 1), (200, 200, 1))),
    )
    yield (
        partial(ext.bev_pool_v2_backward, out, *like(depth, feat), depth, feat, *ranks),
        partial(_bev_pool_backward, out.movedim(-1, 1), *inputs),
    )


def flash_attention():
    """StreamPETR's cross-attention."""
    queries, keys = sized((900, 4224), (20, 30))
    dtype = torch.float16 if ON_GPU else torch.float32
    q = rand(queries, 8, 32, dtype=dtype)
    kv = rand(keys, 2, 8, 32, dtype=dtype)
    bounds = [torch.tensor([0, n], dtype=torch.int32, device=DEVICE) for n in (queries, keys)]
    function = functions_of("flash_attn")["flash_attn_unpadded_kvpacked_func"]
    by_head = [t.transpose(0, 1)[None] for t in (q, *kv.unbind(1))]
    yield partial(function, q, kv, *bounds, queries, keys), partial(dp.attention, *by_head)


def overlaps():
    a, b = clustered(sized(2048, 64)).chunk(2)
    yield (
        partial(EXT.iou3d_boxes_overlap_bev_forward, a, b, rand(len(a), len(b))),
        partial(dp.box_intersection_bev, a, b),
    )


def rotated_nms():
    boxes = clustered(sized(1024, 64))
    scores = rand(len(boxes))
    yield (
        partial(EXT.nms_rotated, dp.convert.to_mmcv(boxes), scores, None, None, 0.1, False),
        partial(dp.nms_bev, boxes, scores, 0.1),
    )


def points_in_boxes():
    points, boxes = (x[None] for x in lidar_scene(sized(120_000, 1280), 64))
    out = points.new_zeros(points.shape[:2], dtype=torch.int32)
    yield (
        partial(EXT.points_in_boxes_part_forward, boxes, points, out),
        partial(dp.points_to_boxes, points, boxes),
    )


CASES = [deformable_attention, deformable_convolution, aggregation, flash_attention]
CASES += [overlaps, rotated_nms, points_in_boxes, bev_pool_v2]


def run_case(case, race):
    """Races the forward and, where there is one, the backward."""
    stand_ins, ops = zip(*case(), strict=True)

    @torch.no_grad()  # as within the caller's `autograd.Function`
    def run(calls):
        for call in calls:
            call()
        return torch.empty(0)

    title = f"stand-in for {case.__name__}"
    race(title, partial(run, stand_ins), {}, besides={"the op alone": partial(run, ops)})


@pytest.mark.parametrize("case", CASES)
def test_stand_in(case, race):
    run_case(case, race)


@pytest.mark.host
@pytest.mark.parametrize("case", CASES)
def test_stand_in_on_the_host(case, race, monkeypatch):
    # Only the first call makes this check, which needs values that the null GPU lacks.
    monkeypatch.setattr(pooling, "check_ranks", lambda *_: None)
    run_case(case, race)

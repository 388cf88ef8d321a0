"""Each name of dp_kernels.compat, against Shapely, Qhull or a plain loop."""

import inspect
import math
from itertools import product

import numpy as np
import pytest
import shapely
import torch
from scipy.spatial import ConvexHull, HalfspaceIntersection
from scipy.spatial.transform import Rotation
from torch.testing import assert_close

from dp_kernels import reference
from dp_kernels.compat import bev, deformable_detr, mmcv, mmdet3d, pcdet, pytorch3d
from tests.kernels.helpers import footprint, greedy_nms, random_boxes

SIGNATURES = {
    mmcv: """boxes_overlap_bev(boxes_a, boxes_b) boxes_iou3d(boxes_a, boxes_b)
        nms3d(boxes, scores, iou_threshold) nms3d_normal(boxes, scores, iou_threshold)
        box_iou_rotated(bboxes1, bboxes2, mode='iou', aligned=False, clockwise=True)
        nms_rotated(dets, scores, iou_threshold, labels=None, clockwise=True)
        diff_iou_rotated_2d(box1, box2) diff_iou_rotated_3d(box3d1, box3d2)
        points_in_boxes_part(points, boxes) points_in_boxes_all(points, boxes)
        points_in_boxes_cpu(points, boxes) MultiScaleDeformableAttnFunction()
        multi_scale_deformable_attn_pytorch(value, value_spatial_shapes, sampling_locations,
            attention_weights)
        MultiScaleDeformableAttention(embed_dims=256, num_heads=8, num_levels=4, num_points=4,
            im2col_step=64, dropout=0.1, batch_first=False, norm_cfg=None, init_cfg=None,
            value_proj_ratio=1.0)
        deform_conv2d(input, offset, weight, stride=1, padding=0, dilation=1, groups=1,
            deform_groups=1, bias=False, im2col_step=32)
        modulated_deform_conv2d(input, offset, mask, weight, bias=None, stride=1, padding=0,
            dilation=1, groups=1, deform_groups=1)
        DeformConv2d(in_channels, out_channels, kernel_size, stride=1, padding=0, dilation=1,
            groups=1, deform_groups=1, bias=False, im2col_step=32)
        ModulatedDeformConv2d(in_channels, out_channels, kernel_size, stride=1, padding=0,
            dilation=1, groups=1, deform_groups=1, bias=True)
        DeformConv2dPack(*args, **kwargs) ModulatedDeformConv2dPack(*args, **kwargs)
        sigmoid_focal_loss(input, target, gamma=2.0, alpha=0.25, weight=None, reduction='mean')
        SigmoidFocalLoss(gamma, alpha, weight=None, reduction='mean')""",
    deformable_detr: """MSDeformAttnFunction()
        MSDeformAttn(d_model=256, n_levels=4, n_heads=8, n_points=4)""",
    pcdet: """boxes_bev_iou_cpu(boxes_a, boxes_b) boxes_iou_bev(boxes_a, boxes_b)
        boxes_iou3d_gpu(boxes_a, boxes_b) boxes_aligned_iou3d_gpu(boxes_a, boxes_b)
        paired_boxes_iou3d_gpu(boxes_a, boxes_b) nms_normal_gpu(boxes, scores, thresh, **kwargs)
        nms_gpu(boxes, scores, thresh, pre_maxsize=None, **kwargs)
        points_in_boxes_cpu(points, boxes) points_in_boxes_gpu(points, boxes)""",
    mmdet3d: "circle_nms(dets, thresh, post_max_size=83)",
    pytorch3d: "box3d_overlap(boxes1, boxes2, eps=0.0001)",
    bev: """bev_pool(feats, coords, B, D, H, W)
        bev_pool_v2(depth, feat, ranks_depth, ranks_feat, ranks_bev, bev_feat_shape,
            interval_starts, interval_lengths)
        voxel_pooling_train(geom_xyz, input_features, voxel_num)
        voxel_pooling_inference(geom_xyz, depth_features, context_features, voxel_num)""",
}
PLANE = [0, 1, 3, 4, 6]


@pytest.mark.parametrize("module", SIGNATURES, ids=lambda module: module.__name__)
def test_names_arguments_and_defaults(module):
    def written(name):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return f"{name}({','.join(str(x.replace(annotation=x.empty)) for x in parameters)}"

    assert {*map(written, module.__all__)} == {*"".join(SIGNATURES[module].split()).split(")")[:-1]}


def overlaps(a, b):
    """The shared area, the IoU of the footprints and the 3D IoU."""
    a, b = a.detach().cpu().double(), b.detach().cpu().double()
    areas = [(footprint(*p) & footprint(*q)).area for p, q in product(a.tolist(), b.tolist())]
    area, a = a.new_tensor(areas).view(len(a), len(b)), a[:, None]
    top = torch.minimum(a[..., 2] + a[..., 5] / 2, b[:, 2] + b[:, 5] / 2)
    volume = area * (top - torch.maximum(a[..., 2] - a[..., 5] / 2, b[:, 2] - b[:, 5] / 2)).relu()
    ious = [
        x / (a[..., 3:n].prod(-1) + b[:, 3:n].prod(-1) - x) for x, n in ((area, 5), (volume, 6))
    ]
    return [x.float() for x in (area, *ious)]


def assert_result(got, want):
    """It has this shape, dtype and value, and no gradient."""
    assert not got.requires_grad
    assert_close(got.cpu(), want, rtol=0, atol=2e-5 if want.is_floating_point() else 0)


@pytest.mark.parametrize(("n", "m"), [(6, 9), (0, 3), (3, 0)])
def test_pairwise_overlaps(n, m, target):
    a, b = (random_boxes(count).float().to(target).requires_grad_() for count in (n, m))
    area, flat, solid = overlaps(a, b)
    assert_result(mmcv.boxes_overlap_bev(a, b), area)
    assert_result(pcdet.boxes_iou_bev(a, b), flat)
    for function in mmcv.boxes_iou3d, pcdet.boxes_iou3d_gpu:
        assert_result(function(a, b), solid)
    arrays = [x.detach().cpu().double().numpy() for x in (a, b)]
    assert_result(torch.from_numpy(pcdet.boxes_bev_iou_cpu(*arrays)), flat)
    assert_result(pcdet.boxes_bev_iou_cpu(arrays[0], b.cpu()), flat)
    for sign in (1, -1):
        given = [x[:, PLANE] * x.new_tensor([1, 1, 1, 1, sign]) for x in (a, b)]
        assert_result(mmcv.box_iou_rotated(*given, clockwise=sign > 0), flat)
        own = (a[:, 3] * a[:, 4]).detach().cpu()[:, None]
        assert_result(mmcv.box_iou_rotated(*given, "iof", clockwise=sign > 0), area / own)


@pytest.mark.parametrize("count", [8, 0])
def test_matched_overlaps(count, target):
    a, b = (random_boxes(count, spread=0.3).float().to(target).requires_grad_() for _ in range(2))
    area, flat, solid = (x.diagonal() for x in overlaps(a, b))
    assert_result(pcdet.paired_boxes_iou3d_gpu(a, b), solid)
    assert_result(pcdet.boxes_aligned_iou3d_gpu(a, b), solid[:, None])
    assert_result(mmcv.box_iou_rotated(a[:, PLANE], b[:, PLANE], aligned=True), flat)
    iof = mmcv.box_iou_rotated(a[:, PLANE], b[:, PLANE], mode="iof", aligned=True)
    assert_result(iof, area / (a[:, 3] * a[:, 4]).detach().cpu())
    for got, want, plain in (
        (
            mmcv.diff_iou_rotated_2d(a[None, :, PLANE], b[None, :, PLANE]),
            flat,
            reference.box_iou_bev,
        ),
        (mmcv.diff_iou_rotated_3d(a[None], b[None]), solid, reference.box_iou_3d),
    ):
        assert_result(got.detach(), want[None])
        grads = (torch.autograd.grad(x.sum(), (a, b)) for x in (got, plain(a, b, aligned=True)))
        assert_close(*grads, rtol=0, atol=1e-4)


def test_iof_of_an_empty_rectangle_and_a_wrong_mode():
    rectangles = torch.tensor([[0, 0, 0, 2, 0], [0, 0, math.nan, 2, 0], [0, 0, 300, 300, 0]]).half()
    assert mmcv.box_iou_rotated(rectangles, rectangles[2:], "iof").tolist() == [[0], [0], [1]]
    with pytest.raises(ValueError, match='"iou" or "iof"'):
        mmcv.box_iou_rotated(rectangles, rectangles, "giou")


@pytest.mark.parametrize("count", [40, 0])
def test_nms_of_boxes(count, target):
    boxes, scores = random_boxes(count, spread=1.5).float(), torch.rand(count)
    level = boxes * (torch.arange(7) < 6)
    rotated, normal = (overlaps(x, x)[1] > 0.2 for x in (boxes, level))  # both ignore height
    want, want_normal = (torch.tensor(greedy_nms(x, scores)).long() for x in (rotated, normal))
    given, config = (boxes.to(target), scores.to(target), 0.2), {"NMS_PRE_MAXSIZE": 1}
    assert_result(mmcv.nms3d(*given), want)
    assert_result(mmcv.nms3d_normal(*given), want_normal)
    for function, kept in (pcdet.nms_gpu, want), (pcdet.nms_normal_gpu, want_normal):
        got, nothing = function(*given, **config)
        assert got.tolist() == kept.tolist() and nothing is None
    best = scores.argsort(descending=True)[:11]
    assert_result(pcdet.nms_gpu(*given, pre_maxsize=11)[0], want[torch.isin(want, best)])
    assert torch.equal(given[0].cpu()[:, 6], boxes[:, 6]) and (
        not count or want.tolist() != want_normal.tolist()
    )


def test_nms_rotated(target):
    boxes, scores, labels = (
        random_boxes(40).float(),
        torch.rand(40),
        torch.randint(2, (40,)).float(),
    )
    suppresses, mirrored = (
        overlaps(boxes, boxes)[1] > 0.2,
        boxes[:, PLANE] * torch.tensor([1, 1, 1, 1, -1]),
    )
    for dets, options, rule in (
        (boxes[:, PLANE], {}, suppresses),
        (mirrored, {"clockwise": False}, suppresses),
        (boxes[:, PLANE], {"labels": labels.to(target)}, suppresses & (labels[:, None] == labels)),
    ):
        want = torch.tensor(greedy_nms(rule, scores))
        rows, kept = mmcv.nms_rotated(dets.to(target), scores.to(target), 0.2, **options)
        assert_result(kept, want)
        assert_result(rows, torch.cat([dets[want], scores[want, None]], dim=1))
    rows, kept = mmcv.nms_rotated(torch.empty(0, 5), torch.empty(0), 0.2)
    assert rows.shape == (0, 5) and kept is None


@pytest.mark.parametrize(("count", "boxes"), [(200, 5), (0, 5), (4, 0)])
def test_points_and_where_each_library_puts_z(count, boxes, target):
    points, boxes = torch.randn(count, 3), random_boxes(boxes, spread=0.5).float()
    (x, y, z), (level, height) = points.T[..., None], boxes[:, 2::3].T
    in_plan = torch.from_numpy(
        shapely.intersects_xy([footprint(*box) for box in boxes.tolist()], x.numpy(), y.numpy())
    )
    centered, standing = (
        in_plan & ((z - level).abs() <= height / 2),
        in_plan & (z >= level) & (z <= level + height),
    )

    def first(inside):
        return torch.tensor(
            [[row.index(True) if True in row else -1 for row in inside.tolist()]]
        ).int()

    given = points[None].to(target), boxes[None].to(target)
    assert_result(mmcv.points_in_boxes_part(*given), first(standing))
    assert_result(pcdet.points_in_boxes_gpu(*given), first(centered))
    for function in mmcv.points_in_boxes_all, mmcv.points_in_boxes_cpu:
        assert_result(function(*given), standing[None].int())
    assert_result(pcdet.points_in_boxes_cpu(points, boxes), centered.T.int())
    assert_result(
        torch.from_numpy(pcdet.points_in_boxes_cpu(points.numpy(), boxes.numpy())), centered.T.int()
    )


def test_a_point_on_the_bottom_of_mmcvs_box_is_inside():
    boxes = random_boxes(1, 200).float()
    assert mmcv.points_in_boxes_all(boxes[..., :3], boxes)[0].diagonal().all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_circle_nms_compares_squared_distances(dtype):
    dets = np.column_stack([torch.randint(60, (400, 2)), torch.randperm(400)]).astype(dtype)
    squares = torch.from_numpy(np.square(dets[:, None, :2] - dets[:, :2]).sum(-1))
    for thresh in (0, 2, 13, 12.99):  # the square of the root of 13 is below 13
        want = greedy_nms(squares <= thresh, dets[:, 2])
        assert len(want) > 83 and mmdet3d.circle_nms(dets, thresh) == want[:83]
        assert mmdet3d.circle_nms(dets, thresh, post_max_size=10**9) == want
    assert mmdet3d.circle_nms(dets[:0], 1) == []
    with pytest.raises(ValueError, match=r"\[N, 3\], got \[400, 2\]"):
        mmdet3d.circle_nms(dets[:, :2], 1)


@pytest.mark.parametrize("queries", [3, 0])
def test_deformable_attention(queries, device):
    shapes, value = torch.tensor([[6, 4], [3, 2]]), torch.rand(1, 30, 2, 5).half()
    samples = torch.rand(1, queries, 2, 2, 3, 2), torch.rand(1, queries, 2, 2, 3)
    given = [t.to(device) for t in (value, shapes, torch.tensor([0, 24]), *samples)]
    got = mmcv.MultiScaleDeformableAttnFunction.apply(*given[:-1], given[-1].requires_grad_(), 2)
    assert got.requires_grad
    assert_close(got.cpu(), reference.deformable_attention(value, shapes, *samples))


UNIT = (
    np.array(
        [[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0], [0, 0, 1], [1, 0, 1], [1, 1, 1], [0, 1, 1]]
    )
    - 0.5
)


def solids(count, taper=0.0):
    """Boxes, or with a taper truncated pyramids, that all hold the origin. Half are left-handed."""
    shapes = (
        UNIT * (1 + taper * UNIT[:, 2:] * [1, 1, 0]) * (1 + 2 * torch.rand(count, 1, 3).numpy())
    )
    shapes[::2, :, 0] *= -1
    turns = Rotation.from_quat(torch.randn(count, 4)).as_matrix()
    return torch.from_numpy((shapes + 0.3 * torch.rand(count, 1, 3).numpy() - 0.15) @ turns)


def qhull_overlap(a, b):
    hulls = ConvexHull(a), ConvexHull(b)
    planes = np.concatenate([hull.equations for hull in hulls])
    shared = ConvexHull(HalfspaceIntersection(planes, np.zeros(3)).intersections).volume
    return shared, shared / (hulls[0].volume + hulls[1].volume - shared)


@pytest.mark.parametrize(  # other solids need a matrix inverse, which the null GPU lacks
    "taper", [0, pytest.param(0.8, marks=pytest.mark.real_gpu)], ids=["boxes", "some are not boxes"]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_box3d_overlap(taper, dtype, device):
    a = torch.cat([solids(3), solids(2, taper)])
    b = torch.cat([solids(2), a[-1:]])
    want = a.new_tensor([[qhull_overlap(p, q) for q in b] for p in a]).to(dtype).unbind(-1)
    got = pytorch3d.box3d_overlap(a.to(device, dtype), b.to(device, dtype))
    assert_close(got, want, check_device=False)
    assert [x.shape for x in pytorch3d.box3d_overlap(a[:0], b)] == [(0, 3)] * 2


def test_box3d_overlap_takes_rounded_corners_as_boxes(monkeypatch):
    monkeypatch.setattr("dp_kernels._core.polyhedra.shared_volume", None)
    corners, shift = solids(100).float(), torch.tensor([600, 1600, 0])
    want = pytorch3d.box3d_overlap(corners, corners)[1]
    for rounded in corners.round(decimals=4), corners + shift - shift:
        assert_close(pytorch3d.box3d_overlap(rounded, rounded)[1], want, rtol=0, atol=3e-4)


def test_box3d_overlap_of_other_solids_that_are_equal_or_far_apart():
    corners = solids(2, 0.8).float() + torch.tensor([0, 30])[:, None, None]
    iou = pytorch3d.box3d_overlap(corners, corners)[1]
    assert_close(iou, torch.eye(2))
    assert iou.max() <= 1 and not pytorch3d.box3d_overlap(corners[:1], corners[1:])[0].any()


@pytest.mark.parametrize("taper", [0, 0.8])
@pytest.mark.parametrize(
    "order", [[0, 4, 3, 7, 1, 5, 2, 6], [0, 1, 3, 2, 4, 5, 7, 6], [0, 1, 2, 3, 5, 6, 7, 4]]
)
def test_box3d_overlap_refuses_corners_in_another_order(order, taper):
    corners = solids(2, taper)
    with pytest.raises(ValueError, match="the corners must be in PyTorch3D's order"):
        pytorch3d.box3d_overlap(corners, corners[:, order])


def test_box3d_overlap_has_gradients():
    a, b = solids(2), solids(2)
    moved = (
        torch.zeros(2, 1, 3, dtype=a.dtype, requires_grad=True),
        torch.ones((), dtype=a.dtype, requires_grad=True),
    )
    torch.autograd.gradcheck(
        lambda shift, scale: pytorch3d.box3d_overlap(a * scale + shift, b), moved
    )


def test_box3d_overlap_refuses_what_pytorch3d_does_but_not_a_far_box():
    box = solids(1).float()
    for spoiled, says in (
        (box + 0.1 * torch.rand(8, 3), "Plane vertices are not coplanar"),
        (box * 0, "Planes have zero areas"),
        (box * 1e-3, "Planes have zero areas"),
        (box[:, :4], r"must have shape \[N, 8, 3\]"),
    ):
        with pytest.raises(ValueError, match=says):
            pytorch3d.box3d_overlap(spoiled, box)
    assert pytorch3d.box3d_overlap(box * 1e-3, box * 1e-3, eps=1e-9)[1] == 1
    assert pytorch3d.box3d_overlap(box + 1e4, box + 1e4)[1] == 1


def plain_sum(features, coordinates, sizes):
    """Adds each row of features at its coordinates, unless those are outside."""
    sums = features.new_zeros(*sizes, features.shape[-1])
    for row, place in zip(features, coordinates.tolist(), strict=True):
        if all(0 <= i < n for i, n in zip(place, sizes, strict=True)):
            sums[tuple(place)] += row
    return sums


def assert_same_function(got, want, leaves):
    assert_close(got, want)
    if want.requires_grad:
        upstream = torch.randn_like(want)
        assert_close(
            *(torch.autograd.grad(x, leaves, upstream, retain_graph=True) for x in (got, want))
        )


@pytest.mark.parametrize("count", [300, 0])
def test_bevfusions_pool(count, target):
    feats = torch.randn(count, 5, device=target, requires_grad=True)
    coords = torch.stack([torch.randint(-1, n + 1, (count,)) for n in (4, 6, 3, 2)], dim=1).to(
        target
    )
    got = bev.bev_pool(feats, coords, 2, torch.tensor(3), torch.tensor(4), 6)
    assert_same_function(got, plain_sum(feats, coords, (4, 6, 3, 2)).permute(3, 4, 2, 0, 1), feats)
    assert got.is_contiguous()


@pytest.mark.parametrize("count", [100, 0])
def test_bevdets_pool(count, target):
    depth = torch.rand(2, 3, 4, 3, 2, device=target, requires_grad=True)
    feat = torch.randn(2, 3, 3, 2, 5, device=target, requires_grad=True)
    points = torch.randperm(144)[:count].to(target)
    pixels, voxels = (
        points // 24 * 6 + points % 6,
        points // 72 * 24 + torch.randint_like(points, 24),
    )
    ranks, rest = [x.int() for x in (points, pixels, voxels)], ((2, 2, 3, 4, 5), None, None)
    products = depth.flatten()[points, None] * feat.view(-1, 5)[pixels]
    want = plain_sum(products, voxels[:, None], [48]).view(2, 2, 3, 4, 5).movedim(-1, 1)
    with torch.autocast(target, torch.bfloat16):
        got = bev.bev_pool_v2(depth, feat, *ranks, *rest)
    assert_same_function(got, want, (depth, feat))
    assert got.is_contiguous()
    for spoiled in [[ranks[0], ranks[1] * 0, ranks[2]], [x.repeat(2) for x in ranks]][:count]:
        with pytest.raises(ValueError, match="must occur once in ranks_depth, with its own pixel"):
            bev.bev_pool_v2(depth, feat, *spoiled, *rest)


@pytest.mark.parametrize("cameras", [3, 0])
def test_bevdepths_pools_sum_over_z(cameras, target):
    shape, sizes = (2, cameras, 4, 3, 2), torch.tensor([5, 4, 2], dtype=torch.int32)
    cells = torch.stack([torch.randint(-1, n + 1, shape) for n in sizes], dim=-1).int().to(target)
    depth, context = (
        torch.rand(2 * cameras, n, 3, 2, device=target, requires_grad=True) for n in (4, 6)
    )
    features = (depth[..., None] * context.movedim(1, -1)[:, None]).view(*shape, 6)
    rows = zip(features.flatten(1, -2), cells.flatten(1, -2), strict=True)
    want = torch.stack([plain_sum(*x, sizes.tolist()).sum(dim=2).permute(2, 1, 0) for x in rows])
    for got in (
        bev.voxel_pooling_train(cells, features, sizes),
        bev.voxel_pooling_train(cells.flatten(1, -2), features, sizes),
        bev.voxel_pooling_inference(cells, depth, context, sizes),
    ):
        assert_same_function(got, want, (depth, context))

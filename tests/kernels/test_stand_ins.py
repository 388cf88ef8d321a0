"""The stand-ins, called as their projects call them, against torchvision, Shapely or loops."""

import math
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchvision
from torch.nn import functional as F
from torch.testing import assert_close

from dp_kernels import reference
from dp_kernels.compat._stand_ins import pooling, rays
from dp_kernels.compat._stand_ins.buffers import fill
from dp_kernels.compat._stand_ins.table import functions_of
from tests.kernels.helpers import greedy_nms, random_boxes
from tests.kernels.test_compat import PLANE, overlaps

close = partial(assert_close, check_device=False, check_dtype=False, rtol=1e-4, atol=1e-4)


def module(name):
    return SimpleNamespace(**functions_of(name))


EXT = module("mmcv._ext")


def gradients(function, inputs):
    """The result, a random gradient for it, and the inputs' gradients, all found on the CPU."""
    leaves = [t.detach().cpu().requires_grad_() for t in inputs]
    result = function(*leaves)
    grad = torch.randn_like(result, memory_format=torch.contiguous_format)
    return result, grad.to(inputs[0].device), torch.autograd.grad(result, leaves, grad)


def zeros_like(*tensors):
    return [torch.zeros_like(t) for t in tensors]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "alias",
    [lambda t: t[:], lambda t: t.data, torch.detach, lambda t: torch.from_numpy(t.numpy())],
    ids=["view", "data", "detached", "array"],
)
def test_whatever_shares_a_buffers_memory_sees_the_result(alias, mode):
    with mode():
        for filled_one in range(2):
            original = torch.zeros(3)
            both = original, alias(original)
            fill(both[filled_one], torch.ones(3))
            assert [t.tolist() for t in both] == [[1, 1, 1]] * 2


def test_a_buffer_of_its_own_is_not_copied_into():
    buffer = torch.zeros(6)
    values = torch.rand(2, 3)
    fill(buffer, values)
    assert buffer.data_ptr() == values.data_ptr()


def test_a_buffer_keeps_its_layout():
    by_columns = torch.empty_strided((3, 2), (1, 3))
    for values in (torch.rand(3, 2), torch.rand(2, 3).T):
        for buffer in (torch.zeros(6), torch.zeros(2, 3).double(), torch.zeros(3, 2), by_columns):
            layout = buffer.shape, buffer.stride(), buffer.dtype
            fill(buffer, values.clone())
            assert (buffer.shape, buffer.stride(), buffer.dtype) == layout
            close(buffer.flatten(), values.flatten())


def test_deformable_attention_in_both_forms(device):
    shapes = torch.tensor([[4, 5], [2, 3]], device=device)
    starts = torch.tensor([0, 20], device=device)
    value = torch.randn(2, 26, 2, 4, device=device)
    locations = torch.rand(2, 7, 2, 2, 3, 2, device=device)
    weights = torch.rand(2, 7, 2, 2, 3, device=device)
    want, grad, wanted = gradients(
        lambda v, xy, w: reference.deformable_attention(v, shapes, xy, w),
        [value, locations, weights],
    )
    given = value, shapes, starts, locations, weights
    close(EXT.ms_deform_attn_forward(*given, im2col_step=64), want)
    buffers = zeros_like(value, locations, weights)
    EXT.ms_deform_attn_backward(*given, grad, *buffers, im2col_step=64)
    close(buffers, wanted)
    detr = module("MultiScaleDeformableAttention")
    close(detr.ms_deform_attn_forward(*given, 64), want)
    close(detr.ms_deform_attn_backward(*given, grad, 64), wanted)


def aggregated(shapes, features, locations, weights):
    """Sparse4D's op as one `grid_sample` for each camera and level."""
    maps = iter(features.split([h * w for levels in shapes for h, w in levels], dim=1))
    total = 0
    for camera, levels in enumerate(shapes):
        xy = locations[:, :, :, camera]
        is_seen = ((xy > 0) & (xy < 1)).all(dim=-1, keepdim=True)
        for level, size in enumerate(levels):
            samples = F.grid_sample(
                next(maps).mT.unflatten(2, size), 2 * xy - 1, align_corners=False
            )
            scales = weights[:, :, :, camera, level] * is_seen
            by_group = samples.unflatten(1, (scales.shape[-1], -1))
            total = total + torch.einsum("bgcap,bapg->bagc", by_group, scales)
    return total.flatten(2)


@pytest.mark.parametrize("form", ["alike", "unlike", "older"])
def test_aggregation(form, device):
    levels = [(4, 5), (2, 3)]
    sizes = [levels, [(3, 7), (2, 2)] if form == "unlike" else levels]
    counts = torch.tensor(sizes).prod(dim=2).flatten()
    points = 1 if form == "older" else 3
    features = torch.randn(2, int(counts.sum()), 8, device=device)
    locations = torch.rand(2, 5, points, 2, 2, device=device) * 1.4 - 0.2
    weights = torch.rand(2, 5, points, 2, 2, 4, device=device)
    want, grad, wanted = gradients(partial(aggregated, sizes), [features, locations, weights])
    shapes = torch.tensor(sizes, dtype=torch.int32, device=device)
    starts = (counts.cumsum(0) - counts).view(2, 2).int().to(device)
    given = features, shapes, starts, locations, weights
    if form == "older":
        by_camera = features.unflatten(1, (2, -1))
        given = by_camera, shapes[0], starts[0], locations.squeeze(2), weights.squeeze(2)
    ext = module("plugin.ops.deformable_aggregation_ext")
    close(ext.deformable_aggregation_forward(*given), want)
    buffers = zeros_like(given[0], *given[3:])
    ext.deformable_aggregation_backward(*given, grad, *buffers)
    close([t.flatten() for t in buffers], [t.flatten() for t in wanted])


def test_aggregation_on_the_cpu_tells_apart_rigs_with_as_many_pixels():
    forward = module("deformable_aggregation_ext").deformable_aggregation_forward
    features = torch.randn(1, 24, 4)
    samples = torch.rand(1, 5, 3, 2, 2), torch.rand(1, 5, 3, 2, 1, 2)
    for sizes in ([[(3, 4)], [(3, 4)]], [[(3, 4)], [(4, 3)]]):
        got = forward(features, torch.tensor(sizes), torch.tensor([[0], [12]]), *samples)
        close(got, aggregated(sizes, features, *samples))


WINDOW = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}
SIZES_V1 = {"kH": 3, "kW": 2, "dH": 2, "dW": 1, "padH": 1, "padW": 2, "dilationH": 1}
SIZES_V1 |= {"dilationW": 2, "group": 2, "deformable_group": 2, "im2col_step": 2}


def convolution_inputs(device):
    """The input, offset, weight, bias and mask, with two groups of weights and of offsets."""
    shapes = (2, 4, 7, 6), (2, 24, 4, 8), (6, 2, 3, 2), (6,), (2, 12, 4, 8)
    return [torch.randn(shape, device=device) for shape in shapes]


def test_deformable_convolution(device):
    x, offset, weight, *_ = convolution_inputs(device)
    plain = partial(torchvision.ops.deform_conv2d, **WINDOW)
    want, grad, wanted = gradients(plain, [x, offset, weight])
    sizes = SIZES_V1
    scratch = x.new_empty(0)
    output, *grads = zeros_like(grad, x, offset, weight)
    with torch.autocast(device, torch.bfloat16):  # which a compiled function does not see
        EXT.deform_conv_forward(x, weight, offset, output, scratch, scratch, **sizes)
        EXT.deform_conv_backward_input(x, offset, grad, *grads[:2], weight, scratch, **sizes)
    EXT.deform_conv_backward_parameters(x, offset, grad, grads[2], scratch, scale=1, **sizes)
    close([output, *grads], [want, *wanted])


def test_a_tap_on_the_outer_edge_of_the_padding_has_no_gradient_as_in_mmcv(device):
    x, offset, weight, *_ = convolution_inputs(device)
    offset = offset.round()
    rows = torch.arange(4) * 2 - 1 + torch.arange(3)[:, None, None]
    columns = torch.arange(8) - 2 + 2 * torch.arange(2)[:, None]
    places = torch.broadcast_tensors(rows[..., None], columns[:, None])
    is_on_edge = torch.stack(places, dim=2).flatten(0, 2).repeat(2, 1, 1) + offset.cpu() == -1
    plain = partial(torchvision.ops.deform_conv2d, **WINDOW)
    _, grad, wanted = gradients(plain, [x, offset, weight])
    assert wanted[1][is_on_edge].any()
    grads = zeros_like(x, offset)
    EXT.deform_conv_backward_input(x, offset, grad, *grads, weight, **SIZES_V1)
    close(grads, [wanted[0], wanted[1].masked_fill(is_on_edge, 0)])


@pytest.mark.parametrize(
    ("with_bias", "dtype"), [(False, torch.float32), (True, torch.float32), (True, torch.float64)]
)
def test_modulated_deformable_convolution(with_bias, dtype, device):
    inputs = [t.to(dtype) for t in convolution_inputs(device)]
    x, offset, weight, bias, mask = inputs

    def plain(x, offset, weight, bias, mask):
        return torchvision.ops.deform_conv2d(
            x, offset, weight, bias * with_bias, mask=mask, **WINDOW
        )

    want, grad, wanted = gradients(plain, inputs)
    sizes = {"kernel_h": 3, "kernel_w": 2, "stride_h": 2, "stride_w": 1, "pad_h": 1, "pad_w": 2}
    sizes |= {"dilation_h": 1, "dilation_w": 2, "group": 2, "deformable_group": 2}
    scratch = x.new_empty(0)
    given = x, weight, bias, scratch, offset, mask
    output = torch.empty_like(grad)
    EXT.modulated_deform_conv_forward(*given, output, scratch, with_bias=with_bias, **sizes)
    close(output, want)
    assert output.is_contiguous()
    grads = zeros_like(*inputs)
    buffers = [grads[i] for i in (0, 2, 3, 1, 4)]
    EXT.modulated_deform_conv_backward(
        *given, scratch, *buffers, grad, with_bias=with_bias, **sizes
    )
    close(grads, wanted)


@pytest.mark.parametrize("weight", [[], [2.0, 3.0, 5.0]])
def test_focal_loss(weight, device):
    x = 3 * torch.randn(5, 3, device=device)
    labels = torch.tensor([0, 2, 3, -1, 1])  # mmdet's background is C, and ImVoxelNet's is -1
    rows = torch.tensor([2.0, 5, 1, 1, 3] if weight else [1.0])[:, None]
    is_label = (labels[:, None] == torch.arange(3)).float()
    want, grad, wanted = gradients(
        lambda x: rows * torchvision.ops.sigmoid_focal_loss(x, is_label, 0.3, 1.5), [x]
    )
    given = x, labels.to(device), x.new_tensor(weight)
    loss, slope = zeros_like(x, x)
    EXT.sigmoid_focal_loss_forward(*given, loss, gamma=1.5, alpha=0.3)
    EXT.sigmoid_focal_loss_backward(*given, slope, gamma=1.5, alpha=0.3)
    close([loss, slope * grad], [want, *wanted])


def test_focal_loss_has_mmcvs_floor():
    x = torch.tensor([[-200.0, 200.0]])
    loss, slope = zeros_like(x, x)
    given = x, torch.tensor([0]), torch.empty(0)
    EXT.sigmoid_focal_loss_forward(*given, loss, gamma=2, alpha=0.25)
    EXT.sigmoid_focal_loss_backward(*given, slope, gamma=2, alpha=0.25)
    close(loss, 126 * math.log(2) * torch.tensor([[0.25, 0.75]]))
    close(slope, torch.tensor([[-0.25, 0.75]]))


def test_upright_nms_counts_the_last_pixel_only_with_an_offset(device):
    boxes = torch.tensor([[0.0, 0, 1, 1], [1, 0, 2, 1]], device=device)  # IoU 0, or else 1/3
    scores = torch.tensor([0.5, 0.9], device=device)
    assert EXT.nms(boxes, scores, iou_threshold=0.3, offset=0).tolist() == [1, 0]
    assert EXT.nms(boxes, scores, iou_threshold=0.3, offset=1).tolist() == [1]


@pytest.mark.parametrize(("method", "factor"), [(0, 0), (1, 0.5), (2, math.exp(-0.5))])
def test_soft_nms_acts_at_its_threshold(method, factor):
    boxes = torch.tensor([[0.0, 0, 3, 1], [0, 0, 1, 1], [7, 7, 8, 8]])
    dets = torch.zeros(3, 5)
    rule = {"iou_threshold": 0.5, "sigma": 0.5, "min_score": 0.01, "method": method, "offset": 1}
    kept = EXT.softnms(boxes, torch.tensor([0.8, 0.9, 0.7]), dets, **rule)
    count = 3 if factor else 2
    assert kept.tolist() == [1, 2, 0][:count]
    close(dets[:count, :4], boxes[kept])
    close(dets[:, 4], torch.tensor([0.9, 0.7, 0.8 * factor]))


def test_roi_align(device):
    x = torch.randn(2, 3, 8, 9, device=device)
    rois = torch.tensor([[1, 2.0, 1, 11, 9], [0, 0.5, 3, 6, 15]])
    want, grad, wanted = gradients(
        lambda x: torchvision.ops.roi_align(x, rois, (2, 3), 0.5, 2, aligned=True), [x]
    )
    options = {"aligned_height": 2, "aligned_width": 3, "spatial_scale": 0.5, "sampling_ratio": 2}
    output, grad_x = zeros_like(grad, x)
    rois = rois.to(device)
    with torch.no_grad():
        EXT.roi_align_forward(x, rois, output, None, None, pool_mode=1, aligned=True, **options)
        EXT.roi_align_backward(grad, rois, None, None, grad_x, pool_mode=1, aligned=True, **options)
    close([output, grad_x], [want, *wanted])
    with pytest.raises(NotImplementedError, match='roi_align with pool_mode="max"'):
        EXT.roi_align_forward(x, rois, output, None, None, pool_mode=0, aligned=True, **options)


def filled(function, shape, *inputs, dtype=torch.float32, **options):
    out = inputs[0].new_zeros(shape, dtype=dtype)
    function(*inputs, out, **options)
    assert out.shape == shape
    assert not out.requires_grad
    return out


def test_overlaps(device):
    a, b = random_boxes(2, 6).float().to(device).requires_grad_()
    area, iou, _ = overlaps(a, b)
    pcdet = module("pcdet.ops.iou3d_nms.iou3d_nms_cuda")
    close(filled(EXT.iou3d_boxes_overlap_bev_forward, (6, 6), a, b), area)
    close(filled(pcdet.boxes_overlap_bev_gpu, (6, 6), a, b), area)
    close(filled(pcdet.boxes_iou_bev_gpu, (6, 6), a, b), iou)
    close(filled(pcdet.paired_boxes_overlap_bev_gpu, (6, 1), a, b), area.diagonal()[:, None])
    flat = a[:, PLANE], b[:, PLANE]
    close(filled(EXT.box_iou_rotated, (36,), *flat, mode_flag=0, aligned=False), iou.flatten())
    share = area.diagonal() / (a[:, 3] * a[:, 4]).cpu()
    close(filled(EXT.box_iou_rotated, (6,), *flat, mode_flag=1, aligned=True), share)


def test_kittis_overlaps_turn_the_other_way():
    a, b = random_boxes(2, 6)
    area, iou, _ = overlaps(a, b)
    flat = [(x[:, PLANE] * torch.tensor([1, 1, 1, 1, -1])).numpy() for x in (a, b)]
    evaluate = module("mmdet3d.kitti_utils.rotate_iou").rotate_iou_gpu_eval
    wanted = {-1: iou, 0: area / (b[:, 3] * b[:, 4]), 1: area / (a[:, 3:4] * a[:, 4:5]), 2: area}
    for criterion, want in wanted.items():
        close(evaluate(*flat, criterion), want.numpy())
        assert evaluate(np.zeros((0, 5)), flat[1], criterion).shape == (0, 6)


@pytest.mark.parametrize("has_yaw", [False, True])
def test_nms_of_sorted_boxes(has_yaw, device):
    boxes = random_boxes(40, spread=2).float()
    seen = boxes * torch.tensor([1, 1, 1, 1, 1, 1, has_yaw])
    want = greedy_nms(overlaps(seen, seen)[1] > 0.1, -torch.arange(40))
    boxes = boxes.to(device)
    pcdet = module("iou3d_nms_cuda")
    keep = torch.zeros(40, dtype=torch.long)  # OpenPCDet's is on the CPU
    count = (pcdet.nms_gpu if has_yaw else pcdet.nms_normal_gpu)(boxes, keep, 0.1)
    assert keep[:count].tolist() == want
    keep = boxes.new_zeros(40, dtype=torch.long)
    count = keep.new_zeros(())
    forward = EXT.iou3d_nms3d_forward if has_yaw else EXT.iou3d_nms3d_normal_forward
    forward(boxes, keep, count, nms_overlap_thresh=0.1)
    assert keep[:count].tolist() == want


def test_rotated_nms_ignores_labels_in_both_generations(device):
    boxes = random_boxes(40, spread=2)
    scores = torch.rand(40, device=device)
    want = greedy_nms(overlaps(boxes, boxes)[1] > 0.1, scores)
    labels = torch.arange(40, device=device)
    dets = torch.cat([boxes[:, PLANE].float().to(device), labels[:, None]], dim=1)
    assert EXT.nms_rotated(dets, scores, None, None, 0.1, True).tolist() == want
    assert EXT.nms_rotated(dets, scores, None, None, labels, 0.1, True).tolist() == want


def test_rotated_nms_suppresses_at_its_threshold_only_on_the_cpu(device):
    dets = torch.tensor([[0.0, 0, 4, 2, 0], [0, 0, 2, 2, 0]], device=device)
    kept = EXT.nms_rotated(dets, dets[:, 2], None, None, 0.5, False)
    assert kept.tolist() == ([0] if device == "cpu" else [0, 1])


def test_each_library_keeps_its_own_faces(device):
    box = torch.tensor([[[0.0, 0, 0, 4, 2, 2, 0]]], device=device)
    # On a side, 5 mm past it, well within, on mmcv's top, and below mmcv's bottom.
    places = [[2, 0, 0.5], [2.005, 0, 0.5], [1.9, 0, 0.5], [0, 0, 2], [0, 0, -0.5]]
    points = torch.tensor([places], device=device)
    pcdet = module("roiaware_pool3d_cuda")

    def found(function, shape, *inputs):
        return filled(function, shape, *inputs, dtype=torch.int32).flatten().tolist()

    assert found(EXT.points_in_boxes_all_forward, (1, 5, 1), box, points) == [0, 0, 1, 1, 0]
    assert found(EXT.points_in_boxes_cpu_forward, (1, 5), box[0], points[0]) == [0, 0, 1, 1, 0]
    assert found(EXT.points_in_boxes_part_forward, (1, 5), box, points) == [-1, -1, 0, 0, -1]
    assert found(pcdet.points_in_boxes_gpu, (1, 5), box, points) == [0, -1, 0, -1, 0]
    assert found(pcdet.points_in_boxes_cpu, (1, 5), box[0], points[0]) == [1, 1, 1, 0, 1]


@pytest.mark.parametrize("batch", [1, 2])
def test_bev_pool_v2(batch, device, monkeypatch):
    depth = torch.rand(batch, 2, 3, 4, 5, device=device)
    feat = torch.randn(batch, 2, 4, 5, 6, device=device)
    points = torch.randperm(batch * 120)[:100]
    pixels = points // 60 * 20 + points % 20
    voxels = points // 120 * 24 + torch.randint(24, (100,))

    def plain(depth, feat):
        rows = depth.flatten()[points, None] * feat.flatten(0, 3)[pixels]
        return torch.zeros(batch * 24, 6).index_add(0, voxels, rows).view(batch, 2, 3, 4, 6)

    want, grad, wanted = gradients(plain, [depth, feat])
    ranks = [t.int().to(device) for t in (points, pixels, voxels)]
    out, *grads = zeros_like(grad, depth, feat)
    ext = module("bev_pool_v2_ext")
    ext.bev_pool_v2_forward(depth, feat, out, *ranks, None, None)
    ext.bev_pool_v2_backward(grad, *grads, depth, feat, *ranks, None, None)
    close([out, *grads], [want, *wanted])
    monkeypatch.setattr(pooling, "_CHECKED_SHAPES", set())
    with pytest.raises(ValueError, match="with its own pixel"):
        ext.bev_pool_v2_forward(depth, feat, out, ranks[0], ranks[1].flip(0), ranks[2], None, None)


@pytest.mark.parametrize(("name", "order"), [("bev", [0, 1, 2, 3]), ("bev_sum", [1, 0, 2, 3])])
def test_bev_pool(name, order, device):
    sizes = 2, 3, 4, 5
    b, d, h, w = (torch.randint(size, (50,)) for size in sizes)
    x = torch.randn(50, 6, device=device)
    want, grad, wanted = gradients(
        lambda x: torch.zeros(*sizes, 6).index_put((b, d, h, w), x, accumulate=True), [x]
    )
    coords = torch.stack([h, w, d, b], dim=1)[:, order].int().to(device)
    ext = functions_of("bev_pool_ext")
    close(ext[f"{name}_pool_forward"](x, coords, None, None, *map(torch.tensor, sizes)), want)
    close(ext[f"{name}_pool_backward"](grad, coords, None, None, *sizes), wanted[0])


def test_bevdepths_pooling(device):
    xyz = torch.randint(-1, 4, (2, 1, 3, 4, 5, 3), dtype=torch.int32)
    depth = torch.rand(2, 3, 4, 5)
    context = torch.randn(2, 6, 4, 5)
    features = torch.einsum("bdhw,bchw->bdhwc", depth, context).flatten(1, 3)
    want = torch.zeros(2, 2, 3, 6)
    wanted_places = torch.full((2, 60, 3), -1)
    for b in range(2):
        for i, (x, y, z) in enumerate(xyz[b].view(-1, 3).tolist()):
            if 0 <= x < 3 and 0 <= y < 2 and 0 <= z < 3:
                want[b, y, x] += features[b, i]
                wanted_places[b, i] = torch.tensor([b, y, x])
    xyz, depth, context, features = (t.to(device) for t in (xyz, depth, context, features))
    grid = torch.tensor([3, 2, 3])
    out = torch.zeros_like(want, device=device)
    places = xyz.new_full((2, 60, 3), -1)
    train = module("voxel_pooling_train_ext").voxel_pooling_train_forward_wrapper
    train(2, 60, 6, *grid, xyz.view(2, 60, 3), features, out, places)
    close([out, places], [want, wanted_places])
    out = torch.zeros_like(out)
    infer = module("voxel_pooling_inference_ext").voxel_pooling_inference_forward_wrapper
    infer(2, 1, 3, 4, 5, 6, *grid, xyz, depth, context, out)
    close(out, want)


FLASH = module("flash_attn.flash_attn_interface")


def attended(q, k, v, shift=None):
    """One sample's attention, of ``[S, heads, d]``. Query i sees the keys up to i + shift."""
    mask = None if shift is None else torch.ones(len(q), len(k), dtype=torch.bool).tril(shift)
    by_head = (t.transpose(0, 1) for t in (q, k, v))
    return F.scaled_dot_product_attention(*by_head, mask, scale=0.3, enable_gqa=True).transpose(
        0, 1
    )


@pytest.mark.parametrize(
    "bounds", [([0, 3, 6], [0, 5, 10]), ([0, 4, 4, 6], [0, 5, 8, 10])], ids=str
)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("version", ["unpadded", "varlen"])
def test_flash_attention_of_joined_samples(version, causal, bounds, device):
    def plain(q, kv):
        parts = []
        for queries, keys in zip(*map(pairwise, bounds), strict=True):
            own_q = q[slice(*queries)]
            k, v = kv[slice(*keys)].unbind(dim=1)
            shift = len(k) - len(own_q) if version == "varlen" else 0
            parts.append(attended(own_q, k, v, shift if causal else None))
        return torch.cat(parts)

    q = torch.randn(6, 4, 16, device=device, requires_grad=True)
    kv = torch.randn(10, 2, 2, 16, device=device, requires_grad=True)
    want, grad, wanted = gradients(plain, [q, kv])
    cumulative = [torch.tensor(x, dtype=torch.int32, device=device) for x in bounds]
    longest = [int(np.diff(x).max()) for x in bounds]
    function = getattr(FLASH, f"flash_attn_{version}_kvpacked_func")
    got = function(q, kv, *cumulative, *longest, 0.0, softmax_scale=0.3, causal=causal)
    close([got, *torch.autograd.grad(got, [q, kv], grad)], [want, *wanted])


def test_flash_attention_of_batches_and_its_options():
    qkv = torch.randn(2, 5, 3, 2, 16)
    want = torch.stack([attended(*sample.unbind(dim=1), shift=0) for sample in qkv])
    options = {"softmax_scale": 0.3, "causal": True}
    close(FLASH.flash_attn_qkvpacked_func(qkv, window_size=(-1, -1), **options), want)
    close(FLASH.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], **options), want)
    joined = qkv.flatten(0, 1), torch.tensor([0, 5, 10]), 5
    close(FLASH.flash_attn_varlen_qkvpacked_func(*joined, **options), want.flatten(0, 1))
    dropped = FLASH.flash_attn_varlen_qkvpacked_func(*joined, 0.5, **options)
    assert not torch.allclose(dropped, want.flatten(0, 1), atol=0.1)
    with pytest.raises(NotImplementedError, match="flash_attn's window_size"):
        FLASH.flash_attn_qkvpacked_func(qkv, window_size=(2, 0))


def test_flash_attention_keeps_its_dtype_under_autocast():
    qkv = torch.randn(2, 5, 3, 2, 16)
    joined = qkv.flatten(0, 1), torch.tensor([0, 4, 10]), 6
    want = FLASH.flash_attn_qkvpacked_func(qkv), FLASH.flash_attn_varlen_qkvpacked_func(*joined)
    with torch.autocast("cpu", torch.bfloat16):
        got = FLASH.flash_attn_qkvpacked_func(qkv), FLASH.flash_attn_varlen_qkvpacked_func(*joined)
    assert_close(got, want)
    close(got[1][4:], FLASH.flash_attn_qkvpacked_func(joined[0][None, 4:])[0])


def test_flash_attentions_padding(device):
    padding = module("flash_attn.bert_padding")
    x = torch.randn(2, 3, 4, device=device)
    mask = torch.tensor([[True, False, True], [False, True, False]], device=device)
    rows, indices, bounds, longest = padding.unpad_input(x, mask)
    assert (indices.tolist(), bounds.tolist(), longest) == ([0, 2, 4], [0, 2, 3], 2)
    close(padding.pad_input(rows, indices, 2, 3), x * mask[..., None])


@pytest.mark.parametrize(("phase", "length"), [("test", 10), ("train", 5.5)])
def test_ray_casting(phase, length, device):
    sigma = torch.zeros(1, 2, 2, 3, 6, device=device)
    sigma[0, 0, 1, 2, 3] = 1
    origin = sigma.new_tensor([[[0.5, 2.5, 1.5], [0.5, 2.5, 1.5], [0.5, 9, 1.5]]])
    points = origin[:, [0, 1, 0, 2]] + sigma.new_tensor([10, 0, 0])
    times = sigma.new_tensor([[0, 1, -1, 2]])  # a hit, an empty grid, padding, and a miss
    distance, lengths, voxel = rays.render_forward(
        sigma, origin, points, times, [2, 2, 3, 6], phase
    )
    assert distance.tolist() == [[3.5, 5.5, -1, -1]]
    assert lengths.tolist() == [[length, length, -1, -1]]
    assert voxel.tolist() == [[[3, 2, 1], [5, 2, 1], [0, 0, 0], [0, 0, 0]]]

"""Exported models hold only standard operators, and ONNX Runtime matches the kernels on them."""

import math
from itertools import product

import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import dp_kernels
from dp_kernels import DepthBins
from dp_kernels._core.examples import Examples, look_at_cameras
from dp_kernels.onnx import loop
from dp_kernels.ops import OPS
from dp_kernels.reference.angles import cos_and_sin
from tests.kernels.calls import Call, example_call
from tests.kernels.helpers import BINS, GRID
from tests.onnx_limits import assert_is_portable

onnxruntime = pytest.importorskip("onnxruntime")
checker = pytest.importorskip("onnx.checker")

REFUSED = ["cast_rays", "rasterize_meshes", "rasterize_pillars", "trace_scenes", "trace_surfaces"]
QUICK = {"bev_collapse", "box_diou_3d", "group_norm", "nms_circle", "points_to_boxes"}
# These take long to export, and have tests of their own below.
APART = ["batched_nms_3d", "batched_nms_bev", "nms_bev", "oriented_box_iou"]
APART += ["batched_soft_nms_3d", "batched_soft_nms_bev", "soft_nms_bev"]


class Exported:
    """A function or a module, in ONNX Runtime. `axes` lists each input's dynamic axes."""

    def __init__(self, function, inputs, axes=None):
        self.module = Call(function).eval()
        shapes = axes and (tuple(dict.fromkeys(own, Dim.DYNAMIC) for own in axes),)
        program = torch.onnx.export(self.module, (*inputs,), dynamic_shapes=shapes, verbose=False)
        checker.check_model(proto := program.model_proto)
        self.nodes = list(program.model.graph.all_nodes())
        assert {node.domain for node in self.nodes} == {""} and not proto.functions
        assert_is_portable(proto)
        self.session = onnxruntime.InferenceSession(proto.SerializeToString())

    def check(self, *inputs, **tolerance):
        """Compares the results with the kernels', and returns them."""
        feed = {x.name: t.numpy() for x, t in zip(self.session.get_inputs(), inputs, strict=True)}
        results = [torch.from_numpy(array) for array in self.session.run(None, feed)]
        with torch.no_grad():
            assert_close(results, tree_leaves(self.module(*inputs)), **tolerance)
        return results


@pytest.mark.parametrize(
    "op",
    [
        pytest.param(op, marks=() if op in QUICK else pytest.mark.slow)
        for op in sorted(OPS.keys() - REFUSED - {*APART})
    ],
)
def test_each_op_exports_with_a_dynamic_first_axis(op):
    function, inputs = example_call(op, seed=0)
    size = len(inputs[0])
    model = Exported(function, inputs, [(0,) if len(x) == size else () for x in inputs])
    others = example_call(op, seed=1)[1]
    for rows in [1], [*range(size), 0]:
        model.check(*(x[rows] if len(x) == size else x for x in others))


@pytest.mark.parametrize("op", REFUSED)
def test_an_op_without_a_form_says_so(op):
    function, inputs = example_call(op, seed=0)
    with pytest.raises(torch.onnx.OnnxExporterError, match=f"{op}: cannot be exported to ONNX"):
        torch.onnx.export(Call(function).eval(), (*inputs,), verbose=False)


def test_torch_export_and_compile_still_see_the_registered_op():
    function, inputs = example_call("attention", seed=0)
    Exported(function, inputs)
    graphs = [torch.export.export(Call(function), (*inputs,))]
    torch.compile(function, backend=lambda x, _: graphs.append(x) or x, fullgraph=True)(*inputs)
    exported, compiled = ([node.target for node in x.graph.nodes] for x in graphs)
    assert torch.ops.dp_kernels.attention.default in {*exported} & {*compiled}


@pytest.mark.slow
def test_an_op_exports_from_a_branch_of_cond():
    def function(x):
        branches = lambda x: dp_kernels.attention(x, x, x).contiguous(), lambda x: x + 1
        return torch.cond(x.sum() > 0, *branches, (x,))

    function(x := Examples().constant(2, 3, 5, 4))  # The export must not reuse this call's graph.
    model = Exported(function, [x])
    for sign in (1, -1):
        model.check(sign * Examples(seed=1).constant(2, 3, 5, 4))


def rig(seed, batch, size):
    """Three cameras' maps of 4 features and 6 depths. The last camera stands within the grid."""
    make, eyes = Examples(seed=seed), [(7.5, -6.5, 5.3), (-3.1, 8.2, 2.9), (2.1, 1 + seed / 9, 1.3)]
    projection = torch.stack([look_at_cameras(size, eyes).roll(b, 0) for b in range(batch)])
    return make.constant(batch, 3, 10, *size), projection.float()


class Transforms(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lift = dp_kernels.FrustumToBEV(4, 5, GRID, BINS, bias=True, reduce="mean")
        self.pool = dp_kernels.BEVPool(GRID, [2, 5, 7, 9, 11, 13])

    def forward(self, maps, projection):
        features, depth = maps.split([4, 6], dim=2)
        return self.lift(features, depth, projection), self.pool(features, depth, projection)


@pytest.fixture(params=["Loop", "Scan"])
def loop_node(request, monkeypatch):
    """The operator that a loop becomes. The exporter of torch 2.10 can write only Scan."""
    if request.param == "Loop" and not loop.EXPORTS_WHILE_LOOP:
        pytest.skip("this torch cannot export a while_loop")
    monkeypatch.setattr(loop, "EXPORTS_WHILE_LOOP", request.param == "Loop")
    return request.param


def loops_in(model):
    return [node.op_type for node in model.nodes if node.op_type in ("Loop", "Scan")]


@pytest.mark.parametrize(
    "loop_node", ["Loop", pytest.param("Scan", marks=pytest.mark.slow)], indirect=True
)
def test_the_view_transforms_take_any_batch_and_image_size(loop_node):
    model = Exported(Transforms(), rig(0, 2, (5, 8)), [(0, 3, 4), (0,)])
    assert loops_in(model) == [loop_node]
    for batch, size in (1, (9, 6)), (3, (1, 13)):
        assert all(result.std() > 0.01 for result in model.check(*rig(1, batch, size)))
    maps, projection = rig(2, 2, (5, 8))
    projection[0, 0], projection[0, 1, 0, 0], projection[1, 1, 2, 3] = 0, math.nan, math.inf
    model.check(maps, projection)

    # What is not finite, in a feature or a depth on any border, reaches only those that read it.
    for channel, row, column in product((0, 4, 9), (0, 2, 4), (0, 3, 7)):
        maps, projection = rig(2, 2, (5, 8))
        maps[:, :, channel, row, column] = math.nan
        model.check(maps, projection, equal_nan=True)


@pytest.mark.slow
def test_the_lift_of_one_image_takes_any_size_from_a_backbone():
    torch.manual_seed(0)
    backbone = torch.nn.Conv2d(10, 10, 3, stride=2, padding=1).requires_grad_(False)
    weight = torch.randn(5, 12)

    def function(maps, projection):
        features, depth = backbone(maps[:, 0]).split([4, 6], dim=1)
        camera = dp_kernels.feature_projection(projection[:, 0], stride=2)
        return dp_kernels.frustum_to_bev(features, depth, camera, GRID, BINS, weight)

    model = Exported(function, rig(0, 1, (10, 16)), [(3, 4), ()])
    assert model.check(*rig(1, 1, (13, 9)))[0].std() > 0.01


@pytest.mark.slow
def test_the_lift_with_every_kind_of_bins_in_float64():
    kinds = [
        DepthBins(2.1, 12.3, 6, x, y) for x in ("lid", "uniform", "sid") for y in (True, False)
    ]

    def function(maps, projection):
        features, depth = maps.split([4, 6], dim=2)
        lifts = [dp_kernels.frustum_to_voxel(features, depth, projection, GRID, x) for x in kinds]
        return *lifts, dp_kernels.frustum_to_voxel(features, None, projection, GRID, None)

    first, second = ([t.double() for t in rig(seed, 2, (5, 8))] for seed in (0, 1))
    results = Exported(function, first).check(*second, rtol=0, atol=1e-12)
    assert all(result.count_nonzero() > 500 for result in results)


def test_cells_on_a_face_and_cells_beyond_the_grid():
    grid = dp_kernels.VoxelGrid((-0.3, -0.3, 0), (0.9, 0.9, 3), (12, 12, 3))

    def function(projection, features, depth, shift):
        cells = dp_kernels.frustum_cells(projection, torch.tensor([0.5, 1, 2, 3]), (9, 9), grid)
        return cells, dp_kernels.bev_pool(features, depth, cells + shift, grid)

    def inputs(seed, focal):
        camera = torch.tensor([[[[focal, 0, 2, 0], [0, focal, 2, 0], [0, 0, 1, 0]]]])
        make = Examples(seed=seed)
        images = make.constant(1, 1, 2, 9, 9), make.constant(1, 1, 4, 9, 9)
        return camera, *images, make.integers(600, 1, 1, 4, 9, 9) - 300

    cells, _ = Exported(function, inputs(0, 7.0)).check(*inputs(1, 10.0))
    assert len(cells.unique()) > 100


@pytest.mark.slow
def test_attention_with_masks_that_leave_a_query_without_keys():
    def function(q, k, visible, terms):
        return [dp_kernels.attention(q, k, k, mask=mask) for mask in (visible, terms)]

    def inputs(keys):
        make = Examples(seed=keys)
        visible = make.constant(3, keys) > 0.3
        visible[1] = False
        terms = make.constant(2, 3, keys).masked_fill(~visible, -math.inf)
        return make.constant(1, 2, 3, 4), make.constant(1, 2, keys, 4), visible, terms

    Exported(function, inputs(5), [(), (2,), (1,), (2,)]).check(*inputs(9))


@pytest.mark.slow
def test_attention_keeps_its_dropout():
    q = torch.zeros(1, 1, 64, 64)
    v = torch.eye(64)[None, None]
    model = Exported(lambda q, v: dp_kernels.attention(q, q, v, dropout=0.25), (q, v))
    feed = {x.name: t.numpy() for x, t in zip(model.session.get_inputs(), (q, v), strict=True)}
    (weights,) = model.session.run(None, feed)
    assert 0.2 < (weights == 0).mean() < 0.3 and weights.max() == pytest.approx(1 / 48)


def test_attention_takes_any_size_and_ignores_what_lies_past_the_keys():
    def function(qkv, q, k, lengths):
        windows = dp_kernels.window_attention(qkv, 2, 4)
        return windows, dp_kernels.attention(q, k, k, scale=-0.7, key_lengths=lengths)

    def inputs(size, keys, lengths):
        make, batch = Examples(seed=keys), len(lengths)
        q, k = (make.constant(batch, 2, count, 4).double() for count in (3, keys))
        lengths = torch.tensor(lengths, dtype=torch.int32)
        k.masked_fill_((torch.arange(keys) >= lengths[:, None])[:, None, :, None], math.nan)
        return 3 * make.constant(batch, 24, *size), q, k, lengths

    model = Exported(function, inputs((6, 9), 5, [5, 2]), [(0, 2, 3), (0,), (0, 2), (0,)])
    for size in (8, 12), (3, 2), (13, 5), (1, 7):
        model.check(*inputs(size, 7, [0, 99, 3]))


@pytest.mark.slow
def test_deformable_convolution_takes_any_image_size_and_any_offset():
    def function(image, offset, weight):
        return dp_kernels.deform_conv2d(image, offset, weight, None, (2, 1), 1, (1, 2))

    def inputs(height, width):
        offset = 3 * torch.randn(2, 24, (height + 2) // 2, width - 2)
        offset[0, :3, 0, 0] = torch.tensor([math.nan, math.inf, -1e30])
        return torch.randn(2, 6, height, width), offset, torch.randn(9, 2, 2, 3)

    model = Exported(function, inputs(6, 9), [(2, 3), (2, 3), ()])
    model.check(*inputs(11, 6), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("as_tensor", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_deformable_layer_takes_any_map_size(as_tensor):
    class Layer(dp_kernels.DeformableAttention):
        def forward(self, query, reference, fine, coarse, table):
            value = torch.cat([fine.flatten(1, 2), coarse.flatten(1, 2)], dim=1)
            shapes = table if as_tensor else [fine.shape[1:3], coarse.shape[1:3]]
            return super().forward(query, reference, value, shapes), table + 1

    def inputs(queries, *sizes):
        make = Examples(seed=queries)
        maps = [make.constant(2, *size, 8) for size in sizes]
        reference = make.constant(2, queries, 2, 2)
        return make.constant(2, queries, 8), reference, *maps, torch.tensor(sizes)

    torch.manual_seed(0)
    axes = [(1,), (1,), (1, 2), (1, 2), ()]
    model = Exported(Layer(8, 2, 2, 3), inputs(5, (6, 9), (3, 4)), axes)
    model.check(*inputs(7, (11, 5), (4, 2)))
    query, reference, fine, *rest = inputs(7, (11, 5), (4, 2))
    fine[:, 0, 0] = math.nan
    model.check(query, 3 * reference - 1, fine, *rest, equal_nan=True)


def test_group_norm_of_half_precision_with_single_precision_parameters():
    def function(x, bias, shift):
        return dp_kernels.group_norm_silu(x, 2, None, bias, shift=shift, eps=0.1)

    def inputs(batch, length):
        make = Examples(seed=length)
        return make.constant(batch, 6, length).half(), make.constant(6), make.constant(batch, 6)

    Exported(function, inputs(2, 5), [(0, 2), (), (0,)]).check(*inputs(3, 40))


def scene(seed, batch, count):
    """Boxes of which every third is padding, with tied scores and three labels."""
    make = Examples(seed=seed)
    boxes = make.boxes(batch, count) * torch.tensor([3, 3, 1, 1, 1, 1, 1])
    boxes[:, 2::3] = 0
    return boxes, make.integers(9, batch, count) / 8, make.integers(3, batch, count)


def unusual_scene():
    boxes, scores, labels = scene(3, 2, 60)
    boxes[:, 0, 0], boxes[:, 1, 2], boxes[:, 3, 3], boxes[:, 4, 5] = math.nan, math.inf, -1, 0
    boxes[:, 6, 6], boxes[:, 30:40] = math.inf, boxes[:, 40:50]
    scores[:, 9::7], scores[:, 7::11], scores[:, 10::13] = math.nan, math.inf, -math.inf
    return boxes, scores, labels


@pytest.mark.slow
def test_overlaps_and_points_take_any_count_and_empty_boxes():
    def function(a, b):
        points = a[..., :3]
        located = dp_kernels.points_to_boxes(points, b), dp_kernels.points_in_boxes(points, b)
        return dp_kernels.box_iou_bev(a, b), *located

    model = Exported(function, [scene(0, 2, 5)[0], scene(1, 2, 4)[0]], [(0, 1), (0, 1)])
    a, b = unusual_scene()[0], scene(2, 2, 70)[0]
    overlaps, *_ = model.check(a, b)
    assert_close(overlaps > 0, dp_kernels.box_iou_bev(a, b) > 0)
    model.check(a, a)
    model.check(a[:, :0], b)
    model.check(a, b[:, :0])


def scaled(boxes, scale):
    return torch.cat([boxes[..., :6] * scale, boxes[..., 6:]], dim=-1)


@pytest.mark.slow
@pytest.mark.parametrize("op", ["box_iou_3d", "box_intersection_bev", "oriented_box_iou"])
def test_overlaps_of_any_scale_and_of_very_different_sizes(op):
    def function(a, b):
        given = map(dp_kernels.convert.to_oriented, (a, b)) if "oriented" in op else (a, b)
        return getattr(dp_kernels, op)(*given)

    a, b = scene(1, 2, 40)[0], scene(2, 2, 30)[0]
    model = Exported(function, [a, b])
    pairs = [(scaled(a, scale), scaled(b, scale)) for scale in (1e-15, 1e15)]
    specks = torch.cat([a[..., :3], a[..., 3:6] * 1e-7, a[..., 6:]], dim=-1)
    for pair in *pairs, (specks, b), (a, specks[:, :30]):
        assert model.check(*pair, rtol=1e-3, atol=0)[0].count_nonzero() > 3


def test_the_cosine_that_is_made_of_sines():
    angles = torch.cat([torch.arange(-64, 65) / 16, torch.tensor([1e-9, 1e9, 3e38])]).double()
    angles = math.pi * angles
    Exported(cos_and_sin, [angles]).check(angles, rtol=0, atol=1e-15)


@pytest.mark.slow
def test_oriented_overlaps_take_any_count_and_empty_boxes():
    def turned(boxes):
        return dp_kernels.convert.to_oriented(boxes) + 0.3 * (torch.arange(10) == 7)

    inputs = [turned(scene(0, 2, count)[0]) for count in (5, 4)]
    model = Exported(dp_kernels.oriented_box_iou, inputs, [(1,), (1,)])
    a, b = turned(unusual_scene()[0]), turned(scene(2, 2, 30)[0])
    assert_close(model.check(a, b)[0] > 0, dp_kernels.oriented_box_iou(a, b) > 0)
    model.check(a[:, :0], b)


def check_nms(function):
    model = Exported(function, scene(0, 2, 20), [(0, 1)] * 3)
    assert len(model.nodes) < 1000
    for batch, count in (3, 200), (1, 30), (2, 1), (2, 0):
        model.check(*scene(1, batch, count))
    boxes, scores, labels = unusual_scene()
    model.check(boxes, scores, labels)
    model.check(torch.zeros_like(boxes), scores, labels)
    boxes, scores, labels = scene(5, 2, 60)
    for scale in 1e-25, 1e25, 10.0 ** torch.randint(-6, 7, (2, 60, 1)):
        model.check(scaled(boxes, scale), scores, labels)
    return model


def test_nms_of_boxes_with_padding_ties_and_a_threshold_for_each_label():
    def function(boxes, scores, labels):
        return dp_kernels.batched_nms_bev(boxes, scores, [0, 0.2, 1], 150, labels=labels)

    model = check_nms(function)
    assert 100 < model.check(*scene(4, 1, 160))[1] < 150

    boxes, scores, labels = scene(1, 2, 9)
    labels[0, 4] = 3
    feed = zip(model.session.get_inputs(), (boxes, scores, labels), strict=True)
    _, counts = model.session.run(None, {x.name: t.numpy() for x, t in feed})
    assert counts[0] == -1 and counts[1] > 0


@pytest.mark.slow
def test_nms_in_3d_stops_at_max_keep():
    def function(boxes, scores, labels):
        return dp_kernels.batched_nms_3d(boxes, scores, 0.01, 7, labels=labels)

    check_nms(function)


@pytest.mark.slow
def test_soft_nms_with_padding_and_ties(loop_node):
    def function(boxes, scores, labels):
        rule = {"method": "gaussian", "min_score": 0.2, "labels": labels}
        return dp_kernels.batched_soft_nms_bev(boxes, scores, 0.05, 12, **rule)

    assert loops_in(check_nms(function)) == [loop_node]


@pytest.mark.slow
def test_nms_of_the_boxes_that_pass_a_score_threshold():
    def function(boxes, scores):
        passes = scores > 0.5
        return dp_kernels.nms_bev(boxes[passes], scores[passes], 0.1)

    model = Exported(function, [x[0] for x in scene(0, 1, 90)[:2]])
    boxes, scores, _ = (x[0] for x in scene(1, 1, 90))
    assert 10 < len(model.check(boxes, scores)[0]) < (scores > 0.5).sum()
    assert len(model.check(boxes, scores / 2)[0]) == 0


@pytest.mark.parametrize("loop_node", ["Scan"], indirect=True)
def test_nms_of_thousands_without_a_while_loop_or_a_long_sort(loop_node):
    def function(boxes, scores):
        return dp_kernels.batched_nms_circle(boxes[..., :2], scores, 3, 99)

    model = Exported(function, scene(0, 2, 4000)[:2])
    assert loops_in(model) == [loop_node]
    assert 1 < model.check(*scene(1, 2, 4000)[:2])[1].max() < 99


def test_an_earlier_export_does_not_fix_a_dynamic_size():
    def function(boxes, scores):
        return dp_kernels.batched_nms_circle(boxes[..., :2], scores, 1, 9)

    Exported(function, scene(0, 2, 20)[:2])
    Exported(function, scene(0, 2, 20)[:2], [(0, 1)] * 2).check(*scene(1, 3, 31)[:2])


def test_nms_of_centers_at_exactly_the_limit():
    def function(boxes, scores, labels):
        centers, windows = boxes[..., :2].round(), [(1, 2), (2, 1), (0, 0)]
        return [
            *dp_kernels.batched_nms_center(centers, scores, windows, 40, labels=labels),
            *dp_kernels.batched_nms_circle(centers, scores, 2, 40),
            *dp_kernels.batched_nms_circle(centers, scores, 2, 0),
        ]

    check_nms(function)

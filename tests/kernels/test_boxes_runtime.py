"""The box ops among other machinery: huge outputs, streams, graphs, threads and export."""

import pytest
import torch
from torch.testing import assert_close

import dp_kernels
from dp_kernels import box_iou_bev, reference
from tests.kernels.calls import Call, example
from tests.kernels.helpers import random_boxes, require_memory, with_gradients
from tests.marks import slow_on_cpu

OPS = [op for op in dp_kernels.backends() if "box" in op or "nms" in op]


def constants(op, device, seed=0):
    arguments = example(op, device, seed).items()
    return {name: x.detach() if isinstance(x, torch.Tensor) else x for name, x in arguments}


@slow_on_cpu
@pytest.mark.xdist_group("gigabytes")
def test_more_than_two_to_the_31_pairs(device):
    require_memory(device, 14)
    a, b = (random_boxes(n, spread=60).float().to(device) for n in (2**15 + 9, 2**16))
    b[-9:] = a[-9:]
    iou = box_iou_bev(a, b)
    assert iou.numel() > 2**31 and (iou[-9:, -9:].diagonal() == 1).all()
    assert torch.equal(iou[:9], box_iou_bev(a[:9], b))
    assert torch.equal(iou[-9:], box_iou_bev(a[-9:], b))


def test_more_samples_than_a_grid_has_blocks(device):
    boxes = random_boxes(2**20 + 5, 2).float().to(device)
    iou = box_iou_bev(boxes[:, :1], boxes[:, 1:], aligned=True)
    assert_close(box_iou_bev(boxes[:, :1], boxes[:, 1:])[..., 0], iou, rtol=0, atol=2e-6)
    _, counts = dp_kernels.batched_nms_bev(boxes, boxes[..., 0], 0.1, 2)
    exact = box_iou_bev(boxes[:, :1].cpu(), boxes[:, 1:].cpu(), aligned=True)
    assert torch.equal(counts.cpu(), 2 - (exact[:, 0] > 0.1).long())


def test_gradients_repeat_exactly_with_any_number_of_threads(device):
    inputs, threads = [random_boxes(300), random_boxes(700)], torch.get_num_threads()
    want = with_gradients(dp_kernels.box_iou_3d, inputs, torch.float64, device)
    torch.set_num_threads(threads + 1)
    try:
        got = with_gradients(dp_kernels.box_iou_3d, inputs, torch.float64, device)
    finally:
        torch.set_num_threads(threads)
    assert_close(got, want, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("op", [op for op in OPS if not op.startswith(("nms", "soft_nms"))])
def test_a_cuda_graph_replays_on_new_inputs(op):
    function, arguments, fresh = (
        getattr(dp_kernels, op),
        *(constants(op, "cuda", seed) for seed in (0, 1)),
    )
    function(**arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(**arguments)
    for name, value in fresh.items():
        if isinstance(value, torch.Tensor):
            arguments[name].copy_(value)
    graph.replay()
    assert_close(result, function(**fresh), rtol=0, atol=0)


@pytest.mark.gpu
def test_a_cuda_graph_replays_nms_of_several_chunks():
    boxes, scores = random_boxes(2, 5000, spread=9).float().cuda(), torch.rand(2, 5000).cuda()
    dp_kernels.batched_nms_3d(boxes, scores, 0.1, 5000)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = dp_kernels.batched_nms_3d(boxes, scores, 0.1, 5000)
    for _ in range(2):
        scores.uniform_()
        graph.replay()
        want = dp_kernels.batched_nms_3d(boxes.cpu(), scores.cpu(), 0.1, 5000)
        assert_close(result, want, check_device=False)


@pytest.mark.gpu
@pytest.mark.parametrize("op", OPS)
def test_runs_on_the_current_stream(op):
    function, arguments = getattr(dp_kernels, op), constants(op, "cuda")
    want, name = (
        function(**arguments),
        next(name for name in arguments if name in ("a", "boxes", "centers")),
    )
    late = torch.zeros_like(arguments[name])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)  # a kernel on another stream would find zeros
        got = function(**arguments | {name: late.copy_(arguments[name])})
    torch.cuda.synchronize()
    assert_close(got, want, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("op", OPS)
def test_runs_on_the_inputs_gpu(op):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    function, arguments = getattr(dp_kernels, op), constants(op, "cpu")
    moved = {k: x.to("cuda:1") for k, x in arguments.items() if isinstance(x, torch.Tensor)}
    assert_close(function(**arguments | moved), function(**arguments), check_device=False)


def test_the_reference_overlaps_export_to_onnx():
    pytest.importorskip("onnxscript")
    pytest.importorskip("onnxruntime")
    names = ["box_iou_bev", "box_iou_3d", "box_giou_3d", "box_diou_3d"]
    module = Call(lambda a, b: [getattr(reference, name)(a, b) for name in names]).eval()
    program = torch.onnx.export(module, tuple(random_boxes(2, 9).float()), verbose=False)
    a, b = random_boxes(2, 9).float()
    assert_close(list(program(a, b)), [getattr(dp_kernels, name)(a, b) for name in names])

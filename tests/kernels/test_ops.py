"""What every op owes: valid registration, compilation, autocast, and clear errors."""

import inspect
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import dp_kernels
from dp_kernels import DepthBins, VoxelGrid
from dp_kernels._core.native import CUDA, TRITON, compiled_op
from dp_kernels.dispatch import KERNELS, CudaKernel
from dp_kernels.ops import OPS
from tests.kernels.calls import Call, example, example_call, first, registered_calls

CALLS = {op: example(op) for op in OPS}
DIFFERENTIABLE = [
    op for op in OPS if any(getattr(x, "requires_grad", False) for x in CALLS[op].values())
]
TENSORS = [
    (op, name)
    for op, arguments in CALLS.items()
    for name, value in arguments.items()
    if isinstance(value, torch.Tensor)
]


def test_every_op_is_public_and_every_kernel_serves_one():
    assert {*OPS} == {*dp_kernels.reference.__all__} == {*dp_kernels.backends()}
    assert all(getattr(dp_kernels, name) is op.function for name, op in OPS.items())
    assert {*OPS} <= {*dp_kernels.__all__}
    used = {call for op in OPS for call, _ in registered_calls(OPS[op].function, example(op))}
    assert used == {kernel.registered for kernel in KERNELS.values()}


@pytest.mark.parametrize("op", OPS)
def test_opcheck(op, device):
    (forward, arguments), *backward = registered_calls(getattr(dp_kernels, op), example(op, device))
    assert bool(backward) == (op in DIFFERENTIABLE)
    torch.library.opcheck(forward, arguments)
    for registered, arguments in backward:
        detached = [x.detach() if isinstance(x, torch.Tensor) else x for x in arguments]
        torch.library.opcheck(registered, detached)


@pytest.mark.parametrize("op", OPS)
def test_compiles_to_one_graph(op, device):
    torch.compiler.reset()
    function, arguments = getattr(dp_kernels, op), example(op, device)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_close(compiled(**arguments), function(**arguments))


@pytest.mark.parametrize("op", OPS)
def test_torch_export_keeps_the_op(op):
    function, arguments = getattr(dp_kernels, op), example(op)
    tensors = {name: x.detach() for name, x in arguments.items() if isinstance(x, torch.Tensor)}
    module = Call(lambda given: tree_leaves(function(**arguments | given)))
    program = torch.export.export(module, (tensors,))
    assert any(node.target is OPS[op].kernel.registered for node in program.graph.nodes)
    assert_close(program.module()(tensors), module(tensors))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit.trace")
@pytest.mark.parametrize("op", OPS)
def test_a_jit_trace_serves_other_values(op):
    (function, inputs), others = example_call(op, seed=0), example_call(op, seed=1)[1]
    traced = torch.jit.trace(lambda *given: tuple(function(*given)), inputs, check_trace=False)
    assert_close(traced(*others), function(*others), rtol=0, atol=0)


@pytest.mark.parametrize("op", [op for op in OPS if not op.startswith(("nms_", "soft_nms_"))])
def test_vmap_over_no_items(op):
    function, inputs = example_call(op, seed=0)
    got = torch.vmap(function)(*(x[None][:0] for x in inputs))
    assert_close(got, [result[None][:0] for result in function(*inputs)])


@pytest.mark.parametrize("op", OPS)
def test_autocast_lowers_products_and_leaves_geometry(op, device):
    function, arguments = getattr(dp_kernels, op), example(op, device)
    with torch.autocast(device, torch.bfloat16):
        low = first(function(**arguments))
    full = first(function(**arguments))
    if OPS[op].autocasts:
        assert low.dtype == torch.bfloat16
        assert_close(low.float(), full, rtol=0.02, atol=0.01)
    else:
        assert torch.equal(low, full)


def of_first_leaf(op, device="cpu", ops=dp_kernels):
    """The op's first result as a function of its first differentiable tensor, and that tensor."""
    arguments = example(op, device)
    name = next(k for k, v in arguments.items() if getattr(v, "requires_grad", False))
    return lambda x: first(getattr(ops, op)(**arguments | {name: x})), arguments[name].detach()


@pytest.mark.parametrize("op", DIFFERENTIABLE)
def test_torch_func_gives_the_references_derivatives(op, device):
    def derivatives(ops):
        function, x = of_first_leaf(op, device, ops)
        gradient = torch.func.grad(lambda x: function(x).square().sum())
        return {
            "grad": gradient(x),
            "jacrev": torch.func.jacrev(lambda x: function(x).flatten()[3:40:9])(x),
            "per sample": torch.vmap(gradient)(torch.stack([x, x * 1.1])),
            "vjp, called later": torch.func.vjp(function, x)[1](function(x).detach()),
        }

    assert_close(derivatives(dp_kernels), derivatives(dp_kernels.reference), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("op", DIFFERENTIABLE)
def test_batched_gradients_as_a_vectorized_jacobian_asks_for_them(op, device):
    arguments = example(op, device)
    leaves = [x for x in arguments.values() if getattr(x, "requires_grad", False)]
    result = first(getattr(dp_kernels, op)(**arguments))
    grads = torch.rand(2, *result.shape, device=device)
    rows = [torch.autograd.grad(result, leaves, grad, retain_graph=True) for grad in grads]
    got = torch.autograd.grad(result, leaves, grads, is_grads_batched=True)
    assert_close(got, [torch.stack(parts) for parts in zip(*rows, strict=True)])


@pytest.mark.parametrize("op", DIFFERENTIABLE)
def test_torch_func_refuses_a_second_derivative(op):
    function, x = of_first_leaf(op)
    gradient = torch.func.grad(lambda x: function(x).square().sum())
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.func.grad(lambda x: gradient(x).sum())(x)


@pytest.mark.parametrize("op", DIFFERENTIABLE)
def test_other_derivatives_are_errors_and_never_silent_zeros(op):
    arguments = example(op)
    name, leaf = next((k, v) for k, v in arguments.items() if getattr(v, "requires_grad", False))

    def function(x):
        return first(getattr(dp_kernels, op)(**arguments | {name: x}))

    # The rasteriser is linear, so only a curved loss gives it a second derivative.
    loss = function(leaf).square().sum() if op == "rasterize_pillars" else function(leaf).sum()
    (grad,) = torch.autograd.grad(loss, leaf, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        (grad.square().sum() + leaf.sum()).backward()
    with pytest.raises(ValueError, match=f"no forward-mode derivative for {name}"):
        torch.func.jvp(function, (leaf,), (torch.ones_like(leaf),))


@pytest.mark.parametrize("op", OPS)
def test_inputs_stay_as_they_were_and_any_strides_will_do(op, device):
    function, arguments = getattr(dp_kernels, op), example(op, device)
    tensors = {name: arguments[name].detach() for of, name in TENSORS if of == op}
    strided = {name: torch.stack([t, t], dim=-1)[..., 1] for name, t in tensors.items()}
    copies = {name: t.clone() for name, t in tensors.items()}
    assert_close(function(**arguments | strided), function(**arguments))
    assert_close(tensors, copies, rtol=0, atol=0)


@pytest.mark.parametrize("op", OPS)
def test_the_reference_has_the_same_signature(op):
    ours, plain = (
        inspect.signature(getattr(ops, op)) for ops in (dp_kernels, dp_kernels.reference)
    )
    assert ours == plain


@pytest.mark.parametrize(
    ("spoil", "error", "says"),
    [
        (lambda t: t[..., None] if t.dim() < 3 else t.flatten(), ValueError, "must have shape"),
        (lambda t: t.to(torch.complex64), TypeError, "got torch.complex64"),
        (lambda t: t.to("meta"), ValueError, "meta"),
        (lambda t: t.detach().numpy(), TypeError, "must be a tensor, got ndarray"),
    ],
    ids=["shape", "dtype", "device", "type"],
)
@pytest.mark.parametrize(("op", "name"), TENSORS)
def test_a_wrong_tensor_is_named(op, name, spoil, error, says):
    if says == "meta" and sum(of == op for of, _ in TENSORS) == 1:
        pytest.skip("its one tensor cannot be on another device than the rest")
    arguments = example(op)
    with pytest.raises(error, match=rf"^{op}: .*\b{name}\b") as raised:
        getattr(dp_kernels, op)(**arguments | {name: spoil(arguments[name])})
    assert says in str(raised.value)


@pytest.mark.parametrize(
    ("op", "change", "says"),
    [
        (
            "frustum_to_voxel",
            {"depth": torch.rand(2, 7, 5, 8)},
            r"bins.count=6.*got \[2, 7, 5, 8\]",
        ),
        ("frustum_to_voxel", {"depth": torch.rand(2, 6, 5, 8).double()}, "must have one dtype"),
        ("frustum_to_voxel", {"grid": (1, 2, 3)}, "must be a VoxelGrid"),
        ("frustum_to_voxel", {"grid": VoxelGrid((0, 0, 0), (1, 1, 1), (2**16, 2**15, 1))}, "2³⁰"),
        ("frustum_to_bev", {"weight": torch.rand(5, 4)}, "C·Z=12"),
        ("frustum_to_bev", {"projection": torch.rand(2, 3, 4).requires_grad_()}, "no gradient"),
        ("rasterize_pillars", {"boxes": torch.rand(2, 5, 7).requires_grad_()}, "no gradient"),
        ("rasterize_pillars", {"size": 8}, r"\(height, width\)"),
        ("attention", {"v": torch.rand(2, 3, 8, 16)}, "M=9"),
        ("attention", {"scale": float("nan")}, "must be finite"),
        ("attention", {"scale": torch.ones((), requires_grad=True)}, "no gradient"),
        ("window_attention", {"heads": 5}, "96 channels"),
        ("window_attention", {"window": 0}, "at least 1"),
        ("window_attention", {"window": (4, 4)}, "must be an integer"),
        ("group_norm_silu", {"groups": 4}, "divide the 6 channels"),
        ("group_norm_silu", {"eps": -1}, "at least 0"),
        ("group_norm_silu", {"scale": torch.rand(6)}, r"\[B=2, C=6\]"),
        ("group_norm", {"x": torch.rand(6)}, r"got \[6\]"),
        ("box_iou_3d", {"a": torch.rand(2, 5, 9)}, r"got \[2, 5, 9\]"),
        ("box_iou_3d", {"a": torch.rand(3, 5, 7)}, "must broadcast"),
        ("box_iou_3d", {"aligned": True}, "N=5"),
        ("batched_nms_3d", {"iou_threshold": 50}, r"in \[0, 1\]"),
        ("batched_nms_3d", {"max_keep": -1}, "at least 0"),
        ("batched_nms_bev", {"max_keep": None}, "must be an integer"),
        ("box_giou_3d", {"b": torch.rand(2, 6, 7)}, "N=5"),
        ("nms_bev", {"boxes": torch.rand(300, 9)}, r"got \[300, 9\]"),
        ("nms_bev", {"iou_threshold": float("nan")}, r"in \[0, 1\]"),
        ("nms_3d", {"iou_threshold": "0.5"}, "must be a number"),
        ("nms_3d", {"scores": torch.rand(299)}, "N=300"),
        ("nms_center", {"window": 2.0}, "two numbers"),
        ("nms_center", {"window": (2.0, -1)}, "not be negative"),
    ],
)
def test_arguments_that_disagree(op, change, says):
    with pytest.raises((TypeError, ValueError), match=says):
        getattr(dp_kernels, op)(**example(op) | change)


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        (VoxelGrid, [(0, 0, 0), (1, 0, 1), (2, 2, 2)]),
        (VoxelGrid, [(0, 0, 0), (1, 1, 1), (2, 0, 2)]),
        (VoxelGrid, [(0, 0), (1, 1), (2, 2)]),
        (DepthBins, [5, 5, 8]),
        (DepthBins, [1, 5, 0]),
        (DepthBins, [1, 5, 8, "log"]),
    ],
)
def test_invalid_grids_and_bins(kind, fields):
    with pytest.raises(ValueError, match=kind.__name__):
        kind(*fields)


@pytest.mark.parametrize("array", [np.array, torch.tensor])
def test_grids_and_bins_hold_the_numbers_of_arrays_as_pythons_own(array):
    fields = (0.5, 0.0, 0.0), (1.0, 2.0, 3.0), (4, 4, 1)
    assert repr(VoxelGrid(*map(array, fields))) == repr(VoxelGrid(*fields))
    assert repr(DepthBins(*array([1, 5, 8]))) == repr(DepthBins(1, 5, 8))


def test_a_gpu_without_a_kernel_is_an_error(monkeypatch):
    gpu = torch.device("cuda")
    with pytest.raises(RuntimeError, match=r"nvcc.*pip install"):
        CUDA._replace(is_installed=False).require("box_iou_3d", gpu)
    volta = SimpleNamespace(name="V100", major=7, minor=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: volta)
    for backend, least in (CUDA, "7.5"), (TRITON, "8.0"):
        with pytest.raises(RuntimeError, match=rf"{least} or newer, but V100 has 7\.0"):
            backend._replace(is_installed=True).require("op", gpu)


def test_a_library_from_other_sources_is_refused():
    def _aligned_iou(a, b, measure, added):
        pass

    with pytest.raises(ImportError, match=r"without a_new_op.*pip install"):
        compiled_op("a_new_op")
    with pytest.raises(ImportError, match=r"another aligned_iou.*pip install"):
        CudaKernel(_aligned_iou)


def test_dp_kernels_imports_alone():
    script = "import sys, torch; a = {*sys.modules}; import dp_kernels\n"
    script += "from dp_kernels.compat import bev, mmcv, mmdet3d, pcdet, pytorch3d\n"
    script += "print(*{*sys.modules} - a)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    extras = {
        "diffpillars",
        "triton",
        "einops",
        "timm",
        "torchvision",
        "scipy",
        "matplotlib",
        "PIL",
        "numba",
    }
    assert "dp_kernels" in loaded and not extras & set(loaded)

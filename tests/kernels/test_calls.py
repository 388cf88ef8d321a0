"""The eager path remembers checks and launches by layout, and must tell apart calls that differ."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import dp_kernels
from dp_kernels import reference
from dp_kernels._core import layouts
from dp_kernels.checks import Arguments
from dp_kernels.ops import OPS
from tests.kernels.calls import example, first
from tests.kernels.test_ops import DIFFERENTIABLE, of_first_leaf


@pytest.mark.parametrize("op", OPS)
def test_a_repeated_call_is_not_checked_again_and_follows_its_values(op, device, monkeypatch):
    function = getattr(dp_kernels, op)
    want = function(**example(op, device, seed=1))
    layouts.clear_layout_caches()
    function(**example(op, device))
    monkeypatch.setattr(Arguments, "tensor", None)
    assert_close(function(**example(op, device, seed=1)), want)


@pytest.mark.parametrize("op", DIFFERENTIABLE)
def test_a_call_in_inference_mode_costs_later_calls_no_gradient(op, device):
    function, arguments = getattr(dp_kernels, op), example(op, device)
    with torch.inference_mode(), torch.enable_grad(), torch.autocast(device, torch.bfloat16):
        function(**arguments)
    with torch.autocast(device, torch.bfloat16):
        assert first(function(**arguments)).requires_grad


def test_a_threshold_may_be_a_tensor_that_requires_a_gradient():
    arguments = example("nms_3d", "cpu")
    threshold = torch.tensor(arguments["iou_threshold"], requires_grad=True)
    kept = dp_kernels.nms_3d(**arguments | {"iou_threshold": threshold})
    assert torch.equal(kept, dp_kernels.nms_3d(**arguments))


def test_the_mode_of_a_call_is_part_of_its_layout():
    q = torch.randn(1, 2, 5, 16, requires_grad=True)
    for _ in range(2):
        assert dp_kernels.attention(q, q, q).requires_grad
        assert not dp_kernels.attention(*[q.detach()] * 3).requires_grad
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                assert not dp_kernels.attention(q, q, q).requires_grad
        for dtype in (torch.bfloat16, torch.float16):
            with torch.autocast("cpu", dtype):
                assert dp_kernels.attention(q, q, q).dtype == dtype
        assert dp_kernels.attention(q, q, q).dtype == torch.float32


def test_a_mistake_is_refused_after_a_call_that_it_resembles():
    arguments = example("rasterize_pillars")
    dp_kernels.rasterize_pillars(**arguments)
    with pytest.raises(TypeError, match="height must be an integer"):
        dp_kernels.rasterize_pillars(**arguments | {"size": (5.0, 8)})
    arguments["boxes"].requires_grad_()
    with torch.no_grad():
        dp_kernels.rasterize_pillars(**arguments)
    with pytest.raises(ValueError, match="no gradient for boxes"):
        dp_kernels.rasterize_pillars(**arguments)


def test_tensors_whose_memory_is_not_their_values(backend):
    values = torch.randn(2, 8, 5, dtype=torch.complex64, device=backend)
    for x in (values.imag, values.conj().imag):  # the second is negated only as it is read
        assert_close(
            dp_kernels.group_norm(x, 2, None, None), reference.group_norm(x, 2, None, None)
        )
    x = values.real.clone().requires_grad_()
    dp_kernels.group_norm(x, 2, None, None).sgn().sum().backward()  # its gradient has no memory
    assert not x.grad.any()


def test_numpy_integers_serve_as_sizes(backend):
    qkv = torch.randn(1, 48, 5, 6, device=backend)
    got = dp_kernels.window_attention(qkv, np.int64(1), np.int32(4))
    assert_close(got, reference.window_attention(qkv, 1, 4))
    got = dp_kernels.group_norm(qkv, np.int64(4), None, None, eps=np.float32(0.25))
    assert_close(got, reference.group_norm(qkv, 4, None, None, eps=0.25))


@pytest.mark.parametrize("op", DIFFERENTIABLE)
def test_gradients_and_saved_tensors_may_change_their_strides_between_calls(op, backend):
    function, x = of_first_leaf(op, backend)
    x.requires_grad_()
    upstream = torch.randn_like(function(x))
    (want,) = torch.autograd.grad(function(x), x, upstream)

    def spaced(t):
        return torch.stack([t, t], dim=-1)[..., 1]

    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach(), spaced):
        out = function(x)
    assert_close(torch.autograd.grad(out, x, spaced(upstream))[0], want)


@pytest.mark.parametrize("op", [op for op in DIFFERENTIABLE if "attention" not in op])
def test_a_result_may_be_modified_in_place(op, backend):
    function, x = of_first_leaf(op, backend)
    x.requires_grad_()
    (want,) = torch.autograd.grad(function(x).relu().sum(), x)
    assert_close(torch.autograd.grad(function(x).relu_().sum(), x)[0], want)


@pytest.mark.parametrize("op", OPS)
def test_no_cache_keeps_a_tensor_alive(op, backend):
    arguments, watched = example(op, backend), []
    out = first(getattr(dp_kernels, op)(**arguments))
    if out.requires_grad:
        out.sum().backward()
    tree_map_only(torch.Tensor, lambda t: watched.append(weakref.ref(t)), (arguments, out))
    del arguments, out
    if any(ref() is not None for ref in watched):
        gc.collect()  # which takes half a second
    assert watched and not [ref for ref in watched if ref() is not None]


def test_a_cache_has_a_limit(monkeypatch):
    monkeypatch.setattr(layouts, "CACHE_SIZE", 4)
    for count in range(1, 12):
        assert dp_kernels.box_iou_3d(torch.ones(count, 7), torch.ones(1, 7)).sum() == count
    assert 0 < max(map(len, layouts._CACHES)) <= 4

"""`MultiheadAttention` against PyTorch's layer."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import dp_kernels

pytestmark = pytest.mark.filterwarnings("ignore:Support for mismatched key_padding_mask")


def layers(**options):
    theirs = nn.MultiheadAttention(12, 3, **options).double()
    for parameter in theirs.parameters():
        nn.init.normal_(parameter, std=0.3)
    ours = dp_kernels.MultiheadAttention(12, 3, **options, dtype=torch.float64)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def tokens(*shape):
    return torch.randn(shape, dtype=torch.float64)


def mask_of(kind, *shape):
    if kind == "boolean":
        return (torch.rand(shape) < 0.4).index_fill(-1, torch.tensor(0), False)
    return tokens(*shape).requires_grad_() if kind else None


def assert_same(pair, *inputs, **masks):
    def results(layer):
        out = layer(*inputs, need_weights=False, **masks)[0]
        terms = [mask for mask in masks.values() if mask is not None and mask.requires_grad]
        return out, torch.autograd.grad(out.square().sum(), [*layer.parameters(), *terms])

    assert_close(*map(results, pair))


@pytest.mark.parametrize("padding", [None, "boolean", "additive"])
@pytest.mark.parametrize("kind", [None, "boolean", "additive"])
@pytest.mark.parametrize("shape", [(5, 7), (6, 5, 7)], ids=str)
def test_each_pair_of_masks(shape, kind, padding):
    inputs = tokens(5, 2, 12), tokens(7, 2, 12), tokens(7, 2, 12)
    masks = {"attn_mask": mask_of(kind, *shape), "key_padding_mask": mask_of(padding, 2, 7)}
    assert_same(layers(), *inputs, **masks)


@pytest.mark.parametrize("bias", [True, False])
def test_self_attention_other_widths_and_one_sample(bias):
    x = tokens(2, 5, 12)
    assert_same(layers(bias=bias, batch_first=True), x, x, x)
    masks = {"attn_mask": mask_of("boolean", 3, 5, 7), "key_padding_mask": mask_of("boolean", 7)}
    assert_same(layers(bias=bias, kdim=4, vdim=9), x[0], tokens(7, 4), tokens(7, 9), **masks)


def test_it_drops_weights_only_while_training():
    ours, theirs = layers(dropout=0.5)
    inputs = [tokens(5, 2, 12)] * 3
    want = theirs.eval()(*inputs)[0]
    assert not torch.allclose(ours(*inputs)[0], want)
    assert_close(ours.eval()(*inputs)[0], want)


def test_it_compiles_to_one_graph():
    layer = layers()[0]
    inputs = tokens(5, 2, 12), tokens(7, 2, 12), tokens(7, 2, 12)
    masks = {
        "attn_mask": mask_of("additive", 6, 5, 7),
        "key_padding_mask": mask_of("boolean", 2, 7),
    }
    compiled = torch.compile(layer, fullgraph=True, backend="eager", dynamic=True)
    assert_close(compiled(*inputs, **masks), layer(*inputs, **masks))


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"need_weights": True}, "need_weights must be False"),
        ({"is_causal": True}, "needs an attn_mask"),
        ({"key": torch.ones(7, 3, 12)}, r"key must have shape \[M, B=2, 12\]"),
        ({"attn_mask": torch.ones(2, 5, 7)}, r"attn_mask must have shape \[B·num_heads=6"),
        ({"key_padding_mask": torch.ones(7, 2)}, r"key_padding_mask must have shape \[B=2, M=7\]"),
    ],
)
def test_a_wrong_argument_is_named(change, says):
    given = {"query": tokens(5, 2, 12), "key": tokens(7, 2, 12), "value": tokens(7, 2, 12)}
    with pytest.raises(ValueError, match=says):
        layers()[0](**given | change)

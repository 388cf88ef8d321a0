"""The layers of dp_kernels.compat. tests/outside compares them with mmcv's own."""

import pytest
import torch
import torchvision
from torch.testing import assert_close

import dp_kernels
from dp_kernels.compat import deformable_detr, mmcv

SHAPES = torch.tensor([[4, 5], [2, 3]])


def stirred(layer):
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return layer


@pytest.mark.parametrize("batch_first", [False, True])
def test_attention_layers(batch_first):
    plain = stirred(dp_kernels.DeformableAttention(8, heads=2, levels=2, points=3))
    query, position = torch.randn(2, 3, 7, 8)
    value = torch.randn(3, 26, 8)
    points = torch.rand(3, 7, 2, 2)
    mask = torch.rand(3, 26) < 0.2
    want = plain(query + position, points, value, SHAPES, mask)

    detr = deformable_detr.MSDeformAttn(8, n_levels=2, n_heads=2, n_points=3)
    detr.load_state_dict(plain.state_dict())
    assert_close(detr(query + position, points, value, SHAPES, None, mask), want)

    def ordered(x):
        return x if batch_first else x.transpose(0, 1)

    layer = mmcv.MultiScaleDeformableAttention(8, 2, 2, 3, dropout=1, batch_first=batch_first)
    layer.load_state_dict(plain.state_dict())
    given = {"value": ordered(value), "query_pos": ordered(position), "key_padding_mask": mask}
    given |= {"reference_points": points, "spatial_shapes": SHAPES}
    assert_close(layer(ordered(query), **given), ordered(query))  # all else is dropped
    assert_close(layer.eval()(ordered(query), **given), ordered(query + want))
    with pytest.raises(TypeError, match="needs reference_points"):
        layer(query)


def test_the_attention_function_has_mmcvs_order():
    given = (
        torch.randn(1, 26, 2, 4),
        SHAPES,
        torch.rand(1, 3, 2, 2, 2, 2),
        torch.rand(1, 3, 2, 2, 2),
    )
    want = dp_kernels.reference.deformable_attention(*given)
    assert_close(mmcv.multi_scale_deformable_attn_pytorch(*given), want)


def test_convolution_layers_start_again_by_mmcvs_methods():
    first = stirred(mmcv.DeformConv2dPack(64, 8, 3))
    first.reset_parameters()
    first.init_offset()
    second = stirred(mmcv.ModulatedDeformConv2dPack(64, 8, 3))
    second.init_weights()
    assert not second.bias.any()
    for layer, bound in ((first, 6**0.5 / 24), (second, 1 / 24)):
        assert 0.9 * bound < layer.weight.abs().max() <= bound
        assert not any(parameter.any() for parameter in layer.conv_offset.parameters())


@pytest.mark.parametrize("kind", [mmcv.DeformConv2dPack, mmcv.ModulatedDeformConv2dPack])
def test_convolution_layers(kind):
    window = {"stride": 2, "padding": 2, "dilation": 2}
    layer = kind(4, 6, 3, groups=2, deform_groups=2, **window)
    x = torch.randn(2, 4, 7, 6)
    assert not layer.conv_offset(x).any()
    predicted = stirred(layer).conv_offset(x)
    offset = predicted[:, :36]
    if kind is mmcv.DeformConv2dPack:
        mask = None
        by_function = mmcv.deform_conv2d(x, offset, layer.weight, 2, 2, 2, 2, 2)
    else:
        mask = predicted[:, 36:].sigmoid()
        by_function = mmcv.modulated_deform_conv2d(
            x, offset, mask, layer.weight, layer.bias, 2, 2, 2
        )
    want = torchvision.ops.deform_conv2d(x, offset, layer.weight, layer.bias, mask=mask, **window)
    assert_close([layer(x), by_function], [want, want])


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_focal_loss(reduction):
    x = torch.randn(6, 3, dtype=torch.float64, requires_grad=True)
    labels = torch.tensor([0, 1, 2, 3, -1, 1])
    each = torchvision.ops.sigmoid_focal_loss(x, (labels[:, None] == torch.arange(3)).double())
    want = {"none": each, "sum": each.sum(), "mean": each.sum() / 6}[reduction]
    loss = mmcv.SigmoidFocalLoss(2, 0.25, reduction=reduction)
    assert_close(loss(x, labels), want)
    assert torch.autograd.gradcheck(loss, (x, labels))


def test_bad_arguments_are_named():
    x = torch.randn(2, 3)
    with pytest.raises(ValueError, match="target must have shape"):
        mmcv.sigmoid_focal_loss(x, torch.tensor([0]))
    with pytest.raises(ValueError, match="reduction must be"):
        mmcv.sigmoid_focal_loss(x, torch.tensor([0, 1]), reduction="average")
    with pytest.raises(ValueError, match="bias must be False"):
        mmcv.DeformConv2d(1, 1, 3, bias=True)

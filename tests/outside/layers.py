"""mmcv's own layers give on the stand-in what they give in plain PyTorch, and what ours give."""

import torch
import torchvision
from mmcv import ops
from torch.testing import assert_close

from dp_kernels.compat import mmcv as ours


def results(layer, device, x, **others):
    """The layer's result, and the gradients of the input and the parameters, on the CPU."""
    layer = layer.to(device).eval()
    x = x.detach().to(device).requires_grad_()
    result = layer(x, **{name: t.to(device) for name, t in others.items()})
    grads = torch.autograd.grad(result.square().sum(), [x, *layer.parameters()])
    return [t.cpu() for t in (result, *grads)]


def both(name, *args, **kwargs):
    """mmcv's layer with random parameters, and ours with the same."""
    theirs = getattr(ops, name)(*args, **kwargs)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    twin = getattr(ours, name)(*args, **kwargs)
    twin.load_state_dict(theirs.state_dict())
    return theirs, twin


def check_layers():
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    limits = {"rtol": 1e-3, "atol": 1e-3}
    theirs, twin = both("MultiScaleDeformableAttention", 16, 2, 2, 3)
    x = torch.randn(26, 2, 16)
    given = {"spatial_shapes": torch.tensor([[4, 5], [2, 3]]), "query_pos": torch.randn_like(x)}
    given |= {
        "level_start_index": torch.tensor([0, 20]),
        "reference_points": torch.rand(2, 26, 2, 4),
    }
    want = results(theirs, "cpu", x, **given)  # where mmcv uses grid_sample
    assert_close(results(theirs, "cuda", x, **given), want, **limits)
    assert_close(results(twin, "cpu", x, **given), want, **limits)

    x = torch.randn(2, 4, 6, 7)
    for name in ("DeformConv2dPack", "ModulatedDeformConv2dPack"):
        theirs, twin = both(name, 4, 6, 3, padding=1, groups=2, deform_groups=2)
        assert_close(results(theirs, "cuda", x), results(twin, "cpu", x), **limits)

    x = torch.randn(4, 3)
    labels = torch.tensor([0, 3, 2, 1])
    want = torchvision.ops.sigmoid_focal_loss(x, (labels[:, None] == torch.arange(3)).float())
    got = ops.sigmoid_focal_loss(x.cuda(), labels.cuda(), 2.0, 0.25, None, "none")
    assert_close(got.cpu(), want)

    cubes = torch.tensor([[[[0.0, 0, 0, 2, 2, 2, 0]]], [[[1, 0, 0, 2, 2, 2, 0]]]], device="cuda")
    assert_close(ops.diff_iou_rotated_3d(*cubes).item(), 1 / 3, **limits)

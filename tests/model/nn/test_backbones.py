import pytest
import timm
import torch
from torch import nn
from torch.nn import functional as F
from torchvision.transforms.v2.functional import gaussian_blur

from diffpillars import InputError
from diffpillars.nn.backbones import BackboneConfig
from diffpillars.nn.steerable import SCALES, SteerableConv, steered


def shrunk(x):
    return F.interpolate(x, scale_factor=SCALES[0], mode="bicubic", align_corners=False)


def relative_error(got, want):
    got, want = got[..., 12:-12, 12:-12], want[..., 12:-12, 12:-12]
    return float((got - want).square().sum() / want.square().sum())


@pytest.mark.parametrize("grain", [0.7, 1.0])
@torch.no_grad()
def test_steerable_convolutions_are_more_scale_equivariant_than_plain_ones(grain):
    """Shrinking a texture moves the response to a smaller scale. A plain filter has no other."""
    texture, plain = (
        gaussian_blur(torch.randn(1, 3, 200, 200), 11, grain),
        nn.Conv2d(3, 32, 3, 1, 1),
    )
    plain.bias, images = None, (texture, shrunk(texture))
    large, small = (SteerableConv(plain)(x.repeat(3, 1, 1, 1)) for x in images)
    steerable = relative_error(small[:1], shrunk(large[2:]))
    assert steerable < relative_error(plain(images[1]), shrunk(plain(texture))) / 2


def test_kernels_are_the_hermite_basis_at_each_scale():
    conv, coefficients = SteerableConv(nn.Conv2d(2, 4, 3)), torch.randn(4, 2, 3, 3)
    u, want = torch.arange(-2.0, 3), []
    for scale in SCALES:
        x = u / scale
        basis = torch.stack([x**0, x, x**2 - 1], dim=1) * torch.exp(-(x**2) / 2)[:, None]
        want.append(basis @ coefficients @ basis.T / scale**2)
    conv.weight.data = want[0][..., 1:-1, 1:-1]
    torch.testing.assert_close(steered(conv.weight), torch.stack(want))


@pytest.mark.parametrize("equivariant", [False, True])
@pytest.mark.parametrize("name", ["dla34", "resnet18"])
def test_each_backbone_gives_its_maps_and_keeps_images_apart(name, equivariant):
    config, images = BackboneConfig(name, equivariant=equivariant), torch.randn(2, 3, 64, 96)
    network = config.build().eval()
    maps = network(images)
    assert [m.shape for m in maps] == [
        (2, width, 16 // 2**i, 24 // 2**i) for i, width in enumerate(config.widths)
    ]
    alone = network(images[1:])[-1]
    assert (maps[-1][1:] - alone).norm() < 1e-4 * alone.norm()


def test_weights_that_cannot_be_had_are_an_error(monkeypatch):
    config = BackboneConfig("dla34")
    network = config.build()

    def offline(*args, **options):
        raise OSError("no network")

    monkeypatch.setattr(timm, "create_model", offline)
    with pytest.raises(InputError, match=r"cannot fetch timm/dla34.*no network.*--no-imagenet"):
        config.load_imagenet(network)

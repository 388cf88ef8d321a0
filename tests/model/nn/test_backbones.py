import pytest
import timm
import torch
from torch import nn
from torch.nn import functional as F
from torchvision.transforms.v2.functional import gaussian_blur

from diffpillars import InputError, build_model, load_model, preset
from diffpillars.nn.backbones import BackboneConfig, imagenet_normalize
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
    with pytest.raises(InputError, match=r"cannot fetch timm/dla34.*no network.*`imagenet=False`"):
        config.load_imagenet(network)


@pytest.mark.parametrize(
    "name",
    [
        "resnetblur18",
        "test_efficientnet",
        "test_convnext",
        "test_vit",
        "swin_tiny_patch4_window7_224",
    ],
)
def test_any_timm_backbone_trains_saves_and_loads(name, tmp_path):
    """They have buffers that no file holds, unused blocks, one stride, or channels last."""
    changes = {
        "model.backbone.name": name,
        "model.image_size": (96, 64),
        "model.backbone.stages": 3,
    }
    config = preset("clevr-gupnet").override(changes).model
    model = build_model(config)
    maps = model.backbone(torch.randn(2, 3, 64, 96))
    widths = config.backbone.widths
    assert [m.shape for m in maps] == [(2, widths[i], 16 >> i, 24 >> i) for i in range(3)]
    sum(m.sum() for m in maps).backward()
    assert all(p.grad is not None for p in model.backbone.parameters() if p.requires_grad)

    model.half().float().eval().save(tmp_path / "weights")
    images = torch.randn(1, 3, 64, 96)
    loaded = load_model(tmp_path / "weights")
    torch.testing.assert_close(loaded.backbone(images), model.backbone(images))


def test_a_backbone_gets_timms_weights_and_its_own_normalisation(monkeypatch):
    config = BackboneConfig("test_convnext")
    network = config.build().eval()
    trained = timm.create_model("test_convnext", features_only=True).eval()
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: trained)
    config.load_imagenet(network)
    images = torch.rand(1, 3, 64, 64)
    assert trained.pretrained_cfg["mean"] == trained.pretrained_cfg["std"] == (0.5, 0.5, 0.5)
    got = network(imagenet_normalize(images))
    torch.testing.assert_close(got, trained(2 * images - 1), rtol=0, atol=1e-4)


def test_the_first_use_of_a_backbone_draws_the_same_weights_as_the_next():
    weights = []
    for _ in range(2):
        torch.manual_seed(0)
        weights.append(BackboneConfig("resnet10t", stages=2).build().state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("config", "says"),
    [
        (BackboneConfig("resnet5O"), "no network 'resnet5O': similar names are resnet50"),
        (BackboneConfig("local-dir:elsewhere"), "timm has no network"),
        (BackboneConfig("test_vit", frozen=True), "only a ResNet can be frozen"),
        (BackboneConfig("resnet18.no_such_tag"), "cannot get feature maps.*Invalid pretrained tag"),
    ],
)
def test_backbones_that_cannot_be_built(config, says):
    with pytest.raises(InputError, match=says):
        config.build()

"""The UNet is one function, whether its convolutions add their biases or leave them to others."""

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from diffpillars.nn import layers
from diffpillars.nn.unet import UNet, UNetConfig

CONFIGS = {
    "attention at each level": UNetConfig((16, 32), heads=2, head_width=16),
    "attention in the middle alone": UNetConfig((16, 32), 1, 2, patch=2, pixel_width=8),
    "a set": UNetConfig((16,), kernel=1),
}
each_config = pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS.keys())


def new_unet(config, device):
    """Its biases are as large as its maps' values, so that one in the wrong place shows."""
    unet = UNet(5, 3, config)
    for name, parameter in unet.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter)
    return unet.to(device, memory_format=torch.channels_last)


def new_inputs(device):
    x, condition = torch.randn(2, 5, 12, 8, device=device).tensor_split([3], dim=1)
    return x, torch.tensor([5, 500], device=device), condition


def output_and_gradients(unet, inputs):
    out = unet(*inputs)
    return [out, *torch.autograd.grad(out.square().sum(), list(unet.parameters()))]


def assert_alike(got, want):
    for ours, plain in zip(got, want, strict=True):
        assert (ours - plain).norm() <= 1e-4 * plain.norm()


@each_config
@pytest.mark.parametrize("large", [layers.LARGE, 0], ids=["convolutions", "matrix products"])
def test_deferring_the_biases_changes_no_value_or_gradient(large, config, device, monkeypatch):
    if device == "cpu" and not large:
        pytest.skip("a pointwise layer is always a convolution on the CPU")
    unet = new_unet(config, device)
    inputs = new_inputs(device)
    monkeypatch.setattr(layers, "LARGE", large)
    monkeypatch.setattr(layers, "DEFERRING_DEVICES", ())
    want = output_and_gradients(unet, inputs)
    monkeypatch.setattr(layers, "DEFERRING_DEVICES", (device,))
    assert_alike(output_and_gradients(unet, inputs), want)


@each_config
def test_a_unet_that_defers_its_biases_compiles_whole(config, monkeypatch):
    monkeypatch.setattr(layers, "DEFERRING_DEVICES", ("cpu",))
    unet = new_unet(config, "cpu")
    inputs = new_inputs("cpu")
    want = output_and_gradients(unet, inputs)
    torch.compiler.reset()
    unet.compile(fullgraph=True, backend="aot_eager")
    assert_close(output_and_gradients(unet, inputs), want)


def test_only_the_layers_that_no_norm_follows_add_a_bias(device, monkeypatch):
    unet = new_unet(CONFIGS["attention at each level"], device)
    names = {
        module.weight: name for name, module in unet.named_modules() if hasattr(module, "weight")
    }
    biased = set()

    def conv2d(x, weight, bias, *options, plain=F.conv2d):
        if bias is not None:
            biased.add(names[weight].rstrip(".0123456789").rpartition(".")[2])
        return plain(x, weight, bias, *options)

    monkeypatch.setattr(F, "conv2d", conv2d)
    if device == "cpu":
        monkeypatch.setattr(layers, "DEFERRING_DEVICES", ("cpu",))
    unet(*new_inputs(device))
    assert biased == {"qkv", "out", "narrow", "head"}

"""What makes a step fast: its layout, its independence of the host, and its graphs."""

from contextlib import nullcontext

import pytest
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from diffpillars import Camera, load_model
from diffpillars.api.demo import DEMO_CAMERA, DEMO_IMAGE
from diffpillars.diffusion.samplers import SAMPLERS
from diffpillars.models.scenes.diffusion_pillars import PRESETS
from diffpillars.nn.layers import Pointwise
from diffpillars.training.step import compile_networks, train_step
from tests.model.helpers import miniature, start


@pytest.mark.parametrize("preset", PRESETS)
def test_every_convolution_sees_channels_last_maps_of_the_low_dtype(preset, device):
    state, batches = start(miniature(preset, precision="bf16"), device)
    seen = {}
    for name, module in state.model.named_modules():
        if isinstance(module, nn.Conv2d):
            module.register_forward_pre_hook(lambda _, x, name=name: seen.update({name: x[0]}))
    train_step(state, batches(0))
    assert len(seen) > 50
    assert not [
        n for n, x in seen.items() if not x.is_contiguous(memory_format=torch.channels_last)
    ]
    inside = [name for name in seen if "unet" in name and "stem" not in name]
    assert {seen[name].dtype for name in inside} == {torch.bfloat16}


class Transfers(TorchFunctionMode):
    """Lists the calls that would copy from the host and wait. Meta tensors refuse the other way."""

    def __init__(self):
        super().__init__()
        self.callers = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        makes = func in (torch.tensor, torch.as_tensor, Tensor.new_tensor)
        if (makes or (func is Tensor.to and args[0].is_cpu)) and result.is_meta:
            self.callers.append(func.__name__)
        return result


@pytest.mark.parametrize("preset", PRESETS)
def test_no_step_needs_a_value_from_the_device_or_a_copy_to_it(preset, monkeypatch):
    state, batches = start(miniature(preset))
    model, batch = state.model.to("meta"), batches(0)
    batch = batch.to(model.device)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # it has no meta form

    def steps():
        sum(model.losses(batch, 1).values()).backward()
        for sampler in SAMPLERS:
            model.detector.sample(torch.empty(1, 8, 24, 24, device="meta"), [0], 2, sampler)

    steps()  # constants are copied once
    with Transfers() as transfers:
        steps()
    assert (
        transfers.callers == ["to"] * 4
    )  # the samplers' noise, which a GPU gets from pinned memory


def test_a_pointwise_layer_is_a_convolution_off_the_cpu_too(monkeypatch):
    layer, x = Pointwise(5, 7), torch.randn(2, 5, 3, 4)
    want = layer(x)
    monkeypatch.setattr(Tensor, "is_cpu", False, raising=False)
    monkeypatch.setattr(nn.Conv2d, "forward", None)
    monkeypatch.setattr("diffpillars.nn.layers.LARGE", 0)
    assert_close(layer(x), want)


def test_each_network_compiles_whole_and_trains_alike(monkeypatch):
    def report(compiled):
        state, batches = start(miniature("clevr-paper"))
        if compiled:
            compile_networks(state.model)
        return train_step(state, batches(0))

    torch.compiler.reset()
    whole = {"fullgraph": True, "backend": "aot_eager"}
    monkeypatch.setattr(torch, "compile", lambda f, plain=torch.compile, **_: plain(f, **whole))
    assert_close(report(True), report(False), rtol=1e-4, atol=0)


@pytest.mark.parametrize("size", [(480, 320), (203, 301)])
def test_rendering_in_strips_gives_the_picture_of_one_pass(size, monkeypatch):
    model = load_model(precision="fp32")
    scene = model.reconstruct(DEMO_IMAGE, Camera.load(DEMO_CAMERA))
    camera = scene.camera.resized(*size)
    in_strips = model.render(scene, camera)
    model.infers_in_bf16 = None
    default = model.render(scene, camera)
    model.infers_in_bf16 = False
    monkeypatch.setattr("diffpillars.nn.layers.STRIP_PIXELS", 2**30)
    whole, earlier = (model.render(scene, camera, steps=steps) for steps in (1, 2))
    assert_close(in_strips, whole, rtol=0, atol=1e-4)
    assert (default - earlier).square().mean() < 1e-6  # the defaults are over 60 dB from it

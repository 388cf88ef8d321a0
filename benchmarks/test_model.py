"""Whole steps in bfloat16, beside the same model on PyTorch's own operators."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from benchmarks.measure import assert_agree
from benchmarks.stock import stock_operators, without_graphs
from benchmarks.workloads import DEVICE, ON_GPU, clevr_scenes
from diffpillars import DiffusionPillars
from diffpillars.data.synthetic import SyntheticClevr
from diffpillars.models.diffusion_pillars import PRESETS
from diffpillars.training.batches import Batches
from diffpillars.training.state import TrainState
from diffpillars.training.step import train_step

STOCK = {"stock eager": stock_operators, "stock eager NCHW": partial(stock_operators, planar=True)}


def new_model(recipe, operators):
    torch.manual_seed(0)
    model = DiffusionPillars(recipe.model).to(DEVICE, memory_format=torch.channels_last)
    if operators is STOCK["stock eager NCHW"]:
        for part in (model.detector, model.renderer):
            part.to(memory_format=torch.contiguous_format)
    return model


def assert_networks_agree(recipe):
    """Compares the image UNet and its gradients: a whole step hardly feels a wrong kernel."""

    def results(operators):
        unet = new_model(recipe, operators).renderer.unet
        x = torch.randn(1, *recipe.model.image_size[::-1], unet.stem.in_channels, device=DEVICE)
        with operators(), torch.autocast(DEVICE, torch.bfloat16):
            out = unet(x.movedim(-1, 1), torch.tensor([500], device=DEVICE))
        wanted = [
            p for n, p in unet.named_parameters() if n.endswith(("qkv.weight", "norm2.weight"))
        ]
        return [out, *torch.autograd.grad(out.square().sum(), wanted)]

    for name, operators in STOCK.items():
        assert_agree(results(nullcontext), results(operators), 0.06, name)


def products(call):
    """Of a stock call. torch's counter lacks the CPU's attention."""
    flash = "_scaled_dot_product_flash_attention_for_cpu"
    missing = {
        getattr(torch.ops.aten, flash): lambda *qkv, **_: sdpa_flop_count(*qkv[:3]),
        getattr(torch.ops.aten, f"{flash}_backward"): lambda *x, **_: (
            2.5 * sdpa_flop_count(*x[1:4])
        ),
    }
    with FlopCounterMode(display=False, custom_mapping=missing) as counter:
        call()
    return torch.bfloat16, counter.get_total_flops()


def stepping(preset, batch_size):
    """A maker of contenders, each of which takes an optimiser step on one batch at every call."""
    recipe = PRESETS[preset]()
    assert_networks_agree(recipe)
    config, size = (
        replace(recipe.training, batch_size=batch_size, precision="bf16"),
        recipe.model.image_size,
    )
    source = SyntheticClevr(batch_size, size=size, samples=2, edits=True, device=DEVICE)
    batch = Batches(source, config, new_model(recipe, nullcontext), torch.device(DEVICE))(0)

    def contender(operators=nullcontext, compiled=False):
        state = TrainState(new_model(recipe, operators), config)
        if compiled:
            state.model.compile_networks()
            if operators is not nullcontext:  # its lift is PyTorch code too
                state.model.encoder.compile(dynamic=False)

        def step():
            with operators():
                return train_step(state, batch)["loss/total"]

        return step

    return contender


@pytest.mark.parametrize(
    ("preset", "batch_size"), [("clevr-tiny", 8), ("clevr-paper", 16 if ON_GPU else 2)]
)
def test_training_step(preset, batch_size, race):
    contender = stepping(preset, batch_size)
    race(
        f"training step {preset}, batch {batch_size}",
        contender(),
        {name: contender(operators) for name, operators in STOCK.items()},
        tolerance=2e-2,
        products=products(contender(stock_operators)),
    )


@pytest.mark.gpu  # on a CPU, compiling takes longer than all the other benchmarks
def test_compiled_training_step(race):
    contender = stepping("clevr-paper", 16)
    race(
        "training step clevr-paper, batch 16, against compiled",
        contender(),
        {"stock compiled": contender(stock_operators, compiled=True)},
        tolerance=2e-2,
        besides={"ours with --compile": contender(compiled=True)},
        products=products(contender(stock_operators)),
    )


@pytest.mark.parametrize(
    "preset", ["clevr-tiny", pytest.param("clevr-paper", marks=pytest.mark.gpu)]
)
def test_sampling(preset, race):
    recipe, (truth,) = PRESETS[preset](), clevr_scenes(1, 256)
    assert_networks_agree(recipe)
    looks, camera = (
        (0.1,) * recipe.model.layout.appearance,
        truth.camera.resized(*recipe.model.image_size),
    )
    objects = tuple(replace(item, appearance=looks) for item in truth.objects)
    scene = replace(truth, objects=objects, background=looks, camera=camera)

    def contender(operators):
        model = new_model(recipe, operators).eval()

        def render():
            with operators(), torch.autocast(DEVICE, torch.bfloat16):
                return model.render(scene, steps=50)

        return render

    race(
        f"sampling {preset}, 50 steps",
        contender(nullcontext),
        {name: contender(operators) for name, operators in STOCK.items()},
        tolerance=0.1,
        # A graph's memory is set aside before the call, so only this shows what a call needs.
        besides={"ours without its graph": contender(without_graphs)} if ON_GPU else None,
        products=products(contender(stock_operators)),
    )

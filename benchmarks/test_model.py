"""Whole steps in bfloat16, beside the same model on PyTorch's own operators."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from benchmarks.stock import stock_operators
from benchmarks.workloads import DEVICE, ON_GPU, clevr_scenes
from diffpillars import DiffusionPillars
from diffpillars.data.synthetic import SyntheticClevr
from diffpillars.models.diffusion_pillars import PRESETS
from diffpillars.training.batches import Batches
from diffpillars.training.loop import train_step
from diffpillars.training.state import TrainState


def new_model(recipe):
    torch.manual_seed(0)
    return DiffusionPillars(recipe.model).to(DEVICE, memory_format=torch.channels_last)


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


@pytest.mark.parametrize(
    ("preset", "batch_size"), [("clevr-tiny", 8), ("clevr-paper", 16 if ON_GPU else 2)]
)
def test_training_step(preset, batch_size, race):
    recipe = PRESETS[preset]()
    config, size = (
        replace(recipe.training, batch_size=batch_size, precision="bf16"),
        recipe.model.image_size,
    )
    source = SyntheticClevr(batch_size, size=size, samples=2, edits=True, device=DEVICE)
    batch = Batches(source, config, recipe.model.layout.classes, size[0], torch.device(DEVICE))(0)

    def stepping(operators=nullcontext, compiled=False):
        state = TrainState(new_model(recipe), config)
        if compiled:
            state.model.compile_networks()
            if operators is stock_operators:
                state.model.encoder.compile(dynamic=False)

        def step():
            with operators(), torch.enable_grad():
                return train_step(state, batch)["loss/total"]

        return step

    compiles = ON_GPU and preset == "clevr-paper"  # on a CPU, compiling would take too long
    rivals = {"stock eager": stepping(stock_operators)}
    race(
        f"training step {preset}, batch {batch_size}",
        stepping(),
        rivals | ({"stock compiled": stepping(stock_operators, True)} if compiles else {}),
        tolerance=2e-2,
        besides={"ours with --compile": stepping(compiled=True)} if compiles else None,
        products=products(stepping(stock_operators)),
    )


@pytest.mark.parametrize(
    "preset", ["clevr-tiny", pytest.param("clevr-paper", marks=pytest.mark.gpu)]
)
def test_sampling(preset, race):
    recipe = PRESETS[preset]()
    model, (truth,) = new_model(recipe).eval(), clevr_scenes(1, 256)
    looks = (0.1,) * recipe.model.layout.appearance
    objects = tuple(replace(item, appearance=looks) for item in truth.objects)
    scene = replace(
        truth,
        objects=objects,
        background=looks,
        camera=truth.camera.resized(*recipe.model.image_size),
    )

    def sampling(operators):
        def render():
            with operators(), torch.autocast(DEVICE, torch.bfloat16):
                return model.render(scene, steps=50)

        return render

    race(
        f"sampling {preset}, 50 steps",
        sampling(nullcontext),
        {"stock eager": sampling(stock_operators)},
        tolerance=0.1,
        products=products(sampling(stock_operators)),
    )

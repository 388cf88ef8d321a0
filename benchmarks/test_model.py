"""Whole steps in bfloat16, beside the same model and recipe in plain PyTorch."""

from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial

import pytest
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from benchmarks.measure import disagreement
from benchmarks.stock import (
    NETWORKS,
    GraphedStockStep,
    SharedMemory,
    StockStep,
    compile_network,
    operators_to_compile,
    stock_operators,
    without_graphs,
)
from benchmarks.workloads import DEVICE, ON_GPU, clevr_scenes, sized
from diffpillars import DiffusionPillars
from diffpillars.datasets.clevr.synthetic import TRAINING_SAMPLES, SyntheticClevr
from diffpillars.models.diffusion_pillars import PRESETS
from diffpillars.training.batches import Batches
from diffpillars.training.prefetch import default_workers, prefetched
from diffpillars.training.state import TrainState
from diffpillars.training.step import GraphedStep, train_step
from tests import null_gpu

NCHW = partial(stock_operators, planar=True)
STOCK = {"stock eager": stock_operators, "stock eager NCHW": NCHW}


def recipe_of(preset):
    return PRESETS[preset]().override(sized({}, {"model.image_size": (64, 64)}))


def new_model(recipe, operators):
    torch.manual_seed(0)
    model = DiffusionPillars(recipe.model).to(DEVICE, memory_format=torch.channels_last)
    if operators is NCHW:
        for part in (model.detector, model.renderer):
            part.to(memory_format=torch.contiguous_format)
    return model


def assert_networks_agree(recipe):
    """Compares the image UNet and its gradients: a whole step hardly feels a wrong kernel."""

    def results(operators):
        unet = new_model(recipe, operators).renderer.unet
        channels = unet.pixels.value.in_features if unet.pixels else unet.stem.in_channels
        x = torch.randn(1, *recipe.model.image_size[::-1], channels, device=DEVICE)
        noisy, condition = x.movedim(-1, 1).tensor_split([3], dim=1)
        with operators(), torch.autocast(DEVICE, torch.bfloat16):
            out = unet(noisy, torch.tensor([500], device=DEVICE), condition)
        wanted = [
            p for n, p in unet.named_parameters() if n.endswith(("qkv.weight", "norm2.weight"))
        ]
        return [out, *torch.autograd.grad(out.square().sum(), wanted)]

    ours = results(nullcontext)
    for name, operators in STOCK.items():
        theirs = results(operators)
        if not null_gpu.IS_ACTIVE:
            assert disagreement(ours, theirs, 0.06) is None, name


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


class Steps:
    """Makes contenders, each of which takes an optimiser step on one batch at every call."""

    def __init__(self, preset, batch_size):
        self.recipe, batch_size = recipe_of(preset), sized(batch_size, 2)
        self.config = replace(self.recipe.training, batch_size=batch_size, precision="bf16")
        count, size = self.config.steps * batch_size, self.recipe.model.image_size
        source = SyntheticClevr(count, size=size, samples=TRAINING_SAMPLES, edits=True)
        model = new_model(self.recipe, nullcontext)
        self.batches = Batches(source, self.config, model, torch.device(DEVICE))
        self.batch = self.batches(0)
        self.first = self.config.steps // 2  # by when the losses' weights no longer change

    def ours(self, operators=nullcontext, graphed=False, compiled=False, batches=None):
        state = TrainState(new_model(self.recipe, operators), self.config)
        state.step = self.first
        if compiled:
            state.model.compile_networks()
        take_step = GraphedStep(state) if graphed else partial(train_step, state)

        def step():
            with operators():
                return take_step(batches(state.step) if batches else self.batch)["loss/total"]

        return step

    def stock(self, operators=stock_operators, graphed=False):
        model = new_model(self.recipe, operators)
        given = model, self.config, self.batch, operators, self.first
        step = GraphedStockStep(*given, self.memory) if graphed else StockStep(*given)
        if operators is operators_to_compile:
            for name in NETWORKS:
                compile_network(model, name)
        return step

    @cached_property
    def memory(self):
        return SharedMemory()

    def eager_rivals(self):
        return {name: self.stock(operators) for name, operators in STOCK.items()}

    def graphed_rivals(self):
        return {
            "stock graph": self.stock(graphed=True),
            "stock graph NCHW": self.stock(NCHW, graphed=True),
        }


GPU_STEPS = [("clevr-tiny", 8), ("clevr-small", 8), ("clevr-paper", 16)]


@pytest.mark.headline_where(preset="clevr-tiny")
@pytest.mark.parametrize(
    ("preset", "batch_size"), GPU_STEPS if ON_GPU else [*GPU_STEPS[:2], ("clevr-paper", 2)]
)
def test_training_step(preset, batch_size, race):
    """On a GPU, ours is a CUDA graph, as in `train`. A graph's memory is set aside beforehand."""
    steps = Steps(preset, batch_size)
    race(
        f"training step {preset}, batch {batch_size}",
        steps.ours(graphed=ON_GPU),
        steps.eager_rivals() | (steps.graphed_rivals() if ON_GPU else {}),
        tolerance=2e-2,
        besides={"ours without its graph": steps.ours()} if ON_GPU else None,
        products=lambda: products(steps.stock()),
    )
    assert_networks_agree(steps.recipe)


@pytest.mark.gpu  # on a CPU, compiling takes longer than all the other benchmarks
@pytest.mark.parametrize(("preset", "batch_size"), GPU_STEPS)
def test_step_against_compiled(preset, batch_size, race):
    """It leaves out the eager rivals, whose graphs run the same kernels."""
    steps = Steps(preset, batch_size)
    compiled_rivals = {
        "stock compiled": steps.stock(operators_to_compile),
        "stock compiled graph": steps.stock(operators_to_compile, graphed=True),
    }
    race(
        f"training step {preset}, batch {batch_size}, against compiled",
        steps.ours(graphed=True),
        steps.graphed_rivals() | compiled_rivals,
        tolerance=2e-2,
        products=lambda: products(steps.stock()),
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("preset", "batch_size"), GPU_STEPS)
def test_what_the_kernels_and_the_batches_add_to_a_graph(preset, batch_size, race):
    """Two contenders trace fresh scenes. The others have their batch already."""
    steps = Steps(preset, batch_size)
    with prefetched(steps.batches, steps.first, default_workers(torch.device(DEVICE))) as ready:
        race(
            f"training step {preset}, batch {batch_size}, again",
            steps.ours(graphed=True),
            {},
            besides={
                "stock operators in our graph": steps.ours(stock_operators, graphed=True),
                "with batches from workers": steps.ours(graphed=True, batches=ready),
                "with batches made in turn": steps.ours(graphed=True, batches=steps.batches),
            },
        )


@pytest.mark.host
@pytest.mark.parametrize(("preset", "batch_size"), GPU_STEPS)
def test_what_a_step_costs_the_host(preset, batch_size, race):
    steps = Steps(preset, batch_size)
    prepared = tree_map_only(torch.Tensor, torch.Tensor.pin_memory, steps.batches.on_host(0))
    race(
        f"training step {preset}, batch {batch_size}",
        steps.ours(),
        steps.eager_rivals(),
        besides={
            "NCHW stock operators in our loop": steps.ours(NCHW),
            "ours as a CUDA graph": steps.ours(graphed=True),
            "uploading and tracing a batch": partial(steps.batches.on_device, prepared),
        },
    )


@pytest.mark.gpu
def test_our_own_step_compiled(race):
    steps = Steps("clevr-paper", 16)
    race(
        "training step clevr-paper, batch 16, beside --compile",
        steps.ours(graphed=True),
        {},
        besides={"ours with --compile": steps.ours(compiled=True)},
    )


@pytest.mark.parametrize(
    "preset", ["clevr-tiny", pytest.param("clevr-paper", marks=pytest.mark.gpu)]
)
def test_sampling(preset, race):
    recipe, (truth,) = recipe_of(preset), clevr_scenes(1, 256)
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
                return model.render(scene, steps=sized(50, 2))

        return render

    race(
        f"sampling {preset}, 50 steps",
        contender(nullcontext),
        {name: contender(operators) for name, operators in STOCK.items()},
        tolerance=0.1,
        # A graph's memory is set aside before the call, so only this shows what a call needs.
        besides={"ours without its graph": contender(without_graphs)} if ON_GPU else None,
        products=lambda: products(contender(stock_operators)),
    )
    assert_networks_agree(recipe)

"""A step of every model on `cuda`: it never waits, and its faster forms change no result."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torchvision.ops import MultiScaleRoIAlign

from diffpillars import InputError, Recipe
from diffpillars.datasets.catalog import GENERATORS
from diffpillars.diffusion import denoiser
from diffpillars.models.catalog import MODELS, build_model
from diffpillars.models.catalog import preset as make_preset
from diffpillars.nn.pyramid_pool import pyramid_roi_align
from diffpillars.training.batches import make_batches
from diffpillars.training.options import make_run
from diffpillars.training.run import _uses_graph
from diffpillars.training.state import TrainState
from diffpillars.training.step import GraphedStep, train_step
from tests.cuda.waits import forbidding_waits
from tests.model.helpers import miniature, start

pytestmark = pytest.mark.gpu

DIFFUSION = "clevr-tiny", "clevr-small", "clevr-paper"
OTHERS = "clevr-caddn", "clevr-gupnet", "clevr-deviant", "clevr-did-m3d", "streets-baam"
OTHERS += "streets-gsnet", "clevr-dd3d", "clevr-monoflex"
OTHERS += ("clevr-prior",)
GANS = "clevr-blobgan", "clevr-blobgan-encoder", "clevr-giraffe"
PUBLISHED = {
    "clevr-blobgan": {"model.patch_discriminator": False, "model.r1_share": 1.0},
    "clevr-blobgan-encoder": {"model.peak_encoder": False},
    "clevr-giraffe": {
        "model.box_rays": 0,
        "model.objects.skip": 2,
        "model.patch_discriminator": False,
    },
    "clevr-dd3d": {"model.ground": None, "training.optimizer": "sgd", "training.contrast": 0.2},
    "clevr-monoflex": {"model.published": True, "model.ground": None},
    "clevr-did-m3d": {"model.published": True, "model.bca": True},
    "clevr-caddn": {
        "model.published": True,
        "model.encoder.deeplab_head": True,
        "model.encoder.sampling": "2021",
    },
}


def started(preset, device="cuda", changes=None, **training):
    """A small state of the preset, and its batches of generated scenes."""
    recipe = miniature(preset) if preset in DIFFUSION else make_preset(preset)
    config = (recipe := recipe.override(changes or {})).model
    if preset in OTHERS and preset.startswith("clevr"):
        config = replace(config, image_size=(96, 64))
    if preset == "clevr-prior":
        config = replace(config, scenes=4)
    if preset == "clevr-giraffe":
        config = replace(config, layouts=4)
    if preset == "clevr-gupnet":
        config = replace(config, bca=True, task_periods=20)
    training = replace(
        recipe.training, **{"steps": 20, "batch_size": 2, "precision": "bf16"} | training
    )
    torch.manual_seed(0)
    model = build_model(config)
    count, recipe = training.steps * training.batch_size, Recipe(config, training)
    source = model.training_data(GENERATORS[model.generated_data](count, "train", recipe))
    model.prepare(source)
    state = TrainState(model.to(device, memory_format=torch.channels_last), training)
    return state, make_batches(source, training, model, torch.device(device))


def test_these_presets_cover_every_model():
    with torch.device("meta"):
        models = [build_model(make_preset(name).model) for name in DIFFUSION + OTHERS + GANS]
    assert {type(model).__name__ for model in models} == MODELS.keys()


@pytest.mark.parametrize(
    ("preset", "changes"), [*((x, None) for x in DIFFUSION + OTHERS + GANS), *PUBLISHED.items()]
)
def test_a_step_never_waits_whether_it_is_captured_or_not(preset, changes):
    state, batches = started(preset, changes=changes, steps=10_000)
    train_step(state, batches(0))  # constants are copied once
    before = copy.deepcopy(state.model.state_dict())
    with forbidding_waits():
        reports = [train_step(state, batch := batches(1))]
        graphed = GraphedStep(state)
        reports.append(graphed(batch))
    reports.append(graphed(batch))  # torch waits once as it starts a capture
    with forbidding_waits():
        reports.append(graphed(batch))
    assert graphed.graph and state.step == 5
    assert all(value.isfinite() for report in reports for value in report.values())
    changed = sum(not torch.equal(t, before[name]) for name, t in state.model.state_dict().items())
    assert changed > (13 if preset in GANS else 50)


def test_accumulation_and_the_backbones_rate_are_captured_and_never_wait():
    state, batches = started(
        "clevr-tiny", steps=10_000, accumulate=2, backbone_rate=0.0, optimizer="muon"
    )
    graphed = GraphedStep(state)
    before = copy.deepcopy(state.model)
    for _ in range(2):
        graphed(batch := batches(0))
    with forbidding_waits():
        graphed(batch)
    assert graphed.graph
    for part, moves in {"encoder.backbone.conv1": False, "detector.unet.head": True}.items():
        assert moves != torch.equal(*(m.get_submodule(part).weight for m in (before, state.model)))


def test_a_wait_is_found():
    x = torch.ones(3, device="cuda")
    for waiting in (x.sum().item, x.cpu, x.nonzero, lambda: x[x > 0], torch.ones(3).cuda):
        with pytest.raises(RuntimeError, match="synchroniz"), forbidding_waits():
            waiting()


@pytest.mark.parametrize("preset", ["clevr-tiny", "clevr-small"])
def test_a_graph_follows_its_batches_rates_seeds_and_loss_weights(preset):
    """clevr-tiny's image term changes its weight in the first steps, and then stays."""

    def run(graphed):
        options = {"precision": "fp32", "warmup_steps": 9, "learning_rate": 1e-4}
        state, batches = started(preset, steps=80, **options)
        step = GraphedStep(state) if graphed else partial(train_step, state)
        reports = [step(batches(i)) for i in range(7)]
        assert not graphed or step.graph
        return reports, *(m.renderer.unet.head.bias for m in (state.model, state.ema))

    assert_close(run(True), run(False), rtol=2e-3, atol=2e-6)


def test_graphs_that_are_little_used_become_rarer(monkeypatch):
    state, batches = started("clevr-tiny")
    step, captures = GraphedStep(state), []
    monkeypatch.setattr(state.model, "loss_phase", lambda _: state.step // 3)
    for i in range(10):
        step(batches(i))
        captures.append(step.graph is not None)
    assert captures == [False, True, True, False, False, True, False, False, False, False]


def test_only_the_packages_own_models_get_a_graph_by_default():
    state, _ = started("clevr-tiny")
    assert _uses_graph(make_run("clevr-tiny"), state)
    assert not _uses_graph(make_run("clevr-tiny", cuda_graph=False), state)
    assert not _uses_graph(make_run("clevr-tiny", compile=True), state)
    assert not _uses_graph(make_run("clevr-tiny"), started("clevr-tiny", one_cycle=0.4)[0])
    given = copy.deepcopy(state.model)  # a run trains a copy of the model that it is given
    assert not _uses_graph(make_run(given), state)
    assert _uses_graph(make_run(given, cuda_graph=True), state)


def test_what_cannot_be_captured_is_refused(monkeypatch):
    with pytest.raises(InputError, match="one_cycle"):
        GraphedStep(started("clevr-tiny", one_cycle=0.4)[0])
    with pytest.raises(InputError, match="needs a GPU"):
        GraphedStep(started("clevr-tiny", "cpu")[0])
    monkeypatch.delattr("diffpillars.DiffusionPillars.loss_phase")
    with pytest.raises(InputError, match="DiffusionPillars has no `loss_phase`"):
        GraphedStep(started("clevr-tiny")[0])


def test_baam_learns_the_same_from_its_fixed_slots(monkeypatch):
    """The CPU counts the cars, and reads each box from its own level alone."""
    monkeypatch.setattr(
        torch,
        "rand_like",
        lambda x, **_: torch.linspace(0, 1, x.shape[1], device=x.device).expand(x.shape),
    )
    states = [started("streets-baam", device, precision="fp32") for device in ("cuda", "cpu")]
    on_gpu, on_cpu = (train_step(state, batches(0)) for state, batches in states)
    assert_close(on_gpu, on_cpu, rtol=1e-3, atol=1e-5, check_device=False)


def test_pyramid_roi_align_is_torchvisions():
    maps = [torch.randn(2, 3, 512 // stride, 640 // stride) for stride in (8, 16, 32)]
    corner = torch.rand(2, 40, 2) * 100
    boxes = torch.cat([corner, corner + torch.rand(2, 40, 1) ** 2 * 520], dim=-1)
    boxes[0, 0] = 0
    pool = MultiScaleRoIAlign(["0", "1", "2"], 7, 2)
    want = pool(dict(zip("012", maps, strict=True)), list(boxes), [(512, 640)])
    for device in ("cpu", "cuda"):
        got = pyramid_roi_align([x.to(device) for x in maps], 8, boxes.to(device), 7)
        assert_close(got, want, rtol=0, atol=1e-4, check_device=False)


@torch.no_grad()
def test_sampling_never_waits():
    model = start(miniature(), "cuda")[0].ema.detector
    condition = torch.randn(1, 8, 24, 24, device="cuda")
    for steps in (2, 12):  # the second replays a graph
        first = model.sample(condition, [0], steps, "ancestral")
        with forbidding_waits():
            again = model.sample(condition, [0], steps, "ancestral")
        assert_close(again, first)


@pytest.mark.parametrize("low", [False, True])
@torch.no_grad()
def test_a_replayed_sampler_follows_its_inputs_and_weights(low, monkeypatch):
    model = start(miniature(), "cuda")[0].model.detector
    for side in (24, 24, 16):
        condition = torch.randn(1, 8, side, 24, device="cuda")
        model.unet.head.weight.mul_(2)
        results = []
        for least in (1, 99):
            monkeypatch.setattr(denoiser, "GRAPH_STEPS", least)
            with torch.autocast("cuda", torch.bfloat16, low):
                results.append(model.sample(condition, [side], 5, "ancestral"))
        assert_close(*results, rtol=0, atol=1e-2 if low else 1e-5)

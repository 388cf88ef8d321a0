import copy
import json
import math
from dataclasses import replace

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

import dp_kernels
from diffpillars import DiffusionPillars, InputError
from diffpillars.files import read_tensors, write_tensors
from diffpillars.models.diffusion_pillars import PRESETS
from diffpillars.training.checkpoint import load_checkpoint, save_checkpoint
from diffpillars.training.folder import CHECKPOINT, LOGS, WEIGHTS, RunFolder
from diffpillars.training.loop import train_loop
from diffpillars.training.muon import Muon, orthogonalize
from diffpillars.training.step import train_step
from tests.model.helpers import miniature, start

CLASSES, RESIDUALS, DIRECTION, APPEARANCE = {0, 1, 2}, set(range(3, 10)), {10}, set(range(11, 43))


def test_the_paper_preset_takes_optimiser_steps_at_full_size(device):
    recipe = PRESETS["clevr-paper"]()
    state, batches = start(replace(recipe, training=replace(recipe.training, batch_size=1)), device)
    assert batches(0).images.shape == (1, 3, 256, 256)
    before = copy.deepcopy(state.model)
    for step in range(2):
        assert all(map(math.isfinite, train_step(state, batches(step)).values()))
    for part in ("encoder.backbone.conv1", "detector.unet.stem", "renderer.unet.stem"):
        assert not torch.equal(*(m.get_submodule(part).weight for m in (before, state.model)))


@pytest.mark.parametrize(
    ("preset", "rows"),
    [
        ("clevr-tiny", {"box": RESIDUALS | DIRECTION}),
        ("clevr-small", {"box": RESIDUALS | DIRECTION, "lamps": set()}),
        ("clevr-paper", {"box": RESIDUALS, "direction": DIRECTION}),
    ],
)
def test_each_loss_term_reaches_the_parameters_it_should(preset, rows):
    """`rows` are the layout UNet's output channels that a term must move, and no others."""
    rows = rows | {"focal": CLASSES, "layout": set(range(11)), "image": CLASSES | APPEARANCE}
    recipe = miniature(preset, batch_size=8)
    config = replace(recipe.model, layout=replace(recipe.model.layout, min_score=0))
    state, batches = start(replace(recipe, model=config), scenes=8)
    model = state.model
    model.detector.unet.head.bias.data.zero_()  # so that every class is among the predicted boxes
    model.detector.unet.head.weight.data.mul_(0.01)
    for module in model.encoder.backbone.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            torch.nn.init.ones_(module.weight)  # timm starts residual branches switched off
    losses = model.losses(batches(0), progress=1)
    assert losses.keys() == rows.keys()
    for term, loss in losses.items():
        model.zero_grad()
        loss.backward(retain_graph=True)
        reached = {n for n, p in model.named_parameters() if p.grad is not None and p.grad.any()}
        parts = ("encoder", "detector", "renderer") if term == "image" else ("encoder", "detector")
        parts = ("lamp_finder",) if term == "lamps" else parts
        assert reached == {n for n, _ in model.named_parameters() if n.startswith(parts)}, term
        if rows[term]:
            moved = model.detector.unet.head.weight.grad.flatten(1).any(dim=1)
            assert set(moved.nonzero().flatten().tolist()) == rows[term], term


@pytest.mark.parametrize("preset", PRESETS)
def test_training_on_the_references_gives_the_same_losses(preset, device, monkeypatch):
    def run():
        state, batches = start(miniature(preset, steps=5, learning_rate=1e-4), device)
        reports = [train_step(state, batches(step)) for step in range(5)]
        return [{name: float(value) for name, value in report.items()} for report in reports]

    native = run()
    for name in {*dp_kernels.reference.__all__} - {"trace_scenes"}:  # which makes the data
        monkeypatch.setattr(dp_kernels, name, getattr(dp_kernels.reference, name))
    for ours, plain in zip(native, run(), strict=True):
        del ours["gradient_norm"], plain["gradient_norm"]
        assert ours == pytest.approx(plain, rel=1e-3)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_every_loss_that_drives_the_tiny_preset_falls(precision, device):
    recipe = miniature(steps=30, precision=precision)
    model = replace(recipe.model, losses=replace(recipe.model.losses, ramp=0))
    state, batches = start(replace(recipe, model=model), device)
    batch = batches(0)
    first, *_, last = (train_step(state, batch) for _ in range(30))
    for term in ("box", "focal", "image"):
        assert last[f"loss/{term}"] < 0.8 * first[f"loss/{term}"], term


@pytest.mark.parametrize("shape", [(24, 80), (80, 24)])
def test_muon_keeps_singular_vectors_and_evens_their_values(shape):
    matrix = torch.randn(shape) * torch.logspace(0, -1, shape[1])
    u, _, v = torch.linalg.svd(matrix, full_matrices=False)
    core = u.T @ orthogonalize(matrix[None], torch.float32)[0] @ v.T
    assert_close(core, core.diag().diag(), rtol=0, atol=1e-4)
    assert 0.65 < core.diag().min() < core.diag().max() < 1.25


def test_muon_steps_as_torchs_does_on_a_flattened_filter():
    filters = torch.randn(16, 8, 3, 3).to(memory_format=torch.channels_last)
    matrix, first = filters.flatten(1).clone(), filters.flatten(1).clone()
    ours = Muon([filters], 0.1, torch.bfloat16)
    theirs = torch.optim.Muon([matrix], 0.01, 0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        filters.grad = torch.randn_like(filters)
        matrix.grad = filters.grad.flatten(1).clone()
        ours.step(0.01, torch.zeros(()))
        theirs.step()
    assert (filters.flatten(1) - matrix).norm() < 0.03 * (matrix - first).norm()


def test_muon_batches_matrices_of_one_shape_and_skips_those_without_a_gradient():
    shapes = (16, 8, 3, 3), (32, 16), (16, 72), (32, 16), (16, 8, 3, 3)
    together = [torch.randn(shape) for shape in shapes]
    together[0] = together[0].to(memory_format=torch.channels_last)
    alone = [parameter.clone() for parameter in together]
    optimisers = [Muon(group, 0.1, torch.float32) for group in (together, *([p] for p in alone))]
    for step in range(3):
        for i, pair in enumerate(zip(together, alone, strict=True)):
            pair[0].grad = pair[1].grad = None if i == step else torch.randn_like(pair[0])
        before = together[step].clone()
        for optimiser in optimisers:
            optimiser.step(0.01, torch.zeros(()))
        assert torch.equal(together[step], before)
    assert_close(together, alone)


def test_the_average_trails_the_model():
    state, batches = start(miniature(ema_decay=0.1))
    history = []
    for step in range(3):
        train_step(state, batches(step))
        history.append(state.model.renderer.unet.head.bias.detach().clone())
    want = 0.9 * history[2] + 0.1 * (10 / 11 * history[1] + 1 / 11 * history[0])
    assert_close(state.ema.renderer.unet.head.bias, want, rtol=0, atol=1e-7)


def test_a_resumed_run_is_the_uninterrupted_one(tmp_path):
    recipe = miniature(checkpoint_every=2)
    whole, batches = start(recipe)
    train_loop(whole, batches, RunFolder(tmp_path / "whole"), batches.dataset[0])

    def failing(step):
        if step == 3:
            raise KeyboardInterrupt
        return batches(step)

    with pytest.raises(KeyboardInterrupt):
        train_loop(start(recipe)[0], failing, RunFolder(tmp_path))
    resumed, _ = start(recipe)
    load_checkpoint(resumed, tmp_path / CHECKPOINT)
    assert resumed.step == 2
    train_loop(resumed, batches, RunFolder(tmp_path))
    assert_close(resumed.ema.state_dict(), whole.ema.state_dict(), rtol=0, atol=0)

    saved = DiffusionPillars.from_pretrained(tmp_path / WEIGHTS)
    assert saved.config == recipe.model
    assert_close(saved.state_dict(), whole.ema.state_dict(), rtol=1e-3, atol=1e-7)
    log = EventAccumulator(str(tmp_path / "whole" / LOGS)).Reload()
    assert [event.step for event in log.Scalars("loss/image")] == [1, 2, 3, 4]
    assert [event.step for event in log.Images("predictions")] == [2, 4]


@pytest.mark.parametrize(
    ("change", "says"),
    [({"batch_size": 3}, "training.batch_size = 2, not 3"), ({"steps": 3}, "not fall to 3")],
)
def test_a_checkpoint_refuses_another_recipe(change, says, tmp_path):
    save_checkpoint(start(miniature())[0], tmp_path / CHECKPOINT)
    with pytest.raises(InputError, match=says):
        load_checkpoint(start(miniature(**change))[0], tmp_path / CHECKPOINT)


def test_fields_that_a_checkpoint_predates_had_their_defaults(tmp_path):
    save_checkpoint(start(miniature())[0], tmp_path / CHECKPOINT)
    tensors, metadata = read_tensors(tmp_path / CHECKPOINT, 2)
    added = "optimizer", "gain_jitter", "solids", "render_zoom", "pixel_width", "lamps", "box_beta"
    recipe = {
        k: v for k, v in json.loads(metadata["recipe"]).items() if not {*k.split(".")} & {*added}
    }
    write_tensors(tmp_path / CHECKPOINT, tensors, **metadata | {"recipe": json.dumps(recipe)})
    load_checkpoint(start(miniature())[0], tmp_path / CHECKPOINT)
    with pytest.raises(InputError, match=r"gain_jitter = 0\.03, not 0\.5"):
        load_checkpoint(start(miniature(gain_jitter=0.5))[0], tmp_path / CHECKPOINT)


def test_an_unreadable_image_costs_no_steps(tmp_path):
    state, batches = start(miniature(checkpoint_every=9))

    def failing(step):
        if step == 2:
            raise InputError("cannot read image")
        return batches(step)

    with pytest.raises(InputError):
        train_loop(state, failing, RunFolder(tmp_path))
    state.step = 0
    load_checkpoint(state, tmp_path / CHECKPOINT)
    assert state.step == 2


def test_a_value_too_large_for_float16_is_saved_in_both_files(tmp_path):
    state, batches = start(miniature(steps=1, ema_decay=0.0))
    state.model.encoder.bev_norm.running_var[0] = 1e30
    train_loop(state, batches, RunFolder(tmp_path))
    want, stored = (
        state.ema.encoder.bev_norm.running_var,
        read_tensors(tmp_path / WEIGHTS, 2)[0],
    )
    saved = DiffusionPillars.from_pretrained(tmp_path / WEIGHTS)
    assert want[0] > 1e29 and torch.equal(saved.encoder.bev_norm.running_var, want)
    assert [name for name, t in stored.items() if t.dtype == torch.float32] == [
        "encoder.bev_norm.running_var"
    ]
    assert torch.equal(
        read_tensors(tmp_path / CHECKPOINT, 2)[0]["ema.encoder.bev_norm.running_var"], want
    )


@pytest.mark.parametrize("preset", ["clevr-tiny", "clevr-small"])
def test_a_non_finite_loss_reaches_neither_the_weights_nor_a_checkpoint(preset, tmp_path, device):
    state, batches = start(miniature(preset, steps=9, checkpoint_every=4), device)

    def spoiled(step):
        batch = batches(step)
        if step == 5:
            spoiled.before = copy.deepcopy(list(state.model.parameters()))
            batch.render_targets.images[0, 0, 0, 0] = math.nan
        return batch

    with pytest.raises(FloatingPointError, match="is nan at step 6"):
        train_loop(state, spoiled, RunFolder(tmp_path))
    assert_close(list(state.model.parameters()), spoiled.before, rtol=0, atol=0)
    load_checkpoint(state, tmp_path / CHECKPOINT)
    assert state.step == 4

"""The paper's own method: its two presets, and the bundled weights "paper"."""

from dataclasses import asdict
from pathlib import Path

import pytest
import torch

import dp_kernels
from diffpillars import DiffusionPillars, Scene, evaluate, load_model, preset
from diffpillars.datasets.clevr import Clevr
from diffpillars.datasets.clevr.evaluation import true_edits
from diffpillars.images import Size
from diffpillars.io.weights import NAMED_WEIGHTS, PAPER_FINGERPRINT
from diffpillars.training.checkpoint import flattened
from diffpillars.training.folder import WEIGHTS
from tests.model.helpers import SHRUNK

SIZE = Size(128, 192)
SIZES = "image_size", "grid.shape", "bins.count", "aspp_", ".unet.", "batch_size"
SCHEDULE = "steps", "_rate", "betas", "decay", "ramp", "checkpoint_every"


@pytest.fixture(scope="module")
def paper():
    return load_model("paper")


def test_the_small_preset_changes_only_sizes_and_the_schedule():
    full = flattened(asdict(preset("clevr-paper")))
    small = flattened(asdict(preset("clevr-paper-small")))
    changed = [name for name in full if full[name] != small[name]]
    assert "model.image_size" in changed
    assert not [name for name in changed if not any(x in name for x in (*SIZES, *SCHEDULE))]


def test_the_bundled_file_is_that_preset(paper):
    assert paper.config == preset("clevr-paper-small").model
    assert paper.fingerprint == PAPER_FINGERPRINT
    assert DiffusionPillars.from_pretrained("paper").fingerprint == PAPER_FINGERPRINT
    assert NAMED_WEIGHTS["paper"].stat().st_size <= 12e6


def test_a_file_named_paper_comes_first_and_a_folder_does_not(bundled, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("paper").mkdir()
    assert load_model("paper").fingerprint == PAPER_FINGERPRINT
    Path("paper").rmdir()
    bundled.save("paper")
    assert load_model("paper").fingerprint == bundled.fingerprint


def test_it_passes_every_row_of_table_2_on_official_images(paper, official):
    assert evaluate(paper, official / "CLEVR_v1.0", "train", render=False)["ap_3d"] > 86.08


def test_a_long_chain_is_as_accurate_as_a_short_one(paper, generated):
    short = evaluate(paper, generated, limit=4, render=False, steps=4)
    long = evaluate(paper, generated, limit=4, render=False, steps=100)
    assert long["ap_3d"] > short["ap_3d"] - 10
    assert long["position_error"] < 0.04


def mean_colors(image, truth):
    """The mean colour ``[N, 3]`` over the middle of each true box that can be seen."""
    boxes = truth.scene.boxes[None].float()
    projection = truth.camera.projection()[None]
    whole = dp_kernels.rasterize_pillars(boxes, boxes, boxes[:, 0], projection, SIZE).mask[0]
    boxes[..., 3:6] *= 0.5
    middle = dp_kernels.rasterize_pillars(boxes, boxes, boxes[:, 0], projection, SIZE).mask[0]
    masks = [(whole == i) & (middle == i) for i in range(boxes.shape[1])]
    return torch.stack([image[:, mask].mean(dim=1) for mask in masks if mask.sum() > 20])


def test_renders_show_each_object_in_its_colour_and_place(paper, generated, monkeypatch):
    monkeypatch.setattr("diffpillars.datasets.clevr.evaluation.SAMPLES", 4)
    data = Clevr(generated, "val")
    errors = {"reconstruction": [], "moved": [], "new_view": []}
    for index in range(6):
        scene = paper.reconstruct(data[index].image, data[index].camera)
        edits = true_edits(data.records[index], scene, SIZE, paper.device)
        for kind, found in errors.items():
            edited, truth = edits[kind]
            difference = mean_colors(paper.render(edited), truth) - mean_colors(truth.image, truth)
            found.append(difference.abs().amax(dim=1))
    for kind, found in errors.items():
        assert torch.cat(found).median() < 0.06, kind
        assert (torch.cat(found) < 0.12).float().mean() > 0.85, kind


def test_another_seed_gives_another_picture_of_the_same_scene(paper, generated):
    sample = Clevr(generated, "val")[0]
    scene = paper.reconstruct(sample.image, sample.camera)
    first = paper.render(scene, seed=0)
    second = paper.render(scene, seed=1)
    assert torch.equal(first, paper.render(scene, seed=0))
    assert (first - second).abs().max() > 0.05
    assert (mean_colors(first, sample) - mean_colors(second, sample)).abs().mean() < 0.04


def test_the_commands_take_the_name(cli):
    assert "Found" in cli("demo --weights paper --steps 2 --out demo")
    cli("detect a.png --weights paper --steps 2 --out scenes")
    assert Scene.load("scenes/a.json").weights == PAPER_FINGERPRINT
    cli("render scenes/a.json --weights paper --steps 2 --orbit 30 --out pictures")
    assert Path("pictures/a.png").exists()
    assert 'the weights "paper"' in cli("render scenes/a.json --out others", fails=True)


@pytest.mark.usefixtures("no_log_pictures")
def test_a_run_whose_networks_output_the_mean_resumes_as_it_began(cli, generated):
    line = f"train {SHRUNK.replace('clevr-small', 'clevr-paper')} --split val --out run"
    released = [
        f"--model.{part}.output mean --model.{part}.timestep-power 1"
        for part in ("detector", "renderer")
    ]
    cli(f"{line} --steps 1 --model.losses.layout 1 {' '.join(released)} --data", generated)
    before = load_model(Path("run", WEIGHTS))
    cli(f"{line} --steps 2 --resume --data", generated)
    after = load_model(Path("run", WEIGHTS))
    assert after.config == before.config
    assert after.fingerprint != before.fingerprint

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from diffpillars import Prediction, Scene, load_image
from diffpillars.api.demo import DEMO_IMAGE
from diffpillars.cli import COMMANDS, main
from diffpillars.datasets.clevr.dataset import Clevr
from diffpillars.io.weights import BUNDLED_WEIGHTS
from diffpillars.metrics.scenes import SceneEvaluator
from diffpillars.runtime.devices import choose_device
from dp_kernels._core.native import CUDA
from tests.kernels.calls import RecordedOps

pytestmark = pytest.mark.usefixtures("no_log_pictures")

TRAIN = "train clevr-tiny --no-imagenet --model.image-size 48 32 --training.batch-size 2"


def test_the_demo_runs_on_the_native_kernels(cli):
    with RecordedOps() as record:
        assert "Found 7 objects" in cli("demo --out shown")
    assert load_image("shown/demo.png").shape == (3, 620, 1600)
    assert not Scene.load("shown/scene.json").camera.estimated
    used = {op.overloadpacket.__name__ for op, _ in record.calls}
    assert used == {
        "frustum_to_bev",
        "window_attention",
        "group_norm",
        "nms_by_overlap",
        "trace_surfaces",
    }
    kernels = json.loads(cli("info --json"))["kernels"]
    assert all(kernels[op.replace("nms_by_overlap", "batched_nms_3d")]["in_use"] for op in used)
    assert re.search(r"frustum_to_bev +native C\+\+", cli("info"))


def test_detect_then_render_scores_as_evaluate_says(cli, generated, bundled):
    figures = json.loads(cli("evaluate --json --edits 0 --data", generated))
    assert figures["ap_3d"] >= 97 and figures["psnr"] >= 31 and figures["psnr_objects"] >= 27

    assert "estimated" not in cli("detect --out scenes --data", generated)
    cli("render --out pictures", *Path("scenes").iterdir())
    dataset, renderer = Clevr(generated, "val"), SimpleNamespace()
    evaluator = SceneEvaluator(bundled, renderer)
    for path, sample in zip(dataset.paths, dataset, strict=True):
        renderer.render = lambda _, path=path: load_image(f"pictures/{path.name}")
        evaluator.update(sample, Prediction(Scene.load(f"scenes/{path.stem}.json"), None))
    for name in ("ap_bev", "ap_3d", "psnr", "psnr_objects", "ssim", "ssim_objects"):
        assert evaluator.compute()[name] == pytest.approx(figures[name], abs=0.01)
    table = cli("evaluate --no-render --data", generated)
    assert f"{figures['ap_3d']:.2f}" in table and "psnr" not in table


def test_edits_score_near_reconstruction_and_far_above_their_floors(cli, generated):
    figures = json.loads(cli("evaluate --json --limit 5 --data", generated))
    edits = figures["edits"]
    assert figures["edited_scenes"] == 5 and len(edits) == 4
    assert edits["reconstruction"]["unedited_input"]["psnr"] > 33  # two traces of one scene
    for kind in ("moved", "removed", "new_view"):
        rows = edits[kind]
        assert rows["model"]["psnr"] > edits["reconstruction"]["model"]["psnr"] - 2
        for floor in (rows["unedited_input"], rows["mean_image"]):
            assert rows["model"]["psnr_objects"] > floor["psnr_objects"] + 8
            assert rows["model"]["ssim_objects"] > floor["ssim_objects"] + 0.1
    assert re.search(r"new view +model +\d", cli("evaluate --limit 1 --data", generated))


@pytest.mark.slow
def test_the_bundled_weights_meet_their_targets_on_official_images(cli, official):
    line = "evaluate --split train --json"
    figures = json.loads(cli(f"{line} --no-render --data", official / "CLEVR_v1.0"))
    assert figures["images"] == 200 and min(figures["ap_bev"], figures["ap_3d"]) >= 97
    assert figures["classes"]["cube"]["ap_3d"] >= 95
    figures = json.loads(cli(f"{line} --limit 20 --data", official / "CLEVR_v1.0"))
    assert figures["psnr"] >= 31 and figures["psnr_objects"] >= 27 and not figures["edits"]


@pytest.mark.parametrize(
    "line",
    [
        "demo",
        "detect a.png",
        "render a.json",
        "generate --count 1 --width 48 --height 32",
        f"{TRAIN} --training.steps 1",
    ],
)
def test_no_command_overwrites_unless_told_to(cli, line):
    cli("detect a.png --out .")
    cli(f"{line} --out work")
    files = [path for path in Path("work").rglob("*") if path.is_file()]
    for path in files:
        path.write_text("mine")
    assert "already exists" in cli(f"{line} --out work", fails=True)
    assert all(path.read_text() == "mine" for path in files)
    cli(f"{line} --out work --overwrite")
    assert not any(path.exists() and path.read_bytes() == b"mine" for path in files)


def test_a_gpu_without_its_kernels_is_passed_over_aloud(cli, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    for kernel in ("CudaKernel", "TritonKernel"):
        monkeypatch.setattr(f"dp_kernels.dispatch.{kernel}.gpu", CUDA._replace(is_installed=False))
    assert choose_device("auto").type == "cpu"
    assert "Using the CPU" in capsys.readouterr().err
    assert "kernel is not installed" in cli("demo --device cuda", fails=True)


def test_train_resume_and_use(cli, generated):
    line = f"{TRAIN} --out run --split val"
    assert "Trained 2 steps" in cli(f"{line} --training.steps 2 --data", generated)
    assert "freshly traced" in cli(f"{line} --training.steps 3 --resume", fails=True)
    assert "Trained 3 steps" in cli(f"{line} --training.steps 3 --resume --data", generated)
    wrong = "--overwrite --model.layout.classes box ball can"
    assert "do not suit the classes box" in cli(f"{line} {wrong}", fails=True)
    cli("detect a.png --out . --weights run/weights.safetensors")
    cli("render a.json --out new --weights run/weights.safetensors --sampler ancestral --steps 3")
    assert load_image("new/a.png").shape == (3, 320, 480)
    assert "made by weights" in cli("render a.json --out other", fails=True)
    assert "no model config" in cli("demo --weights run/checkpoint.safetensors", fails=True)


@pytest.mark.parametrize("damage", ["missing", "empty", "truncated", "text", "folder", "pickle"])
@pytest.mark.parametrize(
    ("kind", "line"),
    [
        ("image", "detect bad"),
        ("scene file", "render a.json bad"),
        ("weights file", "detect a.png --weights bad"),
    ],
)
def test_a_bad_file_gives_one_error_and_writes_nothing(cli, kind, line, damage, bundled):
    bundled.reconstruct(DEMO_IMAGE).save("a.json")
    good = {"image": DEMO_IMAGE, "scene file": Path("a.json"), "weights file": BUNDLED_WEIGHTS}[
        kind
    ]
    data = good.read_bytes()
    contents = {"empty": b"", "truncated": data[: len(data) // 2], "text": b"[1, 2]\n"}
    if damage in contents:
        Path("bad").write_bytes(contents[damage])
    elif damage == "folder":
        Path("bad").mkdir()
    elif damage == "pickle":
        torch.save({"weight": torch.ones(3)}, "bad")
    assert f"cannot read {kind} bad: " in cli(f"{line} --out work", fails=True)
    assert not Path("work").exists()


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("detect --out work", "either image files or --data"),
        ("detect a.png other/a.jpg --out work", "2 inputs would all be written"),
        ("detect a.png --out work --steps 0", "error: steps must be between 1 and 1000"),
        ("detect a.png --out work --device tpu", "no device 'tpu'"),
        ("detect a.png --out a.png/in", "a.png is not a writable folder"),
        ("evaluate --data nowhere", "nowhere is not a folder"),
        ("evaluate --data .", "scenes/CLEVR_val_scenes.json"),
        ("generate --out work --split ../up", "--split may hold"),
        ("generate --out work --count 0", "count must be at least 1"),
        ("generate --out work --width 0", "0 x 320"),
        ("generate --out work --objects 3 16", "within 0 to 15"),
        ("generate --out work --continuous 2", "continuous must be between"),
        (f"{TRAIN} --init nothing", "weights file nothing: no such file"),
        ("ablate clevr-tiny", "give --test-data"),
    ],
)
def test_mistakes_in_options(cli, line, says):
    assert says in cli(line, fails=True)


@pytest.mark.parametrize(
    ("option", "says"),
    [
        ("--training.steps 0", "steps must be at least 1"),
        ("--model.encoder.bins.count 0", "count must be a positive integer"),
        ("--model.layout.gains 0 1 1", "must be positive"),
        ("--model.encoder.aspp-rates 0", "must be positive"),
        (f"--training.seed {2**64}", "seed must be between"),
        ("--model.renderer.unet.widths 12", "multiples of 8"),
    ],
)
def test_mistakes_in_a_recipe(option, says, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train", "clevr-tiny", *option.split()])
    assert says in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize("command", COMMANDS)
def test_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"diffpillars {command}" in capsys.readouterr().out


def test_check_prints_a_table_and_fails_with_a_wrong_kernel(cli, monkeypatch, capsys):
    line = "check --device cpu --ops group_norm nms_center"
    assert "3 checks passed" in cli(line) and torch.__version__.split("+")[0] in cli(line)
    rows = json.loads(cli(f"{line} --json"))["checks"]
    assert [(row["op"], row["dtype"], row["status"]) for row in rows] == [
        ("group_norm", "float32", "ok"),
        ("group_norm", "bfloat16", "ok"),
        ("nms_center", "float32", "ok"),
    ]
    assert "--ops takes some of" in cli("check --ops iou", fails=True)
    monkeypatch.setattr(
        "dp_kernels.reference.group_norm", lambda x, groups, weight, bias: x * weight[0] + bias[0]
    )
    assert main(line.split()) == 1
    out, err = capsys.readouterr()
    assert out.count("FAILED") == 2 and "2 of 3 checks failed: group_norm on cpu" in err

"""The commands, from start to end on `cuda`."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from diffpillars import Scene, load_image, load_model
from diffpillars.training.folder import CHECKPOINT, WEIGHTS
from tests.model.helpers import SHRUNK

pytestmark = pytest.mark.gpu


@pytest.fixture
def convolved():
    """The dtypes that convolutions give on a GPU, each with whether cuDNN times its algorithms."""
    seen = set()

    def note(module, inputs, output):
        if isinstance(module, torch.nn.Conv2d) and output.is_cuda:
            seen.add((output.dtype, torch.backends.cudnn.benchmark))

    torch.backends.cudnn.benchmark = False
    with torch.nn.modules.module.register_module_forward_hook(note):
        yield seen


def test_the_demo_runs_as_the_benchmarks_do_and_finds_the_cpus_scene(cli, convolved):
    assert "objects on cuda" in cli("demo --out gpu")
    assert convolved == {(torch.bfloat16, True)}
    cli("detect a.png --camera gpu/scene.json --out cpu --device cpu")
    on_gpu, on_cpu = Scene.load("gpu/scene.json"), Scene.load("cpu/a.json")
    assert sorted(on_gpu.labels) == sorted(on_cpu.labels)
    assert torch.cdist(on_gpu.boxes[:, :6], on_cpu.boxes[:, :6]).amin(dim=1).max() < 0.03
    assert load_image("gpu/demo.png").std() > 0.05


def test_generate_detect_render_and_evaluate(cli, convolved):
    cli("generate --out data --split val --count 2 --width 192 --height 128 --device cuda")
    cli("detect --data data --out found --pictures --device cuda --precision fp32")
    assert convolved == {(torch.float32, True)}
    cli("render found/CLEVR_val_000000.json --orbit 20 --steps 9 --out drawn --device cuda")
    assert load_image("drawn/CLEVR_val_000000.png").shape == (3, 128, 192)
    figures = json.loads(cli("evaluate --data data --edits 1 --json --device cuda"))
    assert figures["ap_3d"] > 95 and figures["psnr"] > 28 and figures["edits"]


def test_the_official_images(cli, official):
    line = "evaluate --split train --limit 6 --no-render --json --device cuda --data"
    figures = json.loads(cli(line, official / "CLEVR_v1.0"))
    assert figures["ap_3d"] > 95


def test_workers_and_a_graph_change_no_result_of_training(cli):
    line = f"train {SHRUNK.replace('cpu', 'cuda')} --training.batch-size 4 --training.steps 6"
    cli(f"{line} --out plain --workers 0 --cuda-graph False")
    cli(f"{line} --out fast")
    name = "model.renderer.unet.head.weight"
    plain, fast = (load_file(Path(run, CHECKPOINT))[name] for run in ("plain", "fast"))
    assert_close(fast, plain, rtol=0, atol=2e-5)
    assert load_model(Path("fast", WEIGHTS)).config.image_size == (48, 32)


@pytest.mark.parametrize(
    "preset", ["overfit-caddn", "overfit-did-m3d --bca", "overfit-gupnet --model.published"]
)
def test_the_detectors_train_and_detect(preset, cli, painted):
    options = "--no-imagenet --training.steps 1 --training.batch-size 2 --model.image-size 128 64"
    cli(f"train {preset} {options} --device cuda --out run --data", painted)
    cli(
        f"detect --weights run/{WEIGHTS} --split train --pictures --device cuda --out found --data",
        painted,
    )
    assert len(list(Path("found/data").iterdir())) == 2


def test_baam_trains_detects_and_is_scored(cli):
    cli("streets --out streets --split val --count 1")
    cli("train streets-baam --training.steps 1 --training.batch-size 2 --device cuda --out run")
    model = f"--weights run/{WEIGHTS} --data streets --device cuda"
    cli(f"detect {model} --out found")
    assert len(list(Path("found/car_poses").iterdir())) == 1
    assert json.loads(cli(f"evaluate {model} --json"))


def test_info_and_check_name_the_gpu(cli):
    name = torch.cuda.get_device_name()
    assert json.loads(cli("info --json"))["device"] == name
    table = cli("check --ops box_giou_3d group_norm")
    assert name in table and table.count("| cuda:0 ") == table.count("| cpu ") == 3


def test_a_graphed_run_validates_and_goes_on(cli):
    small = "--model.image-size 96 64 --training.batch-size 2 --no-imagenet --workers 0"
    validated = "--steps 4 --eval-every 3 --val-limit 2"
    cli(f"train clevr-dd3d {small} {validated} --cuda-graph True --out run")
    lines = [json.loads(line) for line in Path("run/log.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines if line["event"] == "validation"] == [3, 4]
    assert load_model("run/best.safetensors", "cuda").infers_in_bf16

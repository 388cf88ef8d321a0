"""Runs that are stopped, killed, shared between processes, or fed a user's own images."""

import json
import os
import random
import shlex
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from diffpillars import DiffusionPillars, InputError, evaluate, load_model, save_image
from diffpillars.datasets.clevr.dataset import Clevr
from diffpillars.datasets.scene_folder import SceneFolder
from diffpillars.training.distributed import ProcessGroup
from diffpillars.training.folder import BEST, CHECKPOINT, WEIGHTS
from tests import ROOT
from tests.model.helpers import WHOLE_BACKBONE, forked, miniature, start
from tests.model.own_classes import Crates
from tests.model.training.test_accumulation import Regressor, stepped


def launch(*arguments):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    return subprocess.Popen(
        [sys.executable, *arguments],
        env=environment,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def interrupted(process, checkpoint, number, delay):
    """Sends the signal this long after the checkpoint next changes. Returns standard error."""

    def version():
        return checkpoint.exists() and checkpoint.stat().st_mtime_ns

    before = version()
    while version() == before:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)
    time.sleep(delay)
    os.killpg(process.pid, number)  # as a terminal or a scheduler does, workers included
    return process.communicate()[1]


def test_a_run_that_is_killed_and_stopped_ends_as_an_unbroken_one(tmp_path, capfd):
    def line(folder, every, workers):
        options = f"--training.steps 16 --training.checkpoint-every {every} --workers {workers}"
        return f"train {WHOLE_BACKBONE} {options} --resume --out '{tmp_path / folder}'"

    def train(*options):
        return launch("-m", "diffpillars", *shlex.split(line(*options)))

    whole, checkpoint = forked(line("whole", 99, 0)), tmp_path / "broken" / CHECKPOINT
    interrupted(train("broken", 2, 1), checkpoint, signal.SIGKILL, random.Random(0).uniform(0, 0.5))
    stopped = train("broken", 5, 2)
    said = interrupted(stopped, checkpoint, signal.SIGTERM, 0)
    assert stopped.returncode == 143 and "and saved it" in said
    last = forked(line("broken", 99, 1))
    last.join()
    whole.join()
    step = said.split("Stopped at step ")[1].split(",")[0]
    assert f"from step {step} in" in capfd.readouterr().err
    assert last.exitcode == whole.exitcode == 0
    for name in (CHECKPOINT, WEIGHTS):
        assert_close(
            *(load_file(tmp_path / run / name) for run in ("whole", "broken")), rtol=0, atol=0
        )


def test_two_processes_stay_in_step_on_different_data(tmp_path):
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    process = launch(*torchrun.split(), "-m", "tests.model.distributed_process", tmp_path)
    said = process.communicate()[1]
    assert process.returncode == 0, said
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    assert first["steps"] == second["steps"] == [2, 4]  # only the second was asked to stop
    assert_close(first["parameters"], second["parameters"], rtol=0, atol=0)
    assert_close(first["parameters"], first["unbroken"], rtol=0, atol=0)
    assert_close(first["gans"], second["gans"], rtol=0, atol=0)
    assert first["agreements"] == second["agreements"] == [True, False]
    assert not torch.equal(first["images"], second["images"])
    assert first["failure"] == second["failure"] and "is nan at step 5" in first["failure"]
    assert {path.name for path in (tmp_path / "run").iterdir()} == {
        CHECKPOINT,
        WEIGHTS,
        "tensorboard",
        "log.jsonl",
    }

    torch.manual_seed(0)
    regressor = Regressor()
    alone, _ = stepped(regressor, regressor.collate([*Crates(8)]), optimizer="sgd")
    assert_close(first["accumulated"], alone.state_dict(), rtol=0, atol=1e-7)
    assert first["exchanges"] == 1

    # Each scores its own share with the first's weights, and the second's callback stops both.
    assert (first["reads"], second["reads"]) == ([*range(0, 37, 2)], [*range(1, 37, 2)])
    assert first["metrics"] == second["metrics"] and len(first["metrics"]) == 3
    best = evaluate(load_model(tmp_path / "validated" / BEST), Crates(37, seed=1))
    assert first["metrics"][1]["position_error"] == pytest.approx(best["position_error"], rel=1e-6)


def test_the_processes_shares_make_up_the_batch():
    _, alone = start(miniature(batch_size=4), scenes=9)
    shares = [replace(alone, group=ProcessGroup(rank, 2))(1).projections for rank in (0, 1)]
    assert torch.equal(torch.stack(shares, dim=1).flatten(0, 1), alone(1).projections)
    with pytest.raises(InputError, match="does not divide among 3"):
        replace(alone, group=ProcessGroup(0, 3))


@pytest.fixture
def own(cli, generated):
    """Three posed images in mine/train, with boxes of other classes, and one second view."""
    samples, names = (
        Clevr(generated, "val"),
        {"cube": "crate", "sphere": "ball", "cylinder": "ball"},
    )
    views = {
        f"shot {i}.v2{suffix}": samples.read(i)
        for i, suffix in enumerate((".png", ".JPG", ".webp"))
    }
    for name, view in (views | {"edits/shot 0.v2.png": samples[0].edit}).items():
        path = Path("mine/train", name)
        save_image(view.image, path)
        objects = [{"label": names[item.label], "box": item.box} for item in view.scene.objects]
        fields = {"format_version": 1, "camera": vars(view.camera), "objects": objects}
        path.with_suffix(".json").write_text(json.dumps(fields), encoding="utf-8-sig")
    Path("mine/train/notes.txt").write_text("ignored")
    return Path("mine/train")


OWN = f"train {WHOLE_BACKBONE} --data mine --out run --training.steps 1"
CLASSES = "--model.layout.classes crate ball --model.layout.symmetry 4 0 --model.solids.bevels 0 1"


def test_training_on_ones_own_images(cli, own, bundled):
    assert [sample.edit is not None for sample in SceneFolder("mine", "train")] == [
        True,
        False,
        False,
    ]
    assert "unknown label 'ball'" in cli(OWN, fails=True)
    elsewhere = "--model.encoder.grid.lower 5 5 0 --model.encoder.grid.upper 9 9 2"
    assert "outside the grid" in cli(f"{OWN} {CLASSES} {elsewhere}", fails=True)
    assert "behind --model" in cli(f"{OWN} {CLASSES} --model.solids.backdrop 0 -9 1", fails=True)
    cli(f"{OWN} {CLASSES} --init bundled")
    tuned = DiffusionPillars.from_pretrained(f"run/{WEIGHTS}")
    assert_close(*(m.encoder.backbone.conv1.weight for m in (tuned, bundled)), rtol=0, atol=1e-3)

    using = f"--data mine --split train --weights run/{WEIGHTS}"
    assert json.loads(cli(f"evaluate --json {using}"))["classes"].keys() == {"ball", "crate"}
    cli(f"detect {using} --out found")
    assert Path("found/shot 1.v2.json").exists()


@pytest.mark.parametrize(
    ("spoil", "says"),
    [
        (lambda d: (d / "shot 1.v2.json").unlink(), "has no scene file"),
        (lambda d: (d / "shot 1.v2.JPG").unlink(), "has no image"),
        (
            lambda d: save_image(torch.zeros(3, 128, 192), d / "shot 0.v2.jpg"),
            "share one scene file",
        ),
        (
            lambda d: save_image(torch.zeros(3, 9, 9), d / "shot 0.v2.png"),
            "it is 9 x 9, but its camera",
        ),
        (
            lambda d: [p.rename(p.with_stem("x")) for p in [*(d / "edits").iterdir()]],
            "first objects",
        ),
    ],
)
def test_faults_in_ones_own_images(own, spoil, says):
    spoil(own)
    with pytest.raises(InputError, match=says):
        SceneFolder("mine", "train")[0]

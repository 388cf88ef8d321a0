"""The programs in examples/ run as users start them, and do what they say."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests import ROOT

pytestmark = pytest.mark.slow
TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"


def run(name, folder, launcher=""):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, *launcher.split(), ROOT / "examples" / name]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if "cannot fetch timm" in done.stderr:
        pytest.skip("ImageNet's weights cannot be downloaded")
    assert done.returncode == 0, done.stderr
    return done.stdout


def validated_aps(folder):
    lines = map(json.loads, (folder / "log.jsonl").read_text().splitlines())
    return [line["val/ap_3d"] for line in lines if line["event"] == "validation"]


def test_fine_tuning_learns_new_classes(tmp_path):
    table = run("fine_tune.py", tmp_path)
    best = max(validated_aps(tmp_path / "runs/fine-tune"))
    assert best > 70 and re.search(rf"mean +[\d.]+ +{best:.2f}", table) and "pallet" in table


def test_two_processes_under_accelerate_keep_equal_weights(tmp_path):
    said = run("accelerate_loop.py", tmp_path, TORCHRUN)
    losses = [*map(float, re.findall(r"loss (\S+)", said))]
    assert "The weights of 2 processes differ by 0." in said.splitlines()
    assert sum(losses[-5:]) < sum(losses[:5]) / 2


def test_six_cameras_overfit(tmp_path):
    assert "16 of 16" in run("six_cameras.py", tmp_path)
    assert validated_aps(tmp_path / "runs/six-cameras")[-1] == 100

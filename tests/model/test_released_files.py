"""Files that version 0.4.0 wrote, in format version 1, still open and resume."""

import hashlib
import io
import json
import os
import shlex
import subprocess
import sys
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from diffpillars import Clevr, Scene, build_model, load_model, preset
from diffpillars.files import read_tensors, write_tensors
from diffpillars.models.weights import _fingerprint, renamed
from diffpillars.training.checkpoint import load_checkpoint, save_checkpoint
from diffpillars.training.folder import CHECKPOINT, WEIGHTS
from diffpillars.training.state import TrainState

RELEASE = "3fa9ca5"
ROOT = Path(__file__).parents[2]


def extract_release(folder):
    """Writes the released package into the folder. Returns False if git does not have it."""
    archive = subprocess.run(
        f"git archive {RELEASE} diffpillars", shell=True, cwd=ROOT, capture_output=True
    )
    if archive.returncode == 0:
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(folder, filter="data")
    return archive.returncode == 0


def as_version_1(model, tensors):
    """The tensors under their old names."""
    names = {new: old for old, new in model.version_1_names.items()}
    return renamed(tensors, names)


@pytest.mark.parametrize(
    ("name", "digest"),
    [
        ("clevr-small", "d450eeb3305259b0"),
        ("clevr-tiny", "92c1e4cfe39a1d6f"),
        ("clevr-paper", "238bc83fe52f556b"),
        ("kitti-caddn", "d0cf6289688d14ff"),
        ("kitti-deviant", "20b5f0b1601725ff"),
        ("kitti-did-m3d", "6467a95ef21a4ca8"),
        ("apollo-baam", "3068c69cf859312a"),
    ],
)
def test_every_tensor_has_its_released_name_and_place(name, digest):
    """The digests are of the release's own models. Its checkpoints number state by this order."""
    unpublished = {"model.published": False} if name.startswith("kitti") else {}
    unpublished |= {"model.encoder.deeplab_head": False} if name == "kitti-caddn" else {}
    config = preset(name).override(unpublished).model
    with torch.device("meta"):
        model = build_model(replace(config, bca=True) if hasattr(config, "bca") else config)
    parts = dict(model.named_parameters()), model.state_dict()
    names = [name for part in parts for name in as_version_1(model, part)]
    assert hashlib.sha256(" ".join(names).encode()).hexdigest().startswith(digest)


def test_version_1_weights_get_todays_names_and_lose_their_presets_cap(tmp_path):
    config = preset("clevr-did-m3d").model
    (model := build_model(replace(config, max_objects=16))).save(tmp_path / "new")
    tensors, metadata = read_tensors(tmp_path / "new", 2)
    old = as_version_1(model, tensors)
    assert old.keys() != tensors.keys()
    metadata |= {"format_version": 1, "fingerprint": _fingerprint(old)}
    write_tensors(tmp_path / "old", old, **metadata)
    loaded = load_model(tmp_path / "old")
    assert loaded.config == config and loaded.fingerprint == metadata["fingerprint"]
    assert_close(loaded.state_dict(), load_model(tmp_path / "new").state_dict(), rtol=0, atol=0)


def test_a_version_1_checkpoint_gives_each_parameter_its_own_state(tmp_path):
    recipe = preset("clevr-did-m3d")
    saved, loaded = (TrainState(build_model(recipe.model), recipe.training) for _ in "ab")
    (optimizer,) = saved.optimizers.values()
    for tensor in optimizer.state_dict().values():
        tensor.uniform_()
    save_checkpoint(saved, tmp_path / "new")
    tensors, metadata = read_tensors(tmp_path / "new", 2)
    assert tensors["optimizer.heatmap.0.bias.exp_avg"].shape == saved.model.heatmap[0].bias.shape

    old = {n.replace("ema.", "average.", 1): t for n, t in tensors.items() if n[0] != "o"}
    old = as_version_1(saved.model, old)
    for i, moments in enumerate(optimizer.adam.state):
        old |= {f"optimizer.{i}.{name}": moment for name, moment in moments.items()}
    old |= {f"muon.{i}": momentum for i, momentum in enumerate(optimizer.muon.momenta)}
    write_tensors(tmp_path / "old", old, **metadata | {"format_version": 1})
    load_checkpoint(loaded, tmp_path / "old")
    save_checkpoint(loaded, tmp_path / "again")
    assert_close(load_file(tmp_path / "again"), tensors, rtol=0, atol=0)


COMMON = "--no-imagenet --device cpu --training.batch-size 2 --training.precision fp32"
RUNS = {
    "pillars": "clevr-small --data clevr --model.image-size 48 32",
    "caddn": "clevr-caddn --data clevr --model.image-size 96 64 --training.optimizer adamw",
    "gupnet": "clevr-gupnet --bca --data clevr --model.image-size 96 64 --model.task-periods 0",
    "deviant": "clevr-deviant --model.image-size 96 64 --model.task-periods 0",
    "did-m3d": "clevr-did-m3d --bca --model.image-size 96 64 --model.task-periods 0",
    "baam": "streets-baam --data streets --model.shape-head divided",
}
RELEASED_SCRIPT = """
import json, shlex, shutil, sys
from diffpillars.cli import main
for line in json.loads(sys.argv[1]):
    assert main(shlex.split(line)) == 0, line
    if line.endswith("steps 2"):
        shutil.copytree(name := line.split("--out ")[1].split()[0], f"ours/{name}")
"""


@pytest.mark.slow
def test_what_the_release_itself_writes_opens_and_resumes(cli, tmp_path, bundled):
    """The released model package runs on today's kernels, and goes on for two more steps too."""
    if not extract_release(tmp_path / "release"):
        pytest.skip("needs the last release's commit")
    Path("release/dp_kernels").symlink_to(ROOT / "dp_kernels")
    train = {x: f"train {line} {COMMON} --training.decay-share 0" for x, line in RUNS.items()}
    lines = [
        "generate --out clevr --count 4 --width 96 --height 64 --edits --samples 2",
        "streets --out streets --count 2",
        "detect a.png --out scenes",
        *(
            f"{line} --resume --out {x} --training.steps {n}"
            for x, line in train.items()
            for n in (2, 4)
        ),
    ]
    done = subprocess.run(
        [sys.executable, "-c", RELEASED_SCRIPT, json.dumps(lines)],
        env=os.environ | {"PYTHONPATH": str(tmp_path / "release")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr

    assert Clevr("clevr", "train")[3].edit and bundled.render(Scene.load("scenes/a.json")).any()
    for name, line in train.items():
        assert read_tensors(Path("ours", name, CHECKPOINT), 1)[1]["step"] == "2"
        halfway = load_model(f"ours/{name}/{WEIGHTS}")
        cli(
            shlex.join([*shlex.split(line), "--resume", "--out", f"ours/{name}"]),
            "--training.steps",
            4,
        )
        start, ours, theirs = (
            torch.cat([p.flatten() for p in model.parameters()])
            for model in (halfway, *(load_model(Path(x, name, WEIGHTS)) for x in ("ours", ".")))
        )
        assert (ours - theirs).norm() < 0.05 * (theirs - start).norm(), name

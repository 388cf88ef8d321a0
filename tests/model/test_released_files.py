"""Files that released versions wrote still open and resume."""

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
from torch.testing import assert_close

from diffpillars import Apollo, Clevr, Sample, Scene, build_model, load_image, load_model, preset
from diffpillars.datasets.apollo.mesh_files import read_mesh
from diffpillars.files import read_tensors
from diffpillars.metrics.images import quality
from diffpillars.models.weights import renamed
from diffpillars.structures.scene import MAX_OBJECTS
from diffpillars.training.checkpoint import load_checkpoint
from diffpillars.training.folder import CHECKPOINT, WEIGHTS
from tests.model.released import RUNS, digest, last_losses, state_digests, unpack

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
    ("name", "start"),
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
def test_every_tensor_has_its_released_name_and_place(name, start):
    """The digests are of the release's own models. Its checkpoints number state by this order."""
    unpublished = {"model.published": False} if name.startswith("kitti") else {}
    unpublished |= {"model.encoder.deeplab_head": False} if name == "kitti-caddn" else {}
    config = preset(name).override(unpublished).model
    with torch.device("meta"):
        model = build_model(replace(config, bca=True) if hasattr(config, "bca") else config)
    parts = dict(model.named_parameters()), model.state_dict()
    names = [name for part in parts for name in as_version_1(model, part)]
    assert hashlib.sha256(" ".join(names).encode()).hexdigest().startswith(start)


@pytest.mark.parametrize(("commit", "name"), [(x, name) for x in RUNS for name in RUNS[x]])
def test_a_released_run_opens_and_resumes(commit, name, cli, monkeypatch):
    expected = unpack(commit, name)
    model = load_model(f"{name}/{WEIGHTS}")
    assert digest(model.state_dict().values()) == expected["weights"]
    assert not model.trained_in_bf16
    loaded = []

    def load_and_note(state, *args):
        load_checkpoint(state, *args)
        loaded.append(state_digests(state))

    monkeypatch.setattr("diffpillars.training.run.load_checkpoint", load_and_note)
    monkeypatch.setattr(type(model), "visualize", lambda *_: None)  # which takes seconds
    cli(f"{expected['line']} --out {name} --resume --training.steps 3")
    assert loaded == [expected["state"]]
    assert last_losses(name) == pytest.approx(expected["third_losses"], rel=1e-3)


def test_version_1_weights_lose_their_presets_cap(cli):
    unpack("3fa9ca5", "did-m3d")
    assert '"max_objects":16' in read_tensors(Path("did-m3d", WEIGHTS), 1)[1]["config"]
    assert load_model(f"did-m3d/{WEIGHTS}").config.max_objects == MAX_OBJECTS


@pytest.mark.parametrize("commit", RUNS)
def test_released_scenes_and_generated_data_open_whole(commit, cli, bundled):
    unpack(commit)
    scene = Scene.load("scenes/demo.json")
    assert len(scene.objects) == 7
    assert quality(bundled.render(scene), Sample.from_scene(load_image("a.png"), scene)).psnr > 33

    records = json.loads(Path("clevr/scenes/CLEVR_train_scenes.json").read_text())["scenes"]
    for sample, record in zip(Clevr("clevr", "train", True), records, strict=True):
        objects = record["objects"]
        assert sample.scene.labels == [item["shape"] for item in objects]
        centers = torch.tensor([item["3d_coords"] for item in objects])
        assert_close(sample.instances.boxes[:, :2].float(), centers[:, :2])
        assert sample.image.shape == sample.edit.image.shape == (3, *sample.depth.shape)

    streets = Apollo("streets", "train")
    assert len(streets) == 2
    for index, path in enumerate(sorted(Path("streets/train/car_poses").iterdir())):
        cars = json.loads(path.read_text())
        found = streets[index].instances
        assert found.ids.tolist() == [car["car_id"] for car in cars]
        assert_close(found.poses.float(), torch.tensor([car["pose"] for car in cars]))
    assert read_mesh(Path("car.obj")).vertices.shape == (1352, 3)


COMMON = "--no-imagenet --device cpu --training.batch-size 2 --training.precision fp32"
FULL_RUNS = {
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
    train = {x: f"train {line} {COMMON} --training.decay-share 0" for x, line in FULL_RUNS.items()}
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

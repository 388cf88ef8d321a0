"""A damaged checkpoint, weights file or published checkpoint is refused, and replaces nothing."""

import json
import zipfile
from pathlib import Path

import pytest
import torch
from torch.utils import serialization

import diffpillars
from diffpillars import InputError, Recipe, TrainConfig, load_model
from diffpillars.files import read_tensors
from diffpillars.models.releases import Release
from diffpillars.training.folder import CHECKPOINT, WEIGHTS
from tests.model.habits import Plain
from tests.model.own_classes import Crates, FinderConfig
from tests.model.released import unpack

QUICK = {"data": Crates(2), "device": "cpu", "batch_size": 2, "steps": 2, "resume": True}


def place_of(data, name):
    """The range of a tensor's bytes in a safetensors file."""
    start = 8 + int.from_bytes(data[:8], "little")
    first, end = json.loads(data[8:start])[name]["data_offsets"]
    return range(start + first, start + end)


def overwritten(data, start, new):
    return data[:start] + new + data[start + len(new) :]


def without_digest(path):
    """Makes a file one of an earlier release, by renaming its digest."""
    path.write_bytes(path.read_bytes().replace(b'"digest"', b'"unused"'))


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Trains a tiny model in `tmp_path`, or resumes it."""
    monkeypatch.setattr("tests.model.own_classes.CrateFinder.visualize", lambda *_: None)

    def train():
        return diffpillars.train(Recipe(FinderConfig(2), TrainConfig()), out=tmp_path, **QUICK)

    train()
    return train


def test_a_checkpoint_with_a_zeroed_tail_leaves_the_weights_alone(run, tmp_path):
    weights = (tmp_path / WEIGHTS).read_bytes()
    data = (tmp_path / CHECKPOINT).read_bytes()
    for kept in (place_of(data, "ema.conv.bias").start, len(data) - 1):
        (tmp_path / CHECKPOINT).write_bytes(data[:kept].ljust(len(data), b"\0"))
        with pytest.raises(InputError, match="corrupt: its content does not match its digest"):
            run()
        assert (tmp_path / WEIGHTS).read_bytes() == weights


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        (CHECKPOINT, b'"step":"2"', b'"step":"1"'),
        (CHECKPOINT, b'"F32"', b'"I32"'),
        (WEIGHTS, b'"F32"', b'"I32"'),
        (WEIGHTS, b'\\"width\\":2', b'\\"width\\":3'),
    ],
)
def test_the_digest_covers_the_header(name, old, new, run, tmp_path):
    data = (tmp_path / name).read_bytes()
    assert old in data
    (tmp_path / name).write_bytes(data.replace(old, new, 1))
    with pytest.raises(InputError, match="does not match its digest"):
        run() if name == CHECKPOINT else load_model(tmp_path / name)


def test_weights_without_a_digest_must_have_their_models_dtypes(run, tmp_path):
    without_digest(path := tmp_path / WEIGHTS)
    path.write_bytes(path.read_bytes().replace(b'"F32"', b'"I32"', 1))
    with pytest.raises(InputError, match="do not fit its config"):
        load_model(path)


@pytest.mark.parametrize("has_digest", [True, False])
def test_a_whole_checkpoint_mends_weights_that_are_damaged_or_of_another_step(
    has_digest, run, tmp_path
):
    want = run().fingerprint
    if not has_digest:
        without_digest(tmp_path / CHECKPOINT)
    (tmp_path / WEIGHTS).write_bytes(b"")
    assert run().fingerprint == want
    diffpillars.build_model(FinderConfig(2)).save(tmp_path / WEIGHTS)
    assert run().fingerprint == want


@pytest.mark.parametrize("options", [{"optimizer": "sgd", "betas": (0, 0)}, {"betas": (0.9, 0)}])
def test_zeros_that_a_run_left_are_not_taken_for_damage(options, tmp_path):
    class Prunes(Plain):
        def __init__(self):
            super().__init__()
            self.unused = torch.nn.Linear(8, 8)

        def losses(self, batch, progress):
            if progress:
                self.unused.weight.detach().zero_()
            return {"box": self.error(batch) * (progress == 0)}

    want = diffpillars.train(Prunes(), out=tmp_path, **QUICK, **options).fingerprint
    without_digest(tmp_path / CHECKPOINT)
    assert diffpillars.train(Prunes(), out=tmp_path, **QUICK, **options).fingerprint == want


NAN = b"\xff" * 4


@pytest.mark.parametrize(
    ("tensor", "content", "says"),
    [
        ("average.head.weight", "tail", "state is all zeros"),
        ("model.head.weight", "tail", "state is all zeros"),
        ("optimizer.9.exp_avg_sq", "tail", "step is 0 at step 2"),
        ("optimizer.9.exp_avg_sq", "hole", "exp_avg_sq is not positive"),
        ("optimizer.9.exp_avg", NAN, "exp_avg is not finite"),
        ("average.head.weight", "hole", "ema.head.weight is zeros"),
        ("model.head.weight", "hole", "model.head.weight is zeros"),
        ("model.head.weight", NAN, "model.head.weight is not finite"),
        ("average.head.weight", b"\0\0\x80\x3f", "ema.head.weight is not the one in"),
    ],
)
def test_a_released_checkpoint_is_checked_without_a_digest(tensor, content, says, cli):
    line = unpack("3fa9ca5", "caddn")["line"]
    path = Path("caddn", CHECKPOINT)
    assert "digest" not in read_tensors(path, 1)[1]
    weights = Path("caddn", WEIGHTS).read_bytes()
    data = path.read_bytes()
    place = place_of(data, tensor)
    zeros = {"tail": bytes(len(data) - place.start), "hole": bytes(len(place))}
    path.write_bytes(overwritten(data, place.start, zeros.get(content, content)))
    assert says in cli(f"{line} --out caddn --resume --training.steps 2", fails=True)
    assert Path("caddn", WEIGHTS).read_bytes() == weights


def test_a_published_checkpoint_must_match_its_crc(tmp_path):
    path = tmp_path / "a.pth"
    torch.save({"model_state": {"w": torch.ones(1000)}}, path)
    path.write_bytes(path.read_bytes().replace(torch.ones(9).numpy().tobytes(), bytes(36), 1))
    with pytest.raises(InputError, match=r"a\.pth: it is corrupt: its part a/data/0 fails its CRC"):
        Release.load(path)

    with serialization.config.patch({"save.compute_crc32": False}):
        torch.save({"model_state": {"w": torch.ones(1000)}}, path)
    assert zipfile.ZipFile(path).testzip()
    assert Release.load(path).take("w", 1000).all()

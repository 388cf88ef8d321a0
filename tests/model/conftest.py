import re
import shlex
import shutil
from functools import cache
from importlib.util import find_spec

import pytest

from diffpillars import DiffusionPillars
from diffpillars.api.demo import DEMO_IMAGE
from diffpillars.cli import main
from diffpillars.training.loop import train_loop
from tests.model.built_pascal import write_pascal
from tests.model.painted_kitti import write_painted_kitti
from tests.model.stand_ins import write_stand_in

# What a command prints as it goes, before any error.
RUN_RECORD = re.compile(r"(?m)^(Training |Validation scores |Step \d+ is saved|.* left$).*\n")

# `make gpu` also runs where the studio's packages are missing.
collect_ignore_glob = [] if all(map(find_spec, ("flask", "playwright"))) else ["studio/*"]


@pytest.fixture(scope="session")
def bundled():
    return DiffusionPillars.from_pretrained()


@pytest.fixture(scope="session")
def generated(tmp_path_factory):
    """Twelve scenes that no bundled weights have seen, as the split "val"."""
    root = tmp_path_factory.mktemp("données générées")
    options = "--split val --count 12 --width 192 --height 128 --samples 8 --edits --seed 99"
    assert main(["generate", "--out", str(root), "--device", "cpu", *options.split()]) == 0
    return root


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that holds a.png. Returns its output, or its one-line error."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(DEMO_IMAGE, "a.png")

    def run(line, *paths, fails=False):
        capsys.readouterr()
        status = main([*shlex.split(line), *map(str, paths)])
        out, err = capsys.readouterr()
        assert status == fails, err
        err = RUN_RECORD.sub("", err)
        assert not fails or (not out and err.count("\n") == 1)
        return err if fails else out

    return run


@pytest.fixture
def no_log_pictures(monkeypatch):
    """Training draws no picture for its log, which takes longer than the steps of a short run."""

    def without_preview(state, batches, folder, preview, *rest):
        train_loop(state, batches, folder, None, *rest)

    monkeypatch.setattr("diffpillars.training.run.train_loop", without_preview)


@pytest.fixture
def painted(tmp_path):
    return write_painted_kitti(tmp_path / "my kitti")


@pytest.fixture(scope="session")
def streets(tmp_path_factory):
    root = tmp_path_factory.mktemp("rues générées")
    assert main(["streets", "--out", str(root), "--split", "val", "--count", "6"]) == 0
    return root


@pytest.fixture(scope="session")
def real_templates(apollo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gsnet")
    shutil.unpack_archive(apollo / "gsnet/car_deform_result.tar.gz", folder, filter="data")
    return folder / "car_deform_result"


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    """Gives the path of a release's stand-in checkpoint, which is written once."""
    folder = tmp_path_factory.mktemp("checkpoints")
    return cache(lambda name: write_stand_in(name, folder / f"{name}.pth"))


@pytest.fixture(scope="session")
def pascal(tmp_path_factory):
    return write_pascal(tmp_path_factory.mktemp("PASCAL3D+ release"))

import shlex
import shutil

import pytest

from diffpillars import DiffusionPillars
from diffpillars.cli import main
from diffpillars.cli.demo import IMAGE
from tests.model.street import write_street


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
    shutil.copy(IMAGE, "a.png")

    def run(line, *paths, fails=False):
        capsys.readouterr()
        status = main([*shlex.split(line), *map(str, paths)])
        out, err = capsys.readouterr()
        assert status == fails, err
        assert not fails or (not out and err.count("\n") == 1)
        return err if fails else out

    return run


@pytest.fixture
def street(tmp_path):
    return write_street(tmp_path / "my street")

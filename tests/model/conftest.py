import pytest

from diffpillars import DiffusionPillars
from diffpillars.cli import main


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

"""A set of files is replaced whole, and a failed write leaves no part of one."""

import errno
import io
import os
import re
import resource
import shlex
import shutil
import tempfile
from functools import partial
from pathlib import Path

import pytest

from diffpillars.cli import main
from diffpillars.io.staging import staging
from diffpillars.training.folder import WEIGHTS
from tests.model.helpers import SHRUNK, contents, hidden

TRAIN = f"train {SHRUNK} --training.checkpoint-every 2"
SMALL = "--width 48 --height 32 --samples 1 --device cpu"


@pytest.mark.parametrize("layout", ["plain", "foreign file", "link", "other disk"])
def test_a_set_survives_a_failure_or_a_kill_at_every_rename(layout, cli, monkeypatch, request):
    def write(text):
        with staging(Path("out"), {Path("images"): "*.png"}) as staged:
            (staged / "images").mkdir()
            for name in ("index", "images/a.png", f"images/{text}.png"):
                (staged / name).write_text(text)

    def held():
        return {
            str(Path(place, name)): Path(place, name).read_text()
            for place, _, names in os.walk("out", followlinks=True)
            for name in names
        }

    def visible(files):
        return {name: x for name, x in files.items() if x and not re.search(r"/(\.|repl)", name)}

    Path("out").mkdir()
    if layout in ("link", "other disk"):
        linked = tempfile.mkdtemp(dir="/dev/shm" if layout == "other disk" else ".")
        request.addfinalizer(partial(shutil.rmtree, Path(linked).resolve()))
        Path("out/images").symlink_to(Path(linked).resolve())
    write("old")
    if layout == "foreign file":
        Path("out/images/notes.txt").touch()
    old, plain = held(), Path.rename

    for failing in range(1, 20):
        moments = []  # what a kill would leave

        def rename(source, target, moments=moments, failing=failing):
            moments.append(held())
            if len(moments) == failing and not Path(source).name.startswith("replaced"):
                raise OSError(errno.ENOSPC, "No space left on device")
            return plain(source, target)

        monkeypatch.setattr(Path, "rename", rename)
        try:
            write("new")
        except OSError:
            assert held() == old
        else:
            break
    assert failing > 4 and sorted(visible(held()).values()) == ["new"] * 3 and not hidden()
    for moment in moments:
        shown = visible(moment)
        assert len({*shown.values()}) <= 1 and ("out/index" not in shown or len(shown) == 3)
        assert [*moment.values()].count("old") == 3 or [*shown.values()] == ["new"] * 3


@pytest.mark.parametrize("foreign", [False, True])
def test_a_new_set_leaves_nothing_of_the_older_one(foreign, cli):
    cli(f"generate {SMALL} --count 2 --split val --out out")
    other_split = contents()
    cli(f"generate {SMALL} --count 4 --edits --out out")
    cli(f"generate {SMALL} --count 2 --seed 1 --out fresh")
    if foreign:
        Path("out/images/train/notes.txt").write_text("mine")
        other_split[Path("out/images/train/notes.txt")] = b"mine"
    cli(f"generate {SMALL} --count 2 --seed 1 --out out --overwrite")
    fresh = {Path("out", *path.parts[1:]): data for path, data in contents("fresh").items()}
    assert contents() == other_split | fresh


@pytest.mark.parametrize(
    ("line", "path"),
    [
        ("detect a.png", "out/a.json"),
        (f"generate {SMALL} --count 1", "out"),
        (f"{TRAIN} --training.steps 1", f"out/{WEIGHTS}"),
    ],
    ids=["detect", "generate", "train"],
)
def test_a_full_disk_names_the_path_and_leaves_no_partial_file(line, path, cli, monkeypatch):
    monkeypatch.setattr("sys.stderr", errors := io.StringIO())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))  # Python ignores its signal
    try:
        status = main([*shlex.split(line), "--out", "out"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1 and f"error: cannot write {path}: " in errors.getvalue() and not hidden()

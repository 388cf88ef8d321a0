"""Commands that write to one folder at the same time, and commands that are stopped."""

import json
import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest

from diffpillars import load_model
from diffpillars.files import read_tensors
from diffpillars.io.locks import LOCK, locked
from diffpillars.training.checkpoint import FORMAT_VERSION
from diffpillars.training.folder import CHECKPOINT, WEIGHTS
from tests.model.helpers import SHRUNK, contents, forked, hidden

pytestmark = pytest.mark.usefixtures("no_log_pictures")

TRAIN = f"train {SHRUNK} --training.checkpoint-every 2"
SMALL = "--width 48 --height 32 --samples 1 --device cpu"
IMAGES = " ".join(f"{i}.png" for i in range(6))


def wait_for(condition, process):
    while not condition():
        assert process.is_alive()
        time.sleep(0.002)


@pytest.fixture
def images(cli):
    for name in IMAGES.split():
        shutil.copy("a.png", name)


def test_the_second_of_two_runs_in_one_folder_is_refused(cli):
    runs = [forked(f"{TRAIN} --training.steps 8 --training.seed {i} --out out") for i in (1, 2)]
    for run in runs:
        run.join()
    assert sorted(run.exitcode for run in runs) == [0, 1]
    recipe = json.loads(read_tensors(Path("out", CHECKPOINT), FORMAT_VERSION)[1]["recipe"])
    assert runs[recipe["training.seed"] - 1].exitcode == 0
    assert load_model(f"out/{WEIGHTS}") and not hidden()


@pytest.mark.parametrize(
    "line",
    [
        "demo",
        "detect a.png",
        "render a.json",
        "generate",
        "streets",
        TRAIN,
        f"ablate {SHRUNK} --data . --split val --test-split val",
        "compare --test-data .",
    ],
    ids=lambda line: line.split()[0],
)
def test_every_command_refuses_a_folder_that_another_is_writing(line, cli, generated):
    shutil.copytree(generated, ".", dirs_exist_ok=True)
    with locked(Path("out")):
        error = cli(f"{line} --out out --overwrite", fails=True)
        assert "another diffpillars command is writing to out" in error
        assert [path.name for path in Path("out").iterdir()] == [LOCK]


WRITERS = {  # a command that does earlier work, and one that takes long to replace it
    "generate": (f"generate {SMALL} --count 3", f"generate {SMALL} --count 9999 --seed 1"),
    "streets": ("streets --count 2", "streets --count 9999 --seed 1"),
    "detect": ("detect 0.png 1.png", f"detect {IMAGES} --steps 1000"),
    "render": ("render a.json", "render a.json --steps 1000"),
    "demo": ("demo --steps 1", "demo --steps 1000"),
    "train": (f"{TRAIN} --training.steps 1", f"train {SHRUNK} --workers 1 --training.seed 1"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_earlier_work_is_whole_after_a_command_is_stopped_or_killed(name, cli, images):
    (earlier, later), chance = WRITERS[name], random.Random(name)
    cli("detect a.png --out .")
    cli(f"{earlier} --out out")
    before = contents()
    for number in (signal.SIGKILL, signal.SIGTERM)[: 1 if name == "train" else 2]:  # which saves
        Path("out", LOCK).unlink(missing_ok=True)
        process = forked(f"{later} --out out --overwrite")
        wait_for(Path("out", LOCK).exists, process)
        time.sleep(chance.uniform(0.3, 1.5))
        os.kill(process.pid, number)
        process.join()
        assert process.exitcode == (143 if number == signal.SIGTERM else -number)
        assert before.items() <= contents().items()
        assert number == signal.SIGKILL or not hidden()
    cli(f"{earlier} --out out --overwrite")  # at once, though a killed run's worker may linger
    assert not hidden() and len(contents()) == len(before)


def test_a_command_also_holds_the_subfolders_that_it_writes(cli):
    with locked(Path("out/pictures")):
        assert "writing to out/pictures" in cli("detect a.png --pictures --out out", fails=True)

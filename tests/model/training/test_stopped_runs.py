"""A run that is stopped, fails or is replaced loses no work."""

import errno
import json
import shlex
import shutil
import signal
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from diffpillars.cli import main
from diffpillars.files import read_tensors, write_tensors
from diffpillars.training.batches import _shuffled
from diffpillars.training.checkpoint import FORMAT_VERSION
from diffpillars.training.folder import CHECKPOINT, LINES, LOGS, RECIPE, WEIGHTS
from tests.model.helpers import SHRUNK, contents

TRAIN = f"train {SHRUNK} --training.checkpoint-every 2"
RUN_FILES = {CHECKPOINT, WEIGHTS, LOGS, LINES, RECIPE}
SMALL = "--width 48 --height 32 --samples 1 --device cpu"
IMAGES = " ".join(f"{i}.png" for i in range(6))


@pytest.fixture
def images(cli):
    for name in IMAGES.split():
        shutil.copy("a.png", name)


def test_a_run_that_starts_from_its_folders_weights_and_diverges_leaves_them(cli):
    cli(f"{TRAIN} --training.steps 2 --out out")
    before = contents()
    again = f"train {SHRUNK} --training.steps 4 --overwrite --init out/{WEIGHTS} --out out"
    assert "at step" in cli(f"{again} --training.learning-rate 1e30", fails=True)
    assert before.items() <= contents().items()
    first_weights = Path("out", WEIGHTS).read_bytes()
    cli(again)
    assert {x.name for x in Path("out").iterdir()} == {*RUN_FILES, "replaced-run-1"}
    assert Path("out", WEIGHTS).read_bytes() != first_weights
    assert Path("out/replaced-run-1", WEIGHTS).read_bytes() == first_weights
    log = EventAccumulator(f"out/{LOGS}").Reload()
    assert [event.step for event in log.Scalars("loss/total")] == [1, 2, 3, 4]


@pytest.mark.usefixtures("no_log_pictures")
def test_a_run_keeps_the_replaced_run_that_it_starts_from_and_no_other(cli):
    cli(f"{TRAIN} --training.steps 1 --out out")
    for name in ("replaced-run-1", "replaced-run-2"):
        Path("out", name).mkdir()
        shutil.copy(Path("out", WEIGHTS), Path("out", name))
    init = f"out/replaced-run-2/{WEIGHTS}"
    cli(f"train {SHRUNK} --training.steps 1 --overwrite --init {init} --out out")
    assert [*map(str, Path("out").glob(f"*/{WEIGHTS}"))] == [init]


@pytest.mark.usefixtures("no_log_pictures")
def test_resuming_knows_data_by_its_content(cli):
    for seed, folder in enumerate(("one/data", "two/data")):
        cli(f"generate {SMALL} --count 3 --seed {seed} --out {folder}")
    cli(f"{TRAIN} --training.steps 1 --out out --data one/data")
    resume = f"{TRAIN} --training.steps 2 --out out --resume --data"
    assert "trained on other data" in cli(f"{resume} two/data", fails=True)
    shutil.copytree("one/data", "renamed")
    assert "Trained 2 steps" in cli(f"{resume} renamed")

    tensors, metadata = read_tensors(
        Path("out", CHECKPOINT), FORMAT_VERSION
    )  # now as version 0.4.0 wrote it
    recipe = {name: x for name, x in json.loads(metadata["recipe"]).items() if name != "content"}
    write_tensors(Path("out", CHECKPOINT), tensors, **metadata | {"recipe": json.dumps(recipe)})
    assert "renamed/train, not data/train" in cli(f"{resume} two/data", fails=True)
    assert "Trained 2 steps" in cli(f"{resume} renamed")


@pytest.mark.usefixtures("no_log_pictures")
def test_a_run_that_stopped_at_a_broken_image_resumes_once_it_is_mended(cli):
    cli(f"generate {SMALL} --count 6 --out data")
    line = f"{TRAIN} --data data --out out --training.steps"
    images = {path: path.read_bytes() for path in sorted(Path("data/images/train").iterdir())}
    broken = [*images][_shuffled(6, 0, 0)[-2:].max()]  # which the third batch reads
    broken.write_bytes(images[broken][:200])
    assert broken.name in cli(f"{line} 4", fails=True)
    assert read_tensors(Path("out", CHECKPOINT), FORMAT_VERSION)[1]["step"] == "2"
    broken.write_bytes(images[broken])
    assert "Trained 4 steps" in cli(f"{line} 4 --resume")
    broken.write_bytes(next(iter(images.values())))
    assert "the images of data/train are not" in cli(f"{line} 5 --resume", fails=True)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP], ids=lambda x: x.name)
@pytest.mark.usefixtures("no_log_pictures")
def test_a_stopped_run_is_saved_and_keeps_the_run_that_it_replaces(number, cli, monkeypatch):
    if signal.getsignal(number) == signal.SIG_IGN:
        pytest.skip("the tests were started with this signal ignored, as nohup does")
    cli(f"{TRAIN} --training.steps 1 --out out")
    before = {*contents().values()}
    line = f"{TRAIN} --training.steps 3 --training.seed 1 --out out"
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=str(128 + number)):
        patch.setattr("tqdm.tqdm.update", lambda _: signal.raise_signal(number))
        cli(f"{line} --overwrite")
    assert {*contents("out/replaced-run-1").values()} == before
    assert read_tensors(Path("out", CHECKPOINT), FORMAT_VERSION)[1]["step"] == "1"
    cli(f"{line} --resume")
    assert {path.name for path in Path("out").iterdir()} == RUN_FILES


def test_a_picture_that_cannot_be_drawn_does_not_end_training(cli):
    assert "Trained 1 steps" in cli(f"{TRAIN} --training.steps 1 --training.learning-rate 1e6")


def test_a_log_that_cannot_be_written_does_not_end_training(cli, monkeypatch, capsys):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("diffpillars.training.log.RecordWriter.write", full)
    assert main(shlex.split(f"{TRAIN} --training.steps 3 --out out")) == 0
    assert capsys.readouterr().err.count("training goes on unlogged") == 1
    assert read_tensors(Path("out", CHECKPOINT), FORMAT_VERSION)[1]["step"] == "3"

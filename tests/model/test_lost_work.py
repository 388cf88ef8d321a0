"""No command loses work: beside another, when it is killed, on a full disk or with a bad file."""

import errno
import io
import json
import os
import random
import re
import resource
import shlex
import shutil
import signal
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from diffpillars import Apollo, Camera, Kitti, Scene, load_image, load_model
from diffpillars.cli import main
from diffpillars.datasets.clevr.dataset import Clevr
from diffpillars.devices import constant
from diffpillars.files import read_tensors, write_tensors
from diffpillars.locks import LOCK, locked
from diffpillars.models.catalog import build_model
from diffpillars.models.catalog import preset as make_preset
from diffpillars.rendering import DEMO_CAMERA
from diffpillars.signals import orderly_termination
from diffpillars.staging import staging
from diffpillars.training.batches import _shuffled
from diffpillars.training.folder import CHECKPOINT, LOGS, WEIGHTS
from tests.model.helpers import forked
from tests.model.test_runs import SHRUNK

TRAIN = f"train {SHRUNK} --training.checkpoint-every 2"
SMALL = "--width 48 --height 32 --samples 1 --device cpu"
IMAGES = " ".join(f"{i}.png" for i in range(6))


def wait_for(condition, process):
    while not condition():
        assert process.is_alive()
        time.sleep(0.002)


def contents(folder="out"):
    """Each file that is neither hidden nor in a hidden folder."""
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in paths if "/." not in str(path)}


def hidden():
    return list(Path().rglob(".*"))


@pytest.fixture
def images(cli):
    for name in IMAGES.split():
        shutil.copy("a.png", name)


def test_the_second_of_two_runs_in_one_folder_is_refused(cli):
    runs = [forked(f"{TRAIN} --training.steps 8 --training.seed {i} --out out") for i in (1, 2)]
    for run in runs:
        run.join()
    assert sorted(run.exitcode for run in runs) == [0, 1]
    recipe = json.loads(read_tensors(Path("out", CHECKPOINT), 2)[1]["recipe"])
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
        f"ablate {SHRUNK} --data . --test-split val",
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


def test_a_signal_that_lands_in_a_finaliser_still_stops_and_spares_the_cleanup(monkeypatch):
    class Garbage:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    dropped = []  # an error reporter may keep what Python drops, as pytest does
    monkeypatch.setattr("sys.unraisablehook", lambda report: dropped.append(report.exc_value))
    monkeypatch.setattr("diffpillars.signals.REPEAT_SECONDS", 0.01)
    with pytest.raises(SystemExit, match="143"), orderly_termination():
        try:
            Garbage()
            time.sleep(30)
        finally:
            signal.raise_signal(signal.SIGTERM)
            try:
                raise OSError("a step of the cleanup failed")
            except OSError:
                time.sleep(0.05)
            is_clean = True
    assert len(dropped) == 1 and is_clean and signal.getitimer(signal.ITIMER_REAL) == (0, 0)


def test_a_run_that_starts_from_its_folders_weights_and_diverges_leaves_them(cli):
    cli(f"{TRAIN} --training.steps 2 --out out")
    before = contents()
    again = f"train {SHRUNK} --training.steps 4 --overwrite --init out/{WEIGHTS} --out out"
    assert "at step" in cli(f"{again} --training.learning-rate 1e30", fails=True)
    assert before.items() <= contents().items()
    first_weights = Path("out", WEIGHTS).read_bytes()
    cli(again)
    assert {x.name for x in Path("out").iterdir()} == {CHECKPOINT, WEIGHTS, LOGS, "replaced-run-1"}
    assert Path("out", WEIGHTS).read_bytes() != first_weights
    assert Path("out/replaced-run-1", WEIGHTS).read_bytes() == first_weights
    log = EventAccumulator(f"out/{LOGS}").Reload()
    assert [event.step for event in log.Scalars("loss/total")] == [1, 2, 3, 4]


def test_a_run_keeps_the_replaced_run_that_it_starts_from_and_no_other(cli):
    cli(f"{TRAIN} --training.steps 1 --out out")
    for name in ("replaced-run-1", "replaced-run-2"):
        Path("out", name).mkdir()
        shutil.copy(Path("out", WEIGHTS), Path("out", name))
    init = f"out/replaced-run-2/{WEIGHTS}"
    cli(f"train {SHRUNK} --training.steps 1 --overwrite --init {init} --out out")
    assert [*map(str, Path("out").glob(f"*/{WEIGHTS}"))] == [init]


def test_resuming_knows_data_by_its_content(cli):
    for seed, folder in enumerate(("one/data", "two/data")):
        cli(f"generate {SMALL} --count 3 --seed {seed} --out {folder}")
    cli(f"{TRAIN} --training.steps 1 --out out --data one/data")
    resume = f"{TRAIN} --training.steps 2 --out out --resume --data"
    assert "trained on other data" in cli(f"{resume} two/data", fails=True)
    shutil.copytree("one/data", "renamed")
    assert "Trained 2 steps" in cli(f"{resume} renamed")

    tensors, metadata = read_tensors(Path("out", CHECKPOINT), 2)  # now as version 0.4.0 wrote it
    recipe = {name: x for name, x in json.loads(metadata["recipe"]).items() if name != "content"}
    write_tensors(Path("out", CHECKPOINT), tensors, **metadata | {"recipe": json.dumps(recipe)})
    assert "renamed/train, not data/train" in cli(f"{resume} two/data", fails=True)
    assert "Trained 2 steps" in cli(f"{resume} renamed")


def test_a_run_that_stopped_at_a_broken_image_resumes_once_it_is_mended(cli):
    cli(f"generate {SMALL} --count 6 --out data")
    line = f"{TRAIN} --data data --out out --training.steps"
    images = {path: path.read_bytes() for path in sorted(Path("data/images/train").iterdir())}
    broken = [*images][_shuffled(6, 0, 0)[-2:].max()]  # which the third batch reads
    broken.write_bytes(images[broken][:200])
    assert broken.name in cli(f"{line} 4", fails=True)
    assert read_tensors(Path("out", CHECKPOINT), 2)[1]["step"] == "2"
    broken.write_bytes(images[broken])
    assert "Trained 4 steps" in cli(f"{line} 4 --resume")
    broken.write_bytes(next(iter(images.values())))
    assert "the images of data/train are not" in cli(f"{line} 5 --resume", fails=True)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP], ids=lambda x: x.name)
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
    assert read_tensors(Path("out", CHECKPOINT), 2)[1]["step"] == "1"
    cli(f"{line} --resume")
    assert {path.name for path in Path("out").iterdir()} == {CHECKPOINT, WEIGHTS, LOGS}


def test_a_picture_that_cannot_be_drawn_does_not_end_training(cli):
    assert "Trained 1 steps" in cli(f"{TRAIN} --training.steps 1 --training.learning-rate 1e6")


def test_a_command_also_holds_the_subfolders_that_it_writes(cli):
    with locked(Path("out/pictures")):
        assert "writing to out/pictures" in cli("detect a.png --pictures --out out", fails=True)


@pytest.mark.parametrize("kind", ["clevr", "kitti", "apollo"])
def test_a_fingerprint_follows_each_file_that_training_reads(
    kind, tmp_path, generated, painted, streets
):
    source, opened, files = {
        "clevr": (
            generated,
            lambda root: Clevr(root, "val", True),
            "images/*/* edits/*/* depth/*/* scenes/*",
        ),
        "kitti": (
            painted,
            lambda root: Kitti(root, "train", depth=True),
            "*/image_2/* */depth_2/* */calib/* */label_2/*",
        ),
        "apollo": (streets, lambda root: Apollo(root, "val"), "val/images/* annotations/*"),
    }[kind]
    root = Path(shutil.copytree(source, tmp_path / "copy"))
    seen = [opened(root).fingerprint()]
    assert seen == [opened(source).fingerprint()]
    for pattern in files.split():
        path = max(root.glob(pattern))
        data = path.read_bytes()  # the same size, and still readable where it is read on opening
        is_text = path.suffix in (".txt", ".json")
        path.write_bytes(data[:-1] + (b" " if is_text else bytes([data[-1] ^ 1])))
        seen.append(opened(root).fingerprint())
    assert len({*seen}) == len(seen)


def test_detect_keeps_the_results_of_the_images_that_it_can_read(cli, images, capsys):
    for name in ("1.png", "4.png"):
        Path(name).write_bytes(Path(name).read_bytes()[:5000])
    assert main(f"detect {IMAGES} --out out --steps 1".split()) == 1
    out, err = capsys.readouterr()
    assert "Wrote 4 scene file" in out and "2 of 6 images failed" in err
    assert "1.png" in err and "4.png" in err and "0.png" not in err
    assert sorted(path.stem for path in contents() if Scene.load(path).objects) == [*"0235"]


def test_detect_keeps_its_finished_results_when_it_is_stopped(cli, images, monkeypatch):
    monkeypatch.setattr("diffpillars.Model.inference_batch_size", lambda *_: 1)
    process = forked(f"detect {IMAGES} --out out --steps 30")
    wait_for(Path("out/0.json").exists, process)
    process.terminate()
    process.join()
    assert process.exitcode == 143 and Scene.load("out/0.json").objects and not hidden()


@pytest.mark.parametrize("replaces", [False, True])
def test_an_interrupted_detect_resumes_and_never_mixes_two_runs(replaces, cli, images, monkeypatch):
    line, saved = f"detect {IMAGES} --out out --steps 1", []
    if replaces:
        cli("detect 0.png 1.png --out out --steps 2")
    before = contents()

    def save(scene, path, *extra, plain=Scene.save):
        plain(scene, path, *extra)
        saved.append(path)
        if len(saved) == 4:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Scene, "save", save)
    with pytest.raises(SystemExit, match="143"):
        cli(f"{line} --overwrite")
    assert before.items() <= contents().items() and len(contents()) == len(before) + 3
    assert len([*Path("out").glob("*.json")]) == (2 if replaces else 3)
    assert "Wrote 6 scene" in cli(f"{line} --resume") and len(saved) == 7  # the fourth image twice
    assert sorted(map(str, contents())) == [f"out/{i}.json" for i in range(6)]
    first, *others = map(Scene.load, contents())
    for scene in others:  # the images are the same, and so are the steps
        torch.testing.assert_close(scene.boxes, first.boxes, rtol=0, atol=1e-5)
    if replaces:
        earlier = json.loads(before[Path("out/0.json")])["objects"]
        assert (torch.tensor([x["box"] for x in earlier]) - first.boxes).abs().max() > 1e-4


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


def test_a_log_that_cannot_be_written_does_not_end_training(cli, monkeypatch, capsys):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("diffpillars.training.log.RecordWriter.write", full)
    assert main(shlex.split(f"{TRAIN} --training.steps 3 --out out")) == 0
    assert capsys.readouterr().err.count("training goes on unlogged") == 1
    assert read_tensors(Path("out", CHECKPOINT), 2)[1]["step"] == "3"


@pytest.mark.parametrize("preset", ["clevr-caddn", "clevr-deviant"])
def test_exporting_a_detector_leaves_later_calls_working(preset, cli):
    class Predicting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = build_model(replace(make_preset(preset).model, max_objects=8)).eval()

        def forward(self, images, projections):
            return tuple(self.model.predict(images, projections))

    constant.cache_clear()
    module, camera = Predicting(), Camera.load(DEMO_CAMERA)
    inputs = module.model.inputs([load_image("a.png")], [camera])
    program = torch.export.export(module, inputs)
    with torch.no_grad():
        got = module(*inputs)
        assert all(type(t) is torch.Tensor for t in got)
        torch.testing.assert_close(got, program.module()(*inputs))

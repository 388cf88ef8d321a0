"""`detect` keeps its finished results when an image fails or it is stopped."""

import json
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch

from diffpillars import Scene
from diffpillars.cli import main
from tests.model.helpers import contents, forked, hidden

IMAGES = " ".join(f"{i}.png" for i in range(6))


def wait_for(condition, process):
    while not condition():
        assert process.is_alive()
        time.sleep(0.002)


@pytest.fixture
def images(cli):
    for name in IMAGES.split():
        shutil.copy("a.png", name)


def test_detect_keeps_the_results_of_the_images_that_it_can_read(cli, images, capsys):
    for name in ("1.png", "4.png"):
        Path(name).write_bytes(Path(name).read_bytes()[:5000])
    assert main(f"detect {IMAGES} --out out --steps 1".split()) == 1
    out, err = capsys.readouterr()
    assert "Wrote 4 scene file" in out and "2 of 6 images failed" in err
    assert "1.png" in err and "4.png" in err and "0.png" not in err
    assert sorted(path.stem for path in contents() if Scene.load(path).objects) == [*"0235"]


def test_detect_keeps_its_finished_results_when_it_is_stopped(cli, images, monkeypatch):
    monkeypatch.setattr("diffpillars.models.detection.MAX_BATCH_SIZE", 1)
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

"""The work that the studio keeps on disk, and the scene files that it saves."""

import json
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from diffpillars import InputError, Scene
from diffpillars.api.demo import DEMO_CAMERA, DEMO_IMAGE
from diffpillars.studio import open_studio
from tests import ROOT
from tests.model.studio_model import QuickModel
from tests.model.studio_user import Client, look, pixels_of, png

OUT = Path("out/studio")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@contextmanager
def started(file=None, camera=None, port=0, **options):
    with open_studio(QuickModel(), file, camera, port=port, **options) as studio:
        yield Client(studio.url)


def scene_files():
    return {path: path.read_bytes() for path in OUT.glob("*/[!.]*.json")}


def test_the_command_says_where_it_keeps_edits_and_a_kill_loses_none(bundled, tmp_path):
    command = [sys.executable, "-m", "diffpillars", "studio", "--port", "0", "--device", "cpu"]
    command += ["--out", tmp_path / OUT]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT) as process:
        try:
            client = Client(process.stdout.readline().split()[4])
            said = process.stdout.readline()
            client.edit("Delete", 2)
            before = client.move(1, x=0.25)
        finally:
            process.kill()
    assert said == f"Every edit is kept in {tmp_path / OUT / 'demo-1'}\n"
    assert Scene.load(before["keptIn"]).objects[1].box[0] == 0.25
    with open_studio(bundled, port=0) as studio:
        assert look(Client(studio.url).state) == look(before)
        assert studio.resumed_from == Path(before["keptIn"])


def test_no_run_and_no_opened_file_replaces_earlier_work():
    with started() as client:
        client.move(0, x=1)
        client.edit("Sample")
        client.open("demo.png", DEMO_IMAGE.read_bytes())
        client.move(0, x=2)
    earlier = scene_files()
    assert sorted(Scene.load(path).objects[0].box[0] for path in earlier) == [0.5, 1, 2]
    with started() as client:
        assert client.boxes[0][0] == 2
        client.open("camera.json", DEMO_CAMERA.read_bytes())
        assert client.boxes[0][0] == pytest.approx(2)
        client.edit("Delete", 0)
    with started(fresh=True) as client:
        assert len(client.boxes) == 7
        client.edit("Delete", 0)
    assert earlier.items() < scene_files().items()


def test_two_studios_keep_and_get_back_their_own_work():
    with started() as one, started() as other:
        one.move(0, x=1)
        other.move(0, x=2)
    for earlier, x in ((one, 1), (other, 2)):
        with started(port=urlsplit(earlier.url).port) as again:
            assert again.boxes[0][0] == x and again.url == earlier.url
    assert one.own_page != other.own_page


def test_only_the_same_file_and_camera_go_on():
    shutil.copy(DEMO_IMAGE, "a.png")
    with started("a.png") as client:
        client.edit("Delete", 0)
    with started("a.png", DEMO_CAMERA) as client:
        assert len(client.boxes) == 7
    with started("a.png") as client:
        assert len(client.boxes) == 6
    Path("a.png").write_bytes(png(pixels_of(DEMO_IMAGE.read_bytes())[::-1]))
    with started("a.png") as client:
        assert len(client.boxes) == 7


def test_a_kept_file_opens_with_its_image_and_its_warning():
    blank = png(0 * pixels_of(DEMO_IMAGE.read_bytes()))
    with started() as client:
        before = client.open(f"../{'é' * 300}\0.PNG", blank, force=True)
    assert before["isForced"] and Path(before["keptIn"]).parent == OUT.absolute() / "demo-1"
    with started(before["keptIn"]) as client:
        assert look(client.state) == look(before)
        assert not pixels_of(client.request("/api/photo")[1]).any()


def test_damaged_work_is_left_alone_and_named(capsys):
    with started() as client:
        kept = Path(client.edit("Delete", 0)["keptIn"])
    next(kept.parent.glob("image-*")).write_bytes(b"")
    with started() as client:
        assert len(client.boxes) == 6 and client.state["photo"] is None
    kept.write_text("{")
    with started() as client:
        client.edit("Copy", 0)
    assert kept.read_text() == "{" and str(kept) in capsys.readouterr().err


def test_only_its_owner_can_read_the_folder():
    with started() as client:
        folder = Path(client.edit("Delete", 0)["keptIn"]).parent
    paths = [folder, *folder.iterdir()]
    assert len(paths) == 4 and not any(path.stat().st_mode & 0o077 for path in paths)


def test_a_start_that_fails_leaves_no_folder():
    with started() as client:
        taken = urlsplit(client.url).port
        with pytest.raises(InputError, match="`port`"), started(port=taken):
            pass
    assert [path.name for path in OUT.iterdir()] == ["demo-1"]
    with pytest.raises(InputError, match="pass another `out`"), started(out=DEMO_IMAGE / "a"):
        pass


def test_a_scene_that_was_edited_by_hand_wins_over_the_studios_notes():
    with started() as client:
        client.edit("Swing", values={"orbit": 40}, gesture="a")
        saved = client.json("/api/saved.json")
        camera = json.loads(DEMO_CAMERA.read_text())
        state = client.open("a.json", json.dumps(saved | {"camera": camera}))
        assert state["orbit"] == 0 and state["render"]["position"] == camera["position"]
        state = client.open("a.json", json.dumps(saved | {"objects": saved["objects"][2:]}))
        assert state["orbit"] == 40 and len(state["objects"]) == 5 and state["photo"] is None

        saved["studio"]["photo"]["file"] = "../../../a.png"
        assert "it cannot be used" in client.open("a.json", json.dumps(saved))["reason"]

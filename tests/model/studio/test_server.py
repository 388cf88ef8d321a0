"""The studio without a browser: its history, its files and its server."""

import json
import math
import socket
from dataclasses import replace

import pytest
import torch

from diffpillars import Camera, Scene, SceneObject, load_model
from diffpillars.api.demo import DEMO_CAMERA, DEMO_IMAGE
from diffpillars.errors import UnexplainedImage
from diffpillars.studio import app, open_studio
from diffpillars.studio.draft import Draft, Photo
from diffpillars.studio.history import History
from diffpillars.studio.transfer import transfer_edits
from tests.model.studio_model import QuickModel
from tests.model.studio_user import Client, pixels_of, png

CAMERA = Camera.load(DEMO_CAMERA)
PLACES = [(-2.0, -2.0), (2.0, -2.0), (0.0, 0.0), (-2.0, 2.0), (2.0, 2.0)]


def cubes(places, camera=CAMERA):
    objects = (SceneObject("cube", 1.0, (x, y, 0.35, 0.7, 0.7, 0.7, 0.0)) for x, y in places)
    return Scene(camera, (), tuple(objects))


def camera_file(**changes):
    return json.dumps(json.loads(DEMO_CAMERA.read_text()) | changes).encode()


def found_in_a_photo(scene):
    photo = Photo.of(b"", ".png", torch.zeros(3, *CAMERA.size), scene)
    return replace(Draft.opened("cubes", scene), photo=photo)


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def draft():
    return found_in_a_photo(cubes(PLACES))


@pytest.fixture
def client(bundled):
    with open_studio(bundled, port=0) as server:
        assert server.is_private and server.url.startswith("http://127.0.0.1:")
        yield Client(server.url)


def test_history(draft):
    history = History(draft)
    for x, gesture in ((1.0, "drag"), (2.0, "drag"), (3.0, "another"), (3.0, "no change")):
        history.change(history.draft.placed({"x": x}), gesture)
    last = history.draft
    history.undo()
    assert history.draft.scene.objects[0].box[0] == 2
    history.undo(), history.undo()
    assert history.draft is draft and len(history.future) == 2
    history.redo(), history.redo(), history.redo()
    assert history.draft is last


def test_a_cancelled_gesture_goes_back_even_past_another_tabs_edit():
    with open_studio(QuickModel(), port=0) as studio:
        client = Client(studio.url)
        before = client.boxes
        client.edit("Place", 0, values={"x": 5}, gesture="typing")
        client.edit("Delete", 6)
        client.edit("Place", 0, values={"x": 55}, gesture="typing")
        client.edit("Place", 0, values={"x": before[0][0]}, gesture="typing", cancels=True)
        assert client.boxes == before[:6]


def test_filled_in_objects_make_way_for_one_that_has_moved_meanwhile(draft):
    filled = cubes([*PLACES, (0.0, 2.0)])
    assert draft.filled(draft.scene, filled).scene == filled
    moved = draft.placed({"x": 0.0, "y": 2.0})
    *kept, added = moved.filled(draft.scene, filled).scene.objects
    assert tuple(kept) == moved.scene.objects and math.dist(added.box[:2], (0, 2)) > 0.7


def test_the_prior_draws_and_fills_scenes(client, bundled):
    start = client.state
    while len(client.edit("Delete", 0)["objects"]) > 2:
        pass
    kept, filled = client.state["objects"], client.edit("Fill")
    assert filled["objects"][:2] == kept
    assert filled["photo"] == start["photo"] and filled["objects"][2]["found"] is None
    assert len({item["color"] for item in filled["objects"]}) == len(filled["objects"])
    assert client.edit("Undo")["objects"] == kept

    first, second = (client.edit("Sample") for _ in range(2))
    assert first["objects"] != second["objects"] and second["photo"] is None
    (scene,) = bundled.scene_prior().sample_scenes([int(second["name"].removeprefix("sample_"))])
    assert [tuple(item["box"]) for item in second["objects"]] == [x.box for x in scene.objects]

    for count in (10, 11):
        while len(client.state["objects"]) < count:
            client.edit("Copy", 0)
        assert client.edit("Fill")["reason"].startswith("there is no room for another object")


def test_sampled_objects_keep_their_look_under_another_camera(draft):
    filled = draft.filled(draft.scene, cubes([*PLACES, (0.0, 2.0)]))
    found = cubes([(-y, x) for x, y in PLACES], CAMERA.orbit(90))
    moved = transfer_edits(filled, filled.photo, found)
    assert moved.scene.objects[5].box[:2] == pytest.approx((-2, 0), abs=1e-4)
    assert moved.tracks == filled.tracks and moved.photo.found == found


def test_edits_keep_their_look_under_a_camera_a_quarter_turn_away(draft):
    edited = replace(draft.placed({"x": -1.0, "yaw": 0.5}), selected=1).copied()
    edited = replace(replace(edited, selected=2).deleted(), selected=3, orbit=20)
    found = cubes([(-y, x) for x, y in reversed(PLACES)], CAMERA.orbit(90))
    moved = transfer_edits(edited, edited.photo, found)
    torch.testing.assert_close(
        *(x.scene.camera.project(x.scene.boxes[:, :3]) for x in (moved, edited)), atol=1e-3, rtol=0
    )
    assert moved.scene.camera == found.camera and moved.scene.objects[0].box[6] == 0.5
    assert (moved.selected, moved.orbit) == (3, 20)
    assert [x.color for x in moved.tracks] == [x.color for x in edited.tracks]

    back = transfer_edits(moved, moved.photo, draft.scene)
    torch.testing.assert_close(back.scene.boxes, edited.scene.boxes)


def test_a_typed_coordinate_keeps_its_value_until_it_is_dragged(draft):
    found = cubes([(x + 0.1, y + 0.1) for x, y in PLACES])
    typed = draft.placed({"x": -0.5}, is_typed=True)
    for edited, x in ((typed, -0.5), (typed.placed({"x": -1.0}), -0.9)):
        box = transfer_edits(edited, edited.photo, found).scene.objects[0].box
        assert box[:2] == pytest.approx((x, -1.9))


def test_an_object_that_is_no_longer_found_stays_only_if_it_was_edited(draft):
    edited = draft.placed({"yaw": math.pi / 4})
    moved = transfer_edits(edited, edited.photo, cubes([(3.0, 0.0), *PLACES[2:]]))
    places = torch.tensor([PLACES[0], *PLACES[2:], (3.0, 0.0)])
    torch.testing.assert_close(moved.scene.boxes[:, :2], places)
    assert moved.scene.objects[0].box[6] == math.pi / 4
    assert len({track.color for track in moved.tracks}) == 5

    assert len(transfer_edits(edited, edited.photo, cubes([])).tracks) == 1
    empty = found_in_a_photo(cubes([]))
    assert transfer_edits(empty, empty.photo, draft.scene).scene == draft.scene


def test_the_papers_weights_find_and_render_the_scene():
    with open_studio(load_model("paper"), port=0) as server:
        client = Client(server.url)
        assert len(client.boxes) == 7
        render = pixels_of(client.request("/api/saved.png")[1]).astype(float)
        assert abs(render - pixels_of(DEMO_IMAGE.read_bytes())).mean() < 6
        assert "only with the default model" in client.edit("Sample")["reason"]


def test_a_refused_file_changes_nothing(client):
    unknown, before = "it is not an image, a scene file or a camera file", client.state
    scene = client.json("/api/saved.json")
    for name, content, reason in [
        ("empty.jpg", b"", unknown),
        ("notes.json", b"hello", unknown),
        ("list.json", b"[]", unknown),
        ("other.JSON", b"{}", unknown),
        ("cut.png", DEMO_IMAGE.read_bytes()[:2000], "the image is damaged or incomplete"),
        ("camera.json", camera_file(width=9), "the image is 480 x 320, but its camera is 9 x 320"),
        ("camera.json", b'{"focal": 1}', "it cannot be used: it is not a diffpillars camera, as"),
        ("scene.json", json.dumps(scene | {"format_version": 9}), "it cannot be used: its format"),
        ("scene.json", json.dumps(scene | {"weights": "0"}), "another model made this scene"),
        ("scene.json", json.dumps(scene | {"studio": 1}), "it cannot be used: Expected `object"),
    ]:
        answer = client.open(name, content)
        assert answer["reason"].startswith(reason) and "canForce" not in answer
        assert client.state == before

    client.open("scene.json", json.dumps(scene))
    assert "open the image first" in client.open("camera.json", camera_file())["reason"]


def test_a_wrong_camera_is_refused_but_can_be_forced(client):
    before, wrong = client.state, camera_file(focal=[250, 250], position=[7.4, -6.7, 9])
    assert client.open("camera.json", wrong)["canForce"] and client.state == before
    forced = client.open("camera.json", wrong, force=True)
    assert forced["render"]["focal"] == [250, 250] and forced["isForced"]
    assert not client.open("camera.json", camera_file(), force=True)["isForced"]


def test_a_starting_picture_that_is_not_explained_needs_force(bundled, cli, tmp_path):
    (blank := tmp_path / "blank.png").write_bytes(png(0 * pixels_of(DEMO_IMAGE.read_bytes())))
    assert "--force" in cli("studio blank.png --port 0", fails=True)
    with pytest.raises(UnexplainedImage), open_studio(bundled, blank, port=0):
        pass
    with open_studio(bundled, blank, port=0, force=True) as server:
        assert Client(server.url).state["name"] == "blank"


def test_a_file_over_the_limit_is_refused(bundled, monkeypatch):
    monkeypatch.setattr(app, "MAX_UPLOAD", 2**20)
    with open_studio(bundled, port=0) as server:
        answer = Client(server.url).open("big.png", bytes(2**20 + 1))
    assert answer == {"reason": "it is over the limit of 1 MiB"}


def test_a_bad_edit_changes_nothing(client):
    before = client.state
    for kind, fields in [
        ("Delete", {"object": "none"}),
        ("Delete", {"index": 0, "scene": "another"}),
        ("Fill", {"scene": "another"}),
        ("Undo", {"revision": 7}),
        ("Place", {"index": 1, "values": {"x": 1e12}, "gesture": "a"}),
        ("Swing", {"values": {"orbit": 1e308}, "gesture": "a"}),
        ("Close", {}),
    ]:
        assert "reason" in client.edit(kind, **fields) and client.state == before


def test_it_serves_only_its_own_files(client, tmp_path):
    (own := tmp_path / "own.txt").write_text("private")
    assert client.request("/", headers={})[0] == client.request("/page/main.js")[0] == 200
    for path in (f"/{own}", f"/page{'/..' * 20}{own}", "/page/../app.py"):
        assert client.request(path)[0] in (308, 404)


def test_another_sites_page_cannot_drive_it(client):
    before = client.state
    delete = client.message("Delete", 0)
    for headers in (
        {},
        {"X-Studio": "1"},
        {"X-Studio": "é"},
        client.own_page | {"Origin": "http://localhost.example"},
        client.own_page | {"Origin": "http://localhost:1"},
        client.own_page | {"Origin": "null"},
        client.own_page | {"Host": "localhost.example", "Origin": "http://localhost.example"},
        client.own_page | {"Host": "["},
    ):
        assert client.request("/api/edit", delete, headers)[0] == 403
        assert client.request("/api/saved.json", None, headers)[0] == 403
    assert client.state == before
    forwarded = client.own_page | {"Host": "localhost:9000", "Origin": "http://localhost:9000"}
    assert client.request("/api/edit", delete, forwarded)[0] == 200


def test_a_port_in_use_is_an_error(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in cli(f"studio --port {taken.getsockname()[1]}", fails=True)

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from diffpillars import Camera, InputError, Scene, SceneObject
from diffpillars.structures.geometry import pixel_rays

CAMERA = Camera.look_at((10, 0, 0), focal=100, width=64, height=48)
CUBE = SceneObject("cube", 0.9, (1, 2, 0.5, 1, 1, 1, 0.25), (0.1, -1 / 3))
BALL = SceneObject("sphere", 0.8, (-1, 0, 1, 2, 2, 2, 0), (7.0, 1e-9))
SCENE = Scene(CAMERA, (0.5, 0.25), (CUBE, BALL), "0123", ((1, 2, 3),))


def test_projection_has_x_right_y_down_and_integer_pixel_centres():
    points = torch.tensor([[0.0, 0, 0], [0, 1, 0], [5, 0, 1]])
    want = torch.tensor([[31.5, 23.5, 10], [41.5, 23.5, 10], [31.5, 3.5, 5]])
    assert_close(CAMERA.project(points), want)
    assert_close(CAMERA.resized(32, 96).project(points)[1], torch.tensor([20.5, 47.5, 10]))


@pytest.mark.parametrize(
    ("angles", "eye"), [((90, 0), (0, 10, 0)), ((180, 30), (-5 * math.sqrt(3), 0, 5))]
)
def test_orbit_keeps_looking_at_the_origin(angles, eye):
    want = Camera.look_at(eye, focal=100, width=64, height=48)
    assert_close(CAMERA.orbit(*angles).projection(), want.projection())


def test_a_zoomed_camera_enlarges_part_of_the_picture():
    corner = CAMERA.zoomed(2, left=32, top=24).project(torch.tensor([[0.0, 0, 0], [0, 1, 0]]))
    assert_close(corner, torch.tensor([[-0.5, -0.5, 10], [19.5, -0.5, 10]]))


def test_rays_return_to_their_pixels():
    camera = CAMERA.orbit(40, 25)
    eye, rays = pixel_rays(camera.projection()[None], camera.size)
    assert_close(camera.project(eye + 3 * rays)[0, 7, 50], torch.tensor([50.0, 7, 3]))


@pytest.mark.parametrize(
    "change",
    [
        {"width": 0},
        {"width": 10**7},
        {"width": 1.5},
        {"focal": (1e-40, 1)},
        {"position": (1, 2)},
        {"rotation": ((1, 0, 0),) * 3},
    ],
)
def test_impossible_cameras(change):
    with pytest.raises(InputError, match="camera"):
        replace(CAMERA, **change)


def test_a_camera_made_of_numpy_values_saves(tmp_path):
    camera = replace(CAMERA, rotation=np.array(CAMERA.rotation), focal=np.float32([100, 100]))
    replace(SCENE, camera=camera.resized(128 / 2, np.int64(48))).save(tmp_path / "scene.json")
    assert Scene.load(tmp_path / "scene.json") == SCENE


def test_edits_leave_the_original_alone():
    assert SCENE.move(0, dx=1, dz=0.5).objects == (
        replace(CUBE, box=(2, 2, 1, 1, 1, 1, 0.25)),
        BALL,
    )
    assert SCENE.rotate(-1, degrees=90).objects[1].box[6] == pytest.approx(math.pi / 2)
    assert SCENE.remove(0).add(CUBE).objects == (BALL, CUBE)
    assert SCENE.remove(0).remove(0).boxes.shape == (0, 7)
    assert SCENE.objects == (CUBE, BALL)
    with pytest.raises(InputError, match="no object 2 in a scene of 2"):
        SCENE.move(2, dx=1)
    with pytest.raises(InputError, match="must be a SceneObject, got dict"):
        SCENE.add(vars(CUBE))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_scene_files_round_trip_however_they_are_saved_again(encoding, tmp_path):
    path = tmp_path / "scene.json"
    SCENE.save(path)
    path.write_text("\n" + path.read_text() + "\n\n", encoding=encoding, newline="\r\n")
    assert Scene.load(path) == SCENE
    assert Camera.load(path) == CAMERA


@pytest.mark.parametrize("spelling", [{"parse_int": float}, {"parse_int": str, "parse_float": str}])
def test_numbers_may_gain_a_point_or_quotes(spelling, tmp_path):
    path = tmp_path / "scene.json"
    SCENE.save(path)
    path.write_text(json.dumps(json.loads(path.read_text(), **spelling)))
    assert (Scene.load(path), Camera.load(path)) == (SCENE, CAMERA)


@pytest.mark.parametrize(
    ("spoil", "says"),
    [
        (lambda f: f.update(format_version=2), "format_version is 2"),
        (lambda f: f.pop("format_version"), "no format_version"),
        (lambda f: f.pop("camera"), "`camera`"),
        (lambda f: f["objects"][1]["box"].pop(), r"objects\[1\].box"),
        (lambda f: f["objects"][1].update(score="high"), r"objects\[1\].score"),
        (lambda f: f["objects"][0].update(box=[0, 0, 0, 1, -1, 1, 0]), "positive sizes"),
        (lambda f: f["objects"][1].update(yaw=1), r"objects\[1\] has the field 'yaw'"),
        (lambda f: f.update(lamps=[[0, 0, 0]]), "away from the origin"),
        (lambda f: f.update(background=[math.nan]), "must be finite"),
        (lambda f: f.update(objects=f["objects"] * 501), "at most 1000"),
    ],
)
def test_a_bad_scene_file_names_its_fault(spoil, says, tmp_path):
    path = tmp_path / "scene.json"
    SCENE.save(path)
    fields = json.loads(path.read_text())
    spoil(fields)
    path.write_text(json.dumps(fields))
    with pytest.raises(InputError, match=f"scene.json: .*{says}"):
        Scene.load(path)
